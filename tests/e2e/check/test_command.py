"""The real command, against real hosts. Only the first two tests import torch."""

import json
import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.nvidia import Gpus
from tests.harness.pythons import python_with

FIREWALL = """
table inet wall { chain input { type filter hook input priority 0;
    ct state established accept; iif lo accept; tcp dport 22 accept; ip protocol tcp reject; }; }
"""


def check(launcher, *words, status):
    done = launcher.call("check", *launcher.hosts, "--json", *words, status=status)
    report = json.loads(done.stdout)
    assert report["exit_code"] == status
    report["found"] = {
        (host["host"], name): cell["found"]
        for host in report["hosts"]
        for name, cell in host["checks"].items()
    }
    report["problems"] = {
        (host, one["check"]): one for one in report["findings"] for host in one["hosts"]
    }
    return report


def errors(report):
    return {key for key, one in report["problems"].items() if one["level"] == "error"}


def test_a_sound_cluster_passes_and_nothing_is_left(local):
    report = check(local, "-x", "API_KEY=hunter2-hunter2", status=0)
    measured = report["all_reduce"]
    assert (measured["backend"], measured["world_size"]) == ("gloo", 2)
    assert measured["bus_bytes_per_second"] > 0
    assert report["found"]["local1", "shared"].startswith("yes")
    assert "hunter2" not in str(report)
    assert local.jobs() == {}
    assert [path for path in local.folder.glob(".state/**/*") if path.is_file()] == []
    local.until_nothing_left()


@pytest.mark.slow
def test_every_problem_is_reported_and_the_rest_still_trains(make_lab):
    lab = make_lab(4)
    cluster = lab.cluster
    cluster.hostfile.write_text("node1 slots=2\nnode2\nnode3\nnode4 port=2222\n")
    for name in ("node1", "node3"):
        cluster.path(name, "proj").mkdir()
    cluster.run("node2", ["mount", "-o", "remount,size=64m", "/dev/shm"], check=True)
    cluster.path("node1", "/etc/systemd").mkdir(exist_ok=True)
    cluster.path("node1", "/etc/systemd/logind.conf").write_text(
        "[Login]\nKillUserProcesses=yes\nKillExcludeUsers=\n"
    )
    Gpus(cluster.bin("node1"), 2).occupy(0)  # so its two slots do not fit
    Gpus(cluster.bin("node3"), 2, driver="mismatch")

    report = check(lab, "--workdir", "~/proj", status=255)
    assert errors(report) == {
        *[("node1", "GPU request"), ("node2", "GPU request")],
        *[("node2", "folder"), ("node3", "GPUs"), ("node4", "login")],
    }
    assert "424242" in report["problems"]["node1", "GPU request"]["message"]
    assert {("node1", "logind"), ("node2", "/dev/shm")} <= report["problems"].keys()
    assert "--sync" in report["problems"]["node2", "folder"]["fix"]
    assert "mismatch" in report["problems"]["node3", "GPUs"]["message"]
    found = report["found"]
    assert found["node2", "/dev/shm"] == "64 MiB free"
    assert found["node2", "address"] == f"{cluster.address('node2')} on eth0"
    assert found["node3", "connections"] == "every pair, both ways"
    assert found["node1", "shared"].startswith("no")
    assert found["node3", "all-reduce"] == "left out"
    assert report["all_reduce"]["hosts"] == ["node1", "node2"]
    assert report["all_reduce"]["world_size"] == 3
    assert lab.jobs(*lab.hosts, "-e", "node4") == {}
    lab.assert_nothing_left()


def test_a_firewall_a_busy_gpu_and_a_missing_torch(make_lab):
    lab = make_lab(3)
    lab.cluster.run("node3", ["nft", "-f", "-"], input=FIREWALL, check=True)
    lab.cluster.run("node2", ["ip", "link", "set", "eth0", "mtu", "1400"], check=True)
    Gpus(lab.cluster.bin("node1"), 4).occupy(2)
    report = check(lab, "--python", python_with(lab), status=125)
    problems = report["problems"]
    assert "node[1-2]: cannot reach node3" in problems["node3", "connections"]["message"]
    assert problems["node1", "torch"]["hosts"] == ["node1", "node2", "node3"]
    assert problems["node2", "MTU"]["hosts"] == ["node2"]
    assert problems["node1", "GPUs"]["message"] == "GPU 2 is in use"
    assert report["found"]["node1", "GPUs"] == "4 x H100 80GB HBM3, 1 busy"
    assert report["found"]["node1", "driver"] == "590.48.01"
    assert report["all_reduce"] is None


def test_a_named_master_on_the_second_host_and_a_taken_port(lab):
    words = ["--master-addr", "node2", "--master-port", "22", "--python", python_with(lab)]
    report = check(lab, *words, status=125)
    assert report["problems"]["node1", "connections"]["message"] == "node2: port 22 is taken"
    assert report["found"]["node1", "connections"] == "work, but not at --master-port"


def test_several_wrong_settings_on_one_node_are_all_named(local):
    words = ["--workdir", "/no/where", "--setup", "false", "--python", "/no/python"]
    done = local.call("check", *local.hosts, *words, "--network", "nosuch0", status=125)
    for text in (
        "/no/where does not exist",
        "--setup failed with status 1",
        "there is no Python at /no/python",
        "no address fits --network nosuch0",
    ):
        assert f"error: local[0-1]: {text}" in done.stdout
    assert "/dev/shm" in done.stdout
    assert "a job would fail: 4 errors" in done.stdout


def test_a_setup_that_hangs_is_a_finding(local):
    report = check(local, "--setup", "sleep 600", "--timeout", "1", status=125)
    assert errors(report) == {("local0", "setup"), ("local1", "setup")}
    local.until_nothing_left()


HANGS = "import time; open('started', 'w').close(); time.sleep(600)"


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("torchrun", "limit", "words"),
    [
        ("raise ImportError('libcudnn.so.9')", 120, "libcudnn.so.9"),
        ("pass", 120, "without a result"),
        (HANGS, 10, "after 10s, torchrun had started no rank"),
    ],
    ids=["fails", "does-nothing", "hangs"],
)
def test_a_broken_torchrun(local, torchrun, limit, words):
    python = python_with(local, torchrun)
    report = check(local, "--python", python, "--timeout", limit, status=125)
    assert words in report["problems"]["local0", "all-reduce"]["message"]
    assert local.jobs() == {}
    local.until_nothing_left()


def test_ctrl_c_leaves_nothing(local):
    running = local.start("check", *local.hosts, "--python", python_with(local, HANGS))
    wait_until((local.folder / "started").exists, "the all-reduce to start")
    running.send(signal.SIGINT).finish(130)
    assert local.jobs() == {}
    local.until_nothing_left()
