"""Detached jobs, and the commands that work with jobs."""

import json
import re
import signal

from tests.harness.terminal import Terminal

GATED = "seq 3; until [ -e go ]; do sleep 0.02; done; echo end >&2"


def test_the_life_of_a_detached_job(lab):
    job = lab.detach("--name", "first", "--rank-order", "hostfile", "-c", f"{GATED}; exit 7")
    assert re.fullmatch(r"\w+", job)
    (listed,) = json.loads(lab.call("ps", "--json").stdout)
    assert (listed["id"], listed["name"], listed["state"]) == (job, "first", "running")
    assert listed["exit_code"] is None
    assert re.search(rf"{job} +first +running", lab.call("ps").stdout)

    attached = lab.start("attach", "first").until("] 3", 2).send(signal.SIGINT).finish(130)
    assert "still running" in attached.stderr
    following = lab.start("logs", "-f", "--tail", "1", "--node", "node2", job[:3]).until("] 3")
    (lab.folder / "go").touch()
    assert "exited with code 7" in lab.call("wait", job, status=7).stderr
    assert following.finish(0).stdout == "[node2:1] 3\n"

    assert lab.call("logs", "--node", "0", job).stdout == "[node1:0] 1\n[node1:0] 2\n[node1:0] 3\n"
    assert re.match(r"\d{4}-.* \[node", lab.call("logs", "--timestamps", job).stdout)
    assert lab.call("ps", "--json").stdout.strip() == "[]"
    assert (lab.jobs()[job]["state"], lab.jobs()[job]["exit_code"]) == ("failed", 7)
    lab.assert_nothing_left()
    assert lab.cluster.processes("head") == []
    assert list(lab.cluster.path("node1", "/var/tmp").rglob("spool")) == []


def test_a_detached_job_outlives_its_terminal(local):
    with Terminal(local, "run", "-d", "--name", "x", *local.hosts, "-c", GATED) as screen:
        screen.finish(0)
    (local.folder / "go").touch()
    local.call("wait", "x")
    assert local.call("logs", "x").stderr.count("end") == 2


def test_launch_errors_show_when_detaching(local):
    job = local.run("-d", "--workdir", "/no/such", "true", status=125)
    assert (job.stdout, "/no/such does not exist" in job.stderr) == ("", True)


def test_the_commands_work_on_a_foreground_job(local):
    job = local.begin("--name", "here", "-c", GATED).until("] 3", 2)
    assert len(local.call("logs", "here").lines) == 6
    waiting = local.start("wait", "here")
    local.call("stop", "here")
    job.finish(143)
    waiting.finish(143)
    local.assert_nothing_left()
    assert "already ended" in local.call("stop", "here").stderr


def test_unknown_and_ambiguous_jobs(local):
    assert "there is no job nope" in local.call("logs", "nope", status=2).stderr
    jobs = [local.detach("--name", "twin", "sleep", "600") for _ in range(2)]
    assert all(job in local.call("stop", "twin", status=2).stderr for job in jobs)
    assert "has no node 5" in local.call("logs", "--node", "5", jobs[0], status=2).stderr
    local.call("stop", jobs[1])
    local.call("stop", "twin")
    assert {job["state"] for job in local.jobs().values()} == {"stopped"}


def test_completion_offers_job_names(local):
    local.run("--name", "resnet", "true")
    asked = {
        "_SSHLAUNCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "sshlaunch logs res",
        "COMP_CWORD": "2",
    }
    assert local.call(env=asked).stdout.split() == ["resnet"]


def test_logind_settings_that_would_hurt_are_warned_of(lab):
    lab.cluster.add_user("kim")
    folder = lab.cluster.path("node2", "/etc/systemd/logind.conf.d")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "site.conf").write_text("[Login]\nKillUserProcesses=yes\nRemoveIPC=yes\n")
    warnings = re.findall("warning: (.*)", lab.run("-d", "true", user="kim").stderr)
    assert [re.fullmatch(r"node2: .*\((\w+)\)", one)[1] for one in warnings] == [
        "KillUserProcesses"
    ]


def test_stop_names_the_node_that_it_could_not_reach(lab):
    job = lab.detach("--orphan-timeout", "8", "sleep", "600")
    lab.cluster.cut("node2")
    assert "could not reach node2" in lab.call("stop", job, status=255).stderr
    lab.cluster.mend("node2")
    lab.until_nothing_left()
