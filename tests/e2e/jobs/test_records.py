"""What is stored, who can get at it, and what a full disk does."""

import json
import shutil
from pathlib import Path

from tests.harness.cluster.processes import wait_until
from tests.harness.jobs import kill_daemon, shrink


def test_a_record_of_format_1_opens_whole(local):
    shutil.copytree(Path(__file__).parent / "format1", local.folder / ".state/sshlaunch/jobs")
    (job,) = local.jobs().values()
    assert (job["name"], job["state"], job["exit_code"]) == ("sample", "failed", 3)
    shown = local.call("logs", "sample")
    assert sorted(shown.stdout.splitlines()) == ["[node1:0] from node1", "[node2:1] from node2"]
    assert "node2 (node 1) exited with code 3" in local.call("wait", "sample", status=3).stderr


def test_a_newer_or_damaged_record_is_refused_and_hides_no_other(local):
    for _ in range(3):
        local.run("true")
    newer, damaged, good = (local.folder / ".state").rglob("job.json")
    newer.write_text(json.dumps({**json.loads(newer.read_text()), "format": 2}))
    damaged.write_text("{")
    assert "format 2" in local.call("logs", newer.parent.name, status=2).stderr
    assert "damaged" in local.call("wait", damaged.parent.name, status=2).stderr
    assert list(local.jobs()) == [good.parent.name]


def test_another_user_can_neither_read_nor_control_a_job(lab):
    for user in ("kim", "lee"):
        lab.cluster.add_user(user)
        lab.cluster.path("head", f"/home/{user}").chmod(0o755)
    job = lab.detach("-c", "echo private; sleep 600", user="kim")
    assert lab.jobs(*lab.hosts, user="lee") == {}
    lab.call("stop", *lab.hosts, job, user="lee", status=2)
    lab.call("stop", job, user="lee", env={"XDG_STATE_HOME": "/home/kim/.local/state"}, status=2)
    for host in ("head", "node1"):
        search = ["find", "/home/kim/.local/state/sshlaunch", "/var/tmp", "!", "-type", "d"]
        assert lab.cluster.run(host, search, user="lee").stdout == ""
        assert "socket" in lab.cluster.run("node1", search, user="kim").stdout
    assert lab.jobs(user="kim")[job]["state"] == "running"


def test_a_folder_that_another_user_made_in_our_name_is_not_used(lab):
    lab.cluster.add_user("lee")
    lab.cluster.run("node1", ["mkdir", "-m", "777", "/var/tmp/sshlaunch-0"], user="lee", check=True)
    lab.call("wait", lab.detach("true"))
    assert list(lab.cluster.path("node1", "/var/tmp/sshlaunch-0").iterdir()) == []


def test_a_full_disk_on_a_node_warns_and_loses_nothing_that_is_collected(make_lab):
    lab = make_lab(1)
    shrink(lab, "node1", "/var/tmp")
    job = lab.run("seq", "500000")
    assert "node1: cannot buffer output on the node's disk" in job.stderr
    assert job.lines == [str(number) for number in range(1, 500001)]


def test_a_full_disk_on_the_launcher_warns_and_marks_the_gap(make_lab):
    lab = make_lab(1)
    shrink(lab, "head", "/home/lab/.local/state")
    job = lab.run("--name", "x", "-c", "seq 500000; exit 3", status=3)
    assert "cannot write the job's logs" in job.stderr
    assert len(job.lines) == 500000
    lab.call("wait", "x", status=3)
    assert "gap in the output" in lab.call("logs", "x").stderr


def test_past_the_cap_the_oldest_output_is_dropped_and_the_gap_marked(make_lab):
    lab = make_lab(1)
    text = "until [ -e go ]; do sleep 0.02; done; seq 1000000; touch printed; sleep 600"
    job = lab.detach("-c", text, env={"SSHLAUNCH_SPOOL_LIMIT": "1M"})
    kill_daemon(lab)
    (lab.folder / "go").touch()
    wait_until((lab.folder / "printed").exists, "the output")
    lab.call("stop", job)
    shown = lab.call("logs", job)
    assert "node1: gap in the output" in shown.stderr
    assert shown.lines[-1] == "1000000"
    assert 50000 < len(shown.lines) < 200000
