"""What runs on each node, with which arguments and variables."""

import json
import os
import re
import socket
import sys

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import ROOT

AWKWARD = ['{"lr":1,"wd":2}', "it's", "", "$HOME", "$$", "${local_rank}", "--r", "--nnodes", "a\nb"]
AWKWARD += ["--", "*", "é", os.fsdecode(b"\xff\xfe"), "[bold]x[/bold]"]
SHOW = "import json, os, sys; print(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ)}))"
FIVE = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")


def shown(job):
    return [json.loads(line) for line in job.lines]


def test_ddp_trains_one_model_across_openssh_hosts_with_unequal_slots(lab):
    lab.hosts = ["-w", "node1:2,node2:1"]
    job = lab.run(ROOT / "examples/ddp_train.py", "--steps", "100")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
    assert losses[-1] < losses[0] / 10
    done = re.findall(r"rank (\d) of 3 done, weights sum to (\S+)", job.stdout)
    assert sorted(rank for rank, _ in done) == ["0", "1", "2"]
    assert len({weights for _, weights in done}) == 1
    assert "warning" not in job.stderr
    lab.assert_nothing_left()
    assert list(lab.cluster.path("node1", "/var/tmp/sshlaunch-0").iterdir()) == []
    assert list(lab.cluster.path("node1", "/tmp").glob("torchelastic*")) == []


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("words", "arguments"),
    [(["show.py"], AWKWARD), (["-m", "show"], AWKWARD), (["show.py"], ["--", *AWKWARD])],
)
def test_arguments_pass_torchrun_byte_for_byte(local, words, arguments):
    local.write("show.py", SHOW)
    local.hosts = ["--local", "1"]
    (seen,) = shown(local.run(*words, *arguments))
    assert seen["argv"] == arguments
    assert seen["env"]["WORLD_SIZE"] == "1"


@pytest.mark.parametrize(
    "words",
    [
        ["--per-rank", "show.py"],
        ["job.sh"],
        ["-c", 'python show.py "$@"'],
        [sys.executable, "-c", SHOW],
    ],
)
def test_arguments_pass_the_other_kinds_byte_for_byte(local, words):
    local.write("show.py", SHOW)
    local.write("job.sh", 'python show.py "$@"')
    assert [seen["argv"] for seen in shown(local.run(*words, *AWKWARD))] == [AWKWARD] * 2


def test_a_script_gets_the_five_variables_in_all_their_forms(lab):
    lab.write("show.py", SHOW)
    job = lab.run("--rank-order", "hostfile", "--nproc-per-node", "3", "-c", "python show.py")
    for rank, env in enumerate(
        sorted((s["env"] for s in shown(job)), key=lambda e: e["node_rank"])
    ):
        values = ["3", "2", str(rank), "10.77.0.11", env["master_port"]]
        for form in (str, str.upper, lambda name: f"PET_{name.upper()}"):
            assert [env[form(name)] for name in FIVE] == values
        assert env["SSHLAUNCH_NODES"] == "10.77.0.11,10.77.0.12"
        assert (env["SSHLAUNCH_RESTART_COUNT"], env["PYTHONUNBUFFERED"]) == ("0", "1")
        assert env["SSHLAUNCH_JOB_ID"] in job.stderr
        assert env["GLOO_SOCKET_IFNAME"] == env["NCCL_SOCKET_IFNAME"] == "eth0"
        assert not [name for name in env if name.startswith("NCCL_IB")]
    assert "rank 0 is on node1" in job.stderr


def test_per_rank_gives_what_torchrun_would(local):
    local.write("show.py", SHOW)
    job = local.run("--per-rank", "--nproc-per-node", "2", "show.py")
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    envs = [seen["env"] for seen in shown(job)]
    assert sorted("".join(env[name] for name in names) for env in envs) == [
        *("00042", "11042", "20142", "31142")
    ]
    assert not any("NNODES" in env or "NPROC_PER_NODE" in env for env in envs)
    assert sorted(re.findall(r"^\[local\d:(\d)\]", job.stdout, re.M)) == list("0123")


def test_a_scripts_own_interpreter_wins_and_it_needs_no_run_bit(local):
    local.write("job.sh", f"#!{sys.executable}\nprint('python here')")
    assert local.run("job.sh").lines == ["python here"] * 2


def test_ranks_follow_connection_order(lab):
    gate = "/usr/local/sbin/slow-shell"
    (lab.cluster.bin("node1") / "slow-shell").write_text(
        f'#!/bin/sh\nuntil [ -e {lab.folder}/go ]; do sleep 0.02; done\nexec bash "$@"\n'
    )
    (lab.cluster.bin("node1") / "slow-shell").chmod(0o755)
    lab.cluster.set_shell("node1", gate)
    job = lab.begin("hostname")
    wait_until(lambda: len(lab.cluster.processes("node2")) >= 5, "node2's agent")
    (lab.folder / "go").touch()
    assert sorted(job.finish(0).stdout.splitlines()) == ["[node1:1] node1", "[node2:0] node2"]


def test_dry_run_prints_each_command_and_runs_nothing(local):
    local.write("train.py", "open('ran', 'w')")
    job = local.run("--dry-run", "-x", "TOKEN=hunter2", "train.py", "--lr", "1 2")
    for rank in (0, 1):
        assert re.search(
            rf"torch.distributed.run .* --node_rank {rank} .* train.py --lr '1 2'", job.stdout
        )
    assert "hunter2" not in job.stdout + job.stderr
    assert not (local.folder / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--workdir", "/no/such", "hostname"], "local[0-1]: /no/such does not exist"),
        (["--python", "/no/python", "hostname"], "there is no Python at /no/python"),
        (["missing.py"], "missing.py does not exist"),
        (["no-such-program"], "no-such-program: command not found"),
        (["--setup", "echo oops; false\ntrue", "hostname"], "--setup failed with status 1\n  oops"),
    ],
)
def test_what_cannot_start_is_refused(local, words, message):
    own_home = {"HOME": str(local.folder)}  # the user's profile may print lines of its own
    assert message in local.run(*words, status=125, env=own_home).stderr


def test_a_taken_master_port_is_refused(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = local.run("--master-port", port, "touch", "ran", status=125)
    assert f"port {port} is taken" in job.stderr
    assert not (local.folder / "ran").exists()


def test_one_node_without_the_folder_starts_nothing_anywhere(lab):
    lab.cluster.path("node1", "/tmp/proj").mkdir()
    job = lab.run("--workdir", "/tmp/proj", "touch", "ran", status=125)
    assert "node2: /tmp/proj does not exist" in job.stderr
    assert list(lab.cluster.path("node1", "/tmp/proj").iterdir()) == []
    lab.assert_nothing_left()


def test_all_unreachable_hosts_are_reported_together(make_lab):
    lab = make_lab(3)
    lab.cluster.cut("node3")
    lab.hosts = ["-H", lab.write("hosts", "node1\nnode2 port=2222\nnode3\n")]
    job = lab.run("--connect-timeout", "3", "touch", "ran", status=255)
    assert re.search(r"node2: .*refused", job.stderr)
    assert "node3: " in job.stderr
    assert not (lab.folder / "ran").exists()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("order", ["connect", "hostfile"])
def test_dead_spares_are_passed_over(make_lab, order):
    lab = make_lab(3)
    lab.hosts = ["-H", lab.write("hosts", "node1 port=2222\nnode2\nnode3\n")]
    job = lab.run("--nnodes", "2", "--rank-order", order, "hostname")
    assert sorted(job.lines) == ["node2", "node3"]
    assert "passing over node1" in job.stderr
