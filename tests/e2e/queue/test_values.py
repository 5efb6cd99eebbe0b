"""A job gets its own values, or it waits."""

import zlib

import pytest

from tests.harness.queue import User, end, kill_daemon, started, until_all_is_over

SHOW = "echo $TYPED $FILED $JOB $SHELLS $WANDB_MODE $MY_TOKEN"
OWN = ["typed1 filed1 job1 shell1 offline secret1"]
FIRST = {"SHELLS": "shell1", "WANDB_MODE": "offline"}


def options(lab):
    lab.write("env", "FILED=filed1\n")
    lab.write("job.yaml", "env: {JOB: job1}\n")
    return [
        "-f",
        "job.yaml",
        "--env-file",
        "env",
        "-x",
        "TYPED=typed1",
        "-x",
        "SHELLS",
        "-x",
        "MY_TOKEN=secret1",
    ]


def edit_files(lab):
    lab.write("env", "FILED=filed2\n")
    lab.write("job.yaml", "env: {JOB: job2}\n")


def test_rerun_and_in_give_the_job_its_own_values_and_only_harmless_ones_are_stored(local):
    local.call("run", "--local", 1, *options(local), "--name", "a", "-c", SHOW, env=FIRST)
    stored = b"".join(one.read_bytes() for one in local.folder.glob(".state/**/job.json"))
    assert all(word in stored for word in (b"typed1", b"job1", b"offline"))
    assert not any(word in stored for word in (b"filed1", b"shell1", b"secret1"))

    same = {"SHELLS": "shell1", "MY_TOKEN": "secret1"}
    assert local.call("run", "--in", "a", "-c", SHOW, env=same).lines == OWN
    assert "MY_TOKEN, SHELLS" in local.call("run", "--in", "a", "true", status=2).stderr
    assert local.call("exec", "--in", "a", "-c", SHOW).lines == ["typed1 filed1 job1 offline"]

    edit_files(local)
    other = {**same, "SHELLS": "shell2", "TYPED": "typed2", "WANDB_MODE": "online"}
    assert "the job had FILED, SHELLS," in local.call("rerun", "a", env=other, status=2).stderr
    again = local.call("rerun", "a", "-x", "SHELLS", "--env-file", "env", env=other)
    assert "For this shell's WANDB_MODE, add -x" in again.stderr
    local.call("wait", "a")
    assert local.call("logs", "a").lines == ["typed1 filed2 job1 shell2 offline secret1"]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("way", ["the right shell", "rerun"])
def test_a_resumed_queue_takes_no_other_value(lab, way):
    me = User(lab)
    me.gated("first", "-w", "node1")
    words = ["-w", "node1", "--after", "first", *options(lab), "-c", SHOW]
    (job,) = me.submit(*words, env=FIRST)
    kill_daemon(lab)
    lab.write("job.yaml", "env: {JOB: job2}\n")
    wrong = {"SHELLS": "shell2", "MY_TOKEN": "secret2", "TYPED": "typed2"}
    assert "cannot start without MY_TOKEN, SHELLS\n" in me.call("ps", env=wrong).stderr
    end(lab, "first")
    if way == "rerun":
        me.call("rerun", job, "-x", "SHELLS=shell1", status=2)
        kill_daemon(lab)
        assert me.call("rerun", job, "-x", "MY_TOKEN=secret1").stdout.split() == [job]
    else:
        me.call("ps", env={"SHELLS": "shell1", "MY_TOKEN": "secret1"})
    me.call("wait", job)
    assert (me.call("logs", job).lines, started(lab)) == (OWN, ["first"])
    until_all_is_over(lab)
    for name in lab.cluster.names:
        files = [
            one for one in lab.cluster.path(name, "/var/tmp").rglob("manifest*") if one.is_file()
        ]
        assert not any(b"typed1" in zlib.decompress(one.read_bytes()) for one in files)
