"""--gpu REQUEST, --dcgm and the limits, on OpenSSH hosts with simulated GPUs."""

import json
import os
import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import SHOW, equip, hold, job_id, run, shown

ASK_DAEMON = "echo get_default_active_thread_percentage | nvidia-cuda-mps-control"
CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@pytest.fixture
def lab(make_lab):
    return make_lab(1)


def test_blocks_of_ranks_each_see_their_own_gpu(lab):
    (gpus,) = equip(lab, 3)
    gpus.occupy(0)
    names = "RANK LOCAL_RANK SSHLAUNCH_LOCAL_RANK CUDA_VISIBLE_DEVICES"
    lab.write("show.py", f"import os; print(*map(os.getenv, {names.split()}))")
    done = run(lab, "node1:4", "--gpu", "num=2:block=yes", "show.py")
    assert sorted(done.lines) == ["0 0 0 1", "1 0 1 1", "2 0 2 2", "3 0 3 2"]
    assert "4 ranks share 2 GPUs, which NCCL refuses" in done.stderr

    table = " ".join(f"$CUDA_VISIBLE_DEVICES{task}" for task in ("", 1, 2, 3, 4))
    assert run(lab, "node1:4", "--gpu", "num=2", "-c", f"echo {table}").lines == ["1,2 1 2 1 2"]


def test_gpack_outranks_the_order_of_hosts(make_lab):
    lab = make_lab(2)
    equip(lab, 2, 2)
    holder = hold(lab, "node2 gpus=1 slots=1", "--gpu", "mode=shared")
    words = ("--nnodes", 1, "--rank-order", "hostfile", "-c", SHOW)
    assert shown(run(lab, "node1,node2", "--gpu", "gpack=yes", *words)) == {"node2": "1 1"}
    assert shown(run(lab, "node2", "--gpu", "mode=shared", "-c", SHOW)) == {"node2": "1 0"}

    done = run(lab, "node2,node1", "--gpu", "num=2:mode=exclusive_process", *words)
    assert shown(done) == {"node1": "2 0,1"}
    assert "passing over hosts without room:\n  node2: needs 2 GPUs" in done.stderr
    assert "only root can set the compute mode" in done.stderr
    holder.send(signal.SIGINT).finish(130)


def test_a_request_is_refused_where_there_are_no_gpus(lab):
    assert "node1: has no GPUs" in run(lab, "node1", "--gpu", "num=1", "true", status=125).stderr


def test_a_daemon_for_each_gpu(lab):
    (gpus,) = equip(lab, 2)
    command = f"echo $RANK ${{CUDA_VISIBLE_DEVICES-unset}} $CUDA_MPS_PIPE_DIRECTORY $({ASK_DAEMON})"
    done = run(lab, "node1", "--gpu", "num=2:mps=per_gpu,nocvd", "--per-rank", "-c", command)
    started = gpus.mps_events[:2]
    assert [event[:2] for event in started] == [["start", uuid] for uuid in gpus.uuids]
    assert sorted(done.lines) == [f"{rank} unset {started[rank][2]} 100.0" for rank in (0, 1)]
    assert [event[0] for event in gpus.mps_events[2:]] == ["quit", "quit"]
    assert not lab.cluster.path("node1", started[0][2]).parent.exists()
    lab.assert_nothing_left()


def test_a_shared_daemon_lasts_until_its_last_job_ends(lab):
    (gpus,) = equip(lab, 2)
    command = f"echo holding; until test -e go; do sleep 0.05; done; {ASK_DAEMON}"
    first = hold(lab, "node1", "--gpu", "mps=yes,shared")
    second = hold(lab, "node1", "--gpu", "mps=yes,shared", command=command)
    first.send(signal.SIGINT).finish(130)
    assert [event[:2] for event in gpus.mps_events] == [["start", gpus.uuids[0]]]
    lab.write("go", "")
    assert second.finish(0).lines == ["holding", "100.0"]
    assert [event[0] for event in gpus.mps_events] == ["start", "quit"]
    lab.until_nothing_left()


def test_a_killed_agent_leaves_no_daemon_and_no_group(lab):
    (gpus,) = equip(lab, 1)
    holder = hold(lab, "node1", "--gpu", "mps=yes", "--dcgm", 5555)
    assert len(gpus.engine["groups"]) == len(gpus.engine["jobs"]) == 1
    os.kill(*lab.cluster.pids_named("node1", "sshlaunch-agent"), signal.SIGKILL)
    holder.finish(255)
    lab.until_nothing_left()
    assert [event[0] for event in gpus.mps_events] == ["start", "quit"]
    assert gpus.engine["groups"] == gpus.engine["jobs"] == {}


def test_a_daemon_that_will_not_quit_is_killed(lab):
    equip(lab, 1, mps="ignores-quit")
    assert run(lab, "node1", "--gpu", "mps=yes", "-c", ASK_DAEMON).lines == ["100.0"]
    lab.assert_nothing_left()


def test_a_daemon_that_hangs_does_not_hold_up_other_jobs(lab):
    (gpus,) = equip(lab, 1, mps="hangs")
    waiting = lab.start("run", "-w", "node1", "--gpu", "mps=yes", "true")
    wait_until(lambda: gpus.mps_events, "the daemon to hang")
    assert run(lab, "node1", "--gpu", "none", "hostname").lines == ["node1"]
    (daemon,) = [one.pid for one in lab.cluster.processes("node1") if "-d" in one.argv]
    os.kill(daemon, signal.SIGKILL)
    assert "its MPS daemon failed" in waiting.finish(125).stderr


def test_one_silent_daemon_stops_the_start_everywhere(make_lab):
    lab = make_lab(2)
    good, bad = equip(lab, 1, 1)
    bad.set(mps="silent")
    refused = run(lab, "node1,node2", "--gpu", "mps=yes", "-c", SHOW, status=125)
    assert "node2: its MPS daemon does not answer: [Control 77] Failed to bind" in refused.stderr
    assert refused.lines == []
    assert [event[0] for event in good.mps_events] == ["start", "quit"]
    lab.assert_nothing_left()


def test_dcgm_passes_over_failed_gpus_and_measures_the_job(lab):
    (gpus,) = equip(lab, 3, dcgm_ids=[2, 1, 0])
    incident = "Detected 2 volatile double-bit ECC error(s) in GPU 2."
    gpus.change(0, health="Failure", incident=incident)
    gpus.change(1, health="Warning", incident="Clocks are throttled.")
    done = run(lab, "node1:2", "--dcgm", 5555, "-c", SHOW)
    assert shown(done) == {"node1": "2 1,2"}
    assert f"passing over GPU 0: failed DCGM's health check: {incident}" in done.stderr
    assert "DCGM warns of GPU 1: Clocks are throttled." in done.stderr
    rows = [line.split() for line in done.stderr.splitlines() if line.endswith("GiB")]
    assert [row[:2] + row[-3:] for row in rows[:2]] == [
        ["node1", "1", "89%", "31", "GiB"],
        ["node1", "2", "90%", "30", "GiB"],
    ]
    record = lab.cluster.path("head", f".local/state/sshlaunch/jobs/{job_id(done)}/job.json")
    usage = json.loads(record.read_text())["result"]["gpu_usage"]
    assert [(gpu["host"], gpu["uuid"]) for gpu in usage] == [("node1", u) for u in gpus.uuids[1:]]
    assert usage[0]["energy_joules"] == pytest.approx(401 * usage[0]["seconds"], abs=3)
    assert gpus.engine["groups"] == gpus.engine["jobs"] == {}

    refused = run(lab, "node1", "--dcgm", 5556, "true", status=125)
    assert "node1: no DCGM host engine answers at localhost:5556" in refused.stderr
    lab.assert_nothing_left()


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_jobs_are_pinned_near_their_gpus_and_apart(lab):
    (gpus,) = equip(lab, 2)
    for index in (0, 1):
        gpus.change(index, cpus=str(CPUS[-1]))
    command = "echo $OMP_NUM_THREADS $(taskset -cp $$ | cut -d: -f2)"
    limit = ("--cpus-per-gpu", 1)
    holder = hold(lab, "node1:1", *limit, command=f"{command}; echo holding; exec sleep 600")
    assert holder.lines[0] == f"1 {CPUS[-1]}"
    assert run(lab, "node1:1", *limit, "-c", command).lines == [f"1 {CPUS[0]}"]
    refused = run(lab, "node1:1", "--cpus-per-gpu", len(CPUS), "true", status=125)
    assert f"held by job {job_id(holder)}" in refused.stderr


def test_a_job_over_its_memory_is_stopped(lab):
    equip(lab, 1)
    lab.write("hog.py", 'import time; data = bytearray(b"x") * (80 << 20); time.sleep(600)')
    done = run(lab, "node1", "--mem-per-gpu", "50M", "--per-rank", "hog.py", status=1)
    assert "of memory, over its limit of 50 MiB for 1 GPU" in done.stderr
    refused = run(lab, "node1", "--mem-per-gpu", "900T", "--wait", "true", status=125)
    assert "node1: needs 900 TiB of memory for 1 GPU" in refused.stderr
    lab.assert_nothing_left()
