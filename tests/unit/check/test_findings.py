"""From what was seen to the table and the findings."""

import json

import pytest

from sshlaunch.check.findings.model import Clock, RdmaPort, Room, Seen, Trial
from sshlaunch.check.findings.nccl import read_carrier
from sshlaunch.check.findings.report import build_report
from sshlaunch.cli.commands.check import print_report
from sshlaunch.wire.errors import Refused, Unreachable
from tests.unit.check.facts import GIB, h100, healthy, spoil

PORT = RdmaPort("mlx5_0:1", "ACTIVE", "200", "InfiniBand")


def findings(cluster):
    found = build_report(cluster).to_json()["findings"]
    assert all(one["fix"] for one in found)
    return [(one["level"], one["check"], one["hosts"], one["message"]) for one in found]


def rows(cluster, topic):
    lines = build_report(cluster).lines
    return [(line.status, list(line.cells), line.text) for line in lines if line.topic == topic]


def test_a_sound_cluster_has_one_line_a_topic():
    report = build_report(healthy())
    assert (report.findings, report.exit_code) == ([], 0)
    found = {line.topic: line.text for line in report.lines}
    assert len(found) == len(report.lines)
    assert found["address"] == "10.1.0.[1-3] on ib0"
    assert found["/dev/shm"] == "400 GiB to 402 GiB free"
    assert found["shared"] == "yes (nfs4)"
    assert found["NCCL network"] == "RDMA (IB), with GPUDirect"
    # 300 MB in 20 ms, times 2 * (6 - 1) / 6.
    assert found["all-reduce"] == "right sum over 6 ranks, nccl, 200.00 Gb/s"
    measured = report.to_json()["all_reduce"]
    assert (measured["bus_bytes_per_second"], measured["nccl_network"]) == (25e9, "rdma")


@pytest.mark.parametrize(
    ("values", "level", "topic", "words"),
    [
        ({"torch_version": None}, "error", "torch", "has no torch"),
        ({"python": None, "torch_version": None}, "error", "python", "no Python"),
        ({"python_version": None}, "error", "python", "does not start"),
        ({"nccl": "2.21.5"}, "warning", "NCCL", "2.21.5"),
        ({"gpus": []}, "warning", "GPUs", "has no GPU"),
        ({"gpus": [h100(lock="exclusive")]}, "warning", "GPUs", "GPU 0 is in use"),
        ({"gpus": [h100(needs_reset=True)]}, "warning", "GPUs", "reset"),
        ({"mtus": {"ib0": "1500"}}, "warning", "MTU", "1500 there, and 4092"),
        ({"rdma_ports": []}, "warning", "InfiniBand", "no device"),
        ({"rdma_ports": [PORT._replace(state="INIT")]}, "warning", "InfiniBand", "0:1 is INIT"),
        ({"rdma_ports": [PORT, PORT._replace(state="DOWN")]}, "warning", "InfiniBand", "1 not"),
        ({"rdma_usable": False}, "warning", "InfiniBand", "uverbs"),
        ({"memlock": 8 << 20}, "warning", "memlock", "only 8 MiB"),
        ({"shm": None}, "warning", "/dev/shm", "missing"),
        ({"shm": Room("/dev/shm", 64 << 20, True, "", "")}, "warning", "/dev/shm", "less than"),
        ({"folder": Room("/p", 5, True, "nfs4", "")}, "warning", "disk", "/p has less"),
        ({"folder": Room("/p", GIB, False, "nfs4", "")}, "warning", "folder", "read-only"),
        ({"folder": Room("/p", GIB, True, "ext4", "")}, "warning", "shared", "not the one"),
        ({"spool": Room("/var/tmp/x", 5, True, "", "")}, "warning", "spool", "/var/tmp has"),
        ({"logind": ["KillUserProcesses"]}, "warning", "logind", "would kill the job"),
        ({"container": True, "lacking": {"PATH": "/opt/bin"}}, "warning", "container", "/opt/bin"),
    ],
)
@pytest.mark.parametrize("odd", [0, 2])
def test_one_fault_gives_one_finding_on_its_node(values, level, topic, words, odd):
    cluster = healthy()
    spoil(cluster.nodes[odd], **values)
    ((*head, message),) = findings(cluster)
    assert head == [level, topic, [cluster.nodes[odd].name]]
    assert words in message
    assert build_report(cluster).exit_code == (125 if level == "error" else 0)


def test_a_harmless_difference_is_only_marked():
    cluster = healthy()
    spoil(cluster.nodes[0], python_version="3.11.9")
    assert findings(cluster) == []
    assert [row[:2] for row in rows(cluster, "python")] == [
        ("ok", ["gpu02", "gpu03"]),
        ("differs", ["gpu01"]),
    ]


def test_a_slow_link_is_named_even_where_most_are_slow():
    cluster = healthy()
    for node in cluster.nodes[:2]:
        node.interface = node.interface._replace(speed=1000)
    assert [one[1:3] for one in findings(cluster)] == [("link speed", ["gpu01", "gpu02"])]


def test_an_old_driver_is_blamed_only_if_the_gpus_did_not_work():
    cluster = healthy()
    spoil(cluster.nodes[1], gpus=[h100(driver_version="550.54")] * 2)
    assert findings(cluster) == []
    for word in cluster.nodes[1].part.words.values():
        word["has_gpu"] = False
    (driver, cuda) = findings(cluster)
    assert "needs driver 580" in driver[3]
    assert cuda == ("error", "CUDA", ["gpu02"], "torch cannot use its GPUs")


@pytest.mark.parametrize(
    ("clocks", "blamed"),
    [
        ([(90, 0), (0, 0)], ["gpu01"]),
        ([(0, 0), (-90, 0)], ["gpu02"]),
        ([(90, 0), (90, 0)], []),  # only the launcher is off
        ([(0, 0), (3, 2.5)], []),  # a slow answer is no proof
        ([(90, 0), (90, 0), (90, 0), (0, 0)], ["gpu04"]),
    ],
)
def test_clocks(clocks, blamed):
    cluster = healthy(len(clocks))
    for node, clock in zip(cluster.nodes, clocks, strict=True):
        node.clock = Clock(*clock)
    assert [host for one in findings(cluster) for host in one[2]] == blamed


@pytest.mark.parametrize(("wanted", "status"), [(None, 255), (4, 255), (3, 0)])
def test_a_lost_host_is_an_error_unless_it_is_spare(wanted, status):
    cluster = healthy()
    cluster.nodes.append(Seen("gpu04", {"login": Unreachable("connection refused")}))
    cluster.wanted = wanted
    assert build_report(cluster).exit_code == status
    assert [one[1:3] for one in findings(cluster)] == [("login", ["gpu04"])]


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ({"sums": [21, 22]}, "gave 22, not 21"),
        ({"world": 2}, "a world of 2, not of 6"),
        ({"stage": "reducing"}, "without a result"),
    ],
)
def test_an_all_reduce_that_exits_with_0_may_still_be_wrong(said, words):
    cluster = healthy()
    cluster.nodes[1].part.words[3] |= said
    ((*head, message),) = findings(cluster)
    assert head == ["error", "all-reduce", ["gpu02"]]
    assert words in message
    assert build_report(cluster).to_json()["all_reduce"] is None


def test_a_hang_is_blamed_on_the_node_that_got_least_far():
    cluster = healthy()
    cluster.trial = Trial(6, timed_out=120)
    for node in cluster.nodes:
        node.part.words = {rank: {"stage": "joining"} for rank in node.part.ranks}
    cluster.nodes[2].part.words[5]["stage"] = "importing"
    text = "after 2m, a rank was still loading torch or CUDA"
    assert findings(cluster) == [("error", "all-reduce", ["gpu03"], text)]


def test_sockets_are_a_problem_only_beside_rdma():
    cluster = healthy()
    for node in cluster.nodes:
        node.part.nccl_lines = ["n:1:1 [0] NCCL INFO Using network Socket"]
    assert [one[1] for one in findings(cluster)] == ["NCCL network"]
    for node in cluster.nodes:
        spoil(node, rdma_ports=[], memlock=8 << 20)
    assert findings(cluster) == []


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["NET/IB : No device found.", "Using network Socket"], ("sockets", "Socket", False)),
        (["NET/Socket : Using [0]ib0:10.0.0.1<0>", "Using network IB"], ("rdma", "IB", False)),
        (["Ring 00 : 3 -> 4 [send] via NET/IB/0/GDRDMA"], ("rdma", "IB", True)),
        (["0[0] -> 8[0] [send] via NET/IBext_v8/0(1)/GDRDMA/Shared"], ("rdma", "IBext_v8", True)),
        (
            ["NET/OFI Selected Provider is efa (found 4 nics)", "Using network AWS Libfabric"],
            ("rdma", "AWS Libfabric", False),
        ),
        (
            ["NET/OFI Selected provider is tcp", "1[1] -> 5[1] [send] via NET/Libfabric/0"],
            ("sockets", "Libfabric", False),
        ),
        (["Using network FasTrak"], ("other", "FasTrak", False)),
        (["Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"], None),
    ],
)
def test_what_nccl_says_it_used(lines, expected):
    assert read_carrier(f"gpu01:7:9 [0] NCCL INFO {line}" for line in lines) == expected


def test_secrets_of_process_1_are_not_shown(capsys):
    cluster = healthy()
    lacking = {"NCCL_IB_HCA": "mlx5", "NCCL_AUTH_TOKEN": "hunter2", "UCX_TLS": None}
    spoil(cluster.nodes[0], container=True, lacking=lacking | {"NCCL_X": "https://k:hunter2@h/"})
    report = build_report(cluster)
    print_report(report)
    for shown in (capsys.readouterr().out, json.dumps(report.to_json())):
        assert "NCCL_IB_HCA=mlx5" in shown
        assert "NCCL_AUTH_TOKEN" in shown
        assert "hunter2" not in shown


def test_64_nodes_fold_into_80_columns_and_words_stay_words(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TERM", "dumb")
    cluster = healthy(64, gpus=8)
    cluster.nodes[6].errors["folder"] = Refused("/a/[bold]:smile:\x1b[2J does not exist")
    print_report(build_report(cluster))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert len(lines) < 40
    assert ["folder", "gpu[01-06,08-64]", "/home/kim/proj"] in [line.split() for line in lines]
    assert "error: gpu07: /a/[bold]:smile:?[2J does not exist" in lines
