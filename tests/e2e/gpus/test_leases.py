"""Discovery, the default, and leases, on OpenSSH hosts with simulated GPUs."""

import os
import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import HOLD, SHOW, census, equip, hold, job_id, run, shown

LEASES = "/var/tmp/sshlaunch-gpus"


def test_uneven_nodes_get_their_free_gpus(make_lab):
    lab = make_lab(3)
    big, _ = equip(lab, 8, 2)
    hosts = "node1,node2,node3"
    done = run(lab, hosts, "-c", f"{SHOW} $CUDA_DEVICE_ORDER")
    assert shown(done) == {
        "node1": "8 0,1,2,3,4,5,6,7 PCI_BUS_ID",
        "node2": "2 0,1 PCI_BUS_ID",
        "node3": "1 unset",
    }
    assert "warning" not in done.stderr

    big.occupy(0)
    big.change(1, used=1025)
    big.change(2, used=1024)
    done = run(lab, hosts, "-c", SHOW)
    assert shown(done)["node1"] == "6 2,3,4,5,6,7"
    assert "sshlaunch: node1: taking only 6 of 8 GPUs" in done.stderr
    assert "GPU 0: pid 424242 (python)" in done.stderr
    assert "GPU 1: a hidden process (1 GiB in use)" in done.stderr
    lab.assert_nothing_left()


def test_restrictions_and_repeated_lines(make_lab):
    lab = make_lab(3)
    equip(lab, 4, 4, 2)
    with lab.cluster.path("node2", "/etc/bash.bashrc").open("w") as file:
        file.write("export CUDA_VISIBLE_DEVICES=3,1\n")
    lab.write("hosts", "node1\nnode2\n" + "node3\n" * 16)
    done = lab.call("run", "-H", "hosts", "-i", "node1:0,2@node2@node3", "-c", SHOW)
    assert shown(done) == {"node1": "2 0,2", "node2": "2 1,3", "node3": "2 0,1"}
    assert "node3: listed 16 times, but capped by its GPUs at 2 ranks" in done.stderr

    refused = run(lab, "node2:3", "--wait", "-c", SHOW, status=125)
    assert "node2: needs 3 GPUs, has 2\n" in refused.stderr
    assert "GPUs 0,2: outside its CUDA_VISIBLE_DEVICES" in refused.stderr


def test_a_broken_driver_is_named_and_can_be_avoided(lab):
    _, broken = equip(lab, 1, 1)
    broken.set(driver="mismatch")
    complaint = "node2: nvidia-smi failed with status 18: Failed to initialize NVML"
    assert f"error: {complaint}" in run(lab, "node1,node2", "-c", SHOW, status=125).stderr
    listed = lab.call("gpus", *lab.hosts, status=125)
    assert complaint in listed.stderr
    assert "1 of 1 GPU free" in listed.stdout
    assert shown(run(lab, "node2", "--gpu", "none", "-c", SHOW)) == {"node2": "1 unset"}
    listed = run(lab, "node2 gpus=0", "--gpu", "none", "-c", SHOW, status=125)
    assert "--allow gpu-list" in listed.stderr

    spare = run(lab, "node2,node1", "--nnodes", 1, "--rank-order", "hostfile", "-c", SHOW)
    assert shown(spare) == {"node1": "1 0"}
    assert f"passing over {complaint}" in spare.stderr


def test_leases_hold_across_users_and_a_waiting_job_holds_nothing(lab):
    _, second = equip(lab, 1, 2)
    lab.cluster.add_user("kim")
    lab.cluster.add_user("lee")
    for name in lab.cluster.names:
        lab.cluster.path(name, "/etc/bash.bashrc").write_text("umask 077\n")
    public = lab.cluster.path("head", ".ssh/id_ed25519.pub").read_text()
    for name, user in [(name, user) for name in lab.cluster.names for user in ("kim", "lee")]:
        lab.cluster.path(name, f"/home/{user}/.ssh/authorized_keys").write_text(public)
    anywhere = ("--workdir", "/", "--python", "/usr/bin/python3")
    holder = hold(lab, "kim@node2:1", *anywhere, "--name", "llama", command=f"echo $$; {HOLD}")
    second.occupy(0, pid=int(holder.lines[0]))

    words = ("run", "-w", "lee@node1:1,lee@node2:2", *anywhere)
    refused = lab.call(*words, "-c", SHOW, status=125)
    assert f"GPU 0: job {job_id(holder)} (kim, llama)\n" in refused.stderr
    for way_out in ("--wait", "--gpu mode=shared", "--gpu none"):
        assert way_out in refused.stderr
    assert refused.lines == []

    waiting = lab.start(*words, "--wait", "-c", SHOW).until("waiting for room")
    listed = census(lab, "node1,node2")
    assert [gpu["lease"] for gpu in listed] == [None, "exclusive", None]
    assert listed[1]["jobs"] == [{"id": job_id(holder), "name": "llama", "user": "kim"}]
    assert [(one["user"], one["job"]) for one in listed[1]["processes"]] == [
        ("kim", job_id(holder))
    ]
    assert (
        f"node2: needs 2 GPUs, has 1 of 2 free\n    GPU 0: job {job_id(holder)}" in waiting.stderr
    )
    second.vacate(0)
    holder.send(signal.SIGINT).finish(130)
    assert shown(waiting.finish(0)) == {"node1": "1 0", "node2": "2 0,1"}
    lab.assert_nothing_left()


@pytest.mark.slow
def test_eight_racing_launchers_never_share_and_all_finish(lab):
    equip(lab, 2, 2)
    lab.write(
        "exclusive.sh",
        """
        claim=claim-$(hostname)-$CUDA_VISIBLE_DEVICES
        mkdir "$claim" || exit 9
        sleep 0.2
        rmdir "$claim"
        """,
    )
    orders = ["node1:1,node2:1", "node2:1,node1:1"] * 4
    words = ("--rank-order", "hostfile", "--wait", "exclusive.sh")
    for racer in [lab.start("run", "-w", hosts, *words) for hosts in orders]:
        racer.finish(0)
    lab.assert_nothing_left()


def test_of_racers_that_do_not_wait_exactly_one_wins(lab):
    equip(lab, 1, 1)
    orders = ["node1,node2", "node2,node1"] * 2
    racers = [lab.start("run", "-w", hosts, "-c", HOLD) for hosts in orders]
    wait_until(lambda: sum(one.process.poll() == 125 for one in racers) >= 3, "losers", timeout=150)
    (winner,) = [one for one in racers if one.status is None]
    winner.until("holding", 2).send(signal.SIGINT).finish(130)


def test_a_lease_outlives_a_killed_agent_only_until_the_job_is_gone(make_lab):
    lab = make_lab(1)
    equip(lab, 1)
    holder = hold(lab, "node1")
    (guardian,) = lab.cluster.pids_named("node1", "sshlaunch-guard")
    os.kill(guardian, signal.SIGSTOP)  # so the job's processes live on
    os.kill(*lab.cluster.pids_named("node1", "sshlaunch-agent"), signal.SIGKILL)
    assert census(lab, "node1")[0]["lease"] == "exclusive"
    os.kill(guardian, signal.SIGCONT)
    holder.finish(255)
    lab.until_nothing_left()
    assert shown(run(lab, "node1", "-c", SHOW)) == {"node1": "1 0"}


def test_a_wait_can_be_interrupted_and_a_dry_run_neither_waits_nor_takes(make_lab):
    lab = make_lab(1)
    (gpus,) = equip(lab, 2)
    gpus.occupy(0)
    waiting = lab.start("run", "-w", "node1:2", "--wait", "-c", SHOW).until("waiting for room")
    waiting.send(signal.SIGINT).finish(130)
    refused = run(lab, "node1:2", "--wait", "--dry-run", "-c", SHOW, status=125)
    assert "it would wait" in refused.stderr
    plan = run(lab, "node1", "--gpu", "mps=yes", "--dcgm", 1, "--dry-run", "-c", SHOW).stdout
    assert f"CUDA_VISIBLE_DEVICES={gpus.uuids[1]}" in plan
    assert gpus.mps_events == []
    lab.assert_nothing_left()


def test_a_restart_takes_the_same_number_of_gpus(make_lab):
    lab = make_lab(1)
    equip(lab, 2)
    command = f"{SHOW}; test $SSHLAUNCH_RESTART_COUNT = 1"
    assert run(lab, "node1", "--max-restarts", 1, "-c", command).lines == ["node1 2 0,1"] * 2


def test_links_in_the_lease_folder_are_not_followed(make_lab):
    lab = make_lab(1)
    (gpus,) = equip(lab, 1)
    folder = lab.cluster.path("node1", LEASES)
    folder.mkdir()
    (folder / gpus.uuids[0]).symlink_to("/tmp/target")
    refused = run(lab, "node1", "-c", SHOW, status=125)
    assert f"{LEASES}/{gpus.uuids[0]}: it is a symbolic link" in refused.stderr
    assert not lab.cluster.path("node1", "/tmp/target").exists()


def test_one_machine_as_two_nodes_divides_its_gpus(make_lab):
    lab = make_lab(1)
    equip(lab, 4)
    words = ("run", "--local", 2, "-c", 'echo "${CUDA_VISIBLE_DEVICES-unset}"')
    assert lab.call(*words, on="node1").lines == ["unset", "unset"]
    lines = lab.call("run", "--gpu", "auto", *words[1:], on="node1").lines
    assert sorted(lines) == ["0,1", "2,3"]


def test_the_table_names_every_user_of_every_gpu(make_lab):
    lab = make_lab(3)
    first, _ = equip(lab, 24, 24)
    first.occupy(0, pid=1, name="/usr/bin/blender", memory=20480)
    first.occupy(0, pid=424242)
    first.change(1, mig=True)
    lines = [line.split() for line in lab.call("gpus", *lab.hosts).stdout.splitlines()]
    assert [" ".join(line) for line in lines] == [
        "HOST GPU MODEL MEMORY LOAD USED BY",
        "node1 0 H100 80GB HBM3 20/80 GiB 100% pid 1 (root, blender)",
        "pid 424242 (python)",
        "node1 1 H100 80GB HBM3 0/80 GiB - split by MIG",
        "node1 2-23 H100 80GB HBM3 0/80 GiB 0% free",
        "node2 0-23 H100 80GB HBM3 0/80 GiB 0% free",
        "46 of 48 GPUs free",
        "no GPUs on node3",
    ]


def test_a_script_that_points_itself_at_a_busy_gpu_is_stopped(make_lab):
    lab = make_lab(1)
    (gpus,) = equip(lab, 4)
    gpus.occupy(0)
    holder = hold(lab, "node1 gpus=3 slots=1")

    def choose(gpu, code, *words, status=0):
        text = f"CUDA_VISIBLE_DEVICES={gpu} python -c '{code}'"
        return run(lab, "node1", "--gpu", "1", *words, "-c", text, status=status).stderr

    assert "warning" not in choose("1,2,7", "pass")
    for busy in (0, 3):
        said = choose(busy, "import time; time.sleep(600)", status=1)
        assert f"node1: the job was given GPU 1, but it sets CUDA_VISIBLE_DEVICES={busy}" in said
    assert "warning" not in choose(0, "pass", "--allow", "busy-gpu")
    holder.send(signal.SIGINT).finish(130)
