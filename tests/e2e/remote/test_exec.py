"""`exec`, and `--in`."""

import signal
import sys
from dataclasses import replace

import pytest

from sshlaunch.jobs.placed import as_placed
from sshlaunch.plan.manifest import Manifest
from sshlaunch.plan.model import NodePlan, Plan
from sshlaunch.remote.ending import Ending, ending_of, summarise
from sshlaunch.spec.build import build_spec
from sshlaunch.wire.errors import InputError


def test_each_host_ends_on_its_own(lab):
    lab.write("hosts", "node1\nnode2\n127.0.0.1 port=1\n")
    text = 'echo "$WHO $node_rank ${RANK-}${master_port-}"; [ $node_rank = 1 ] || exit 3; echo on'
    done = lab.call("exec", "-H", "hosts", "--setup", "export WHO=me", "-c", text, status=255)
    assert sorted(done.stdout.splitlines()) == [
        "[node1:0] me 0 ",
        "[node2:1] me 1 ",
        "[node2:1] on",
    ]
    assert "failed on 2 of 3 hosts:\n  node1: exited with 3\n  127.0.0.1: " in done.stderr
    lab.assert_nothing_left()
    assert list(lab.cluster.path("node1", "/var/tmp/sshlaunch-0").iterdir()) == []


@pytest.mark.parametrize("folder", ["/opt/only/here", "/home/lab/only/here"])
def test_a_missing_launch_folder_is_made_and_removed_if_it_stays_empty(lab, folder):
    lab.cluster.path("head", folder).mkdir(parents=True)
    lab.cluster.path("head", f"{folder}/data").write_text("rows")
    done = lab.call("exec", *lab.hosts, "--transport", "openssh", "pwd", cwd=folder)
    assert (done.lines, done.stderr) == ([folder] * 2, "")
    assert not lab.cluster.path("node2", folder).parent.exists()
    lab.call("push", *lab.hosts, "data", "./", cwd=folder)
    assert lab.cluster.path("node2", f"{folder}/data").read_text() == "rows"


def test_a_shared_folder_stays_until_the_last_host_has_ended(make_lab):
    lab = make_lab(3, shared_home=True)
    lab.cluster.path("head", "/opt/home/proj").mkdir(parents=True)
    text = "sleep $(test $node_rank = 2 && echo 1 || echo 0); test -d $PWD"
    lab.cluster.path("head", "/opt/home/.ssh").symlink_to("/home/lab/.ssh")
    lab.call("exec", *lab.hosts, "-c", text, cwd="/opt/home/proj", env={"HOME": "/opt/home"})
    assert not lab.cluster.path("node1", "proj").exists()


def test_a_folder_that_may_not_be_made_has_a_stand_in_and_a_workdir_must_exist(lab):
    lab.cluster.add_user("kim")
    for name in ("head", "node1"):
        lab.cluster.path(name, "/opt/only-here").mkdir()
    chore = ["exec", *lab.hosts, "--python", "/usr/bin/python3", "pwd"]
    done = lab.call(*chore, cwd="/opt/only-here", user="kim")
    stand_in = "/home/kim/.local/share/sshlaunch/folders/opt/only-here"
    assert sorted(done.lines) == [stand_in, "/opt/only-here"]
    done = lab.call("exec", *lab.hosts, "--workdir", "/opt/only-here", "pwd", status=125)
    assert done.lines == ["/opt/only-here"]


def test_it_is_no_job_and_ctrl_c_leaves_nothing(lab):
    chore = lab.start("exec", *lab.hosts, "-c", "setsid sleep 600 & echo up; sleep 600")
    chore.until("] up", 2)
    listed = lab.call("ps", "--all", "--json", *lab.hosts)
    assert (listed.stdout.strip(), listed.stderr) == ("[]", "")
    chore.send(signal.SIGINT).finish(130)
    assert "error" not in chore.stderr
    lab.assert_nothing_left()


def test_a_python_script_runs_once_with_input_and_much_output(local):
    script = "import sys; print(sys.stdin.read() or 'none'); print(('x' * 99 + '\\n') * 150_000)"
    local.write("chore.py", script)
    with (local.folder / local.write("input", "typed")).open() as stdin:
        done = local.call("exec", "--local", 2, "--stdin", 1, "chore.py", stdin=stdin)
    assert "[local0:0] none\n" in done.stdout and "[local1:1] typed\n" in done.stdout
    assert done.stdout.count("x\n") == 300_000


def test_in_runs_where_the_job_ran(lab):
    lab.write("project/job.sh", "hostname > shard")
    here = {"cwd": lab.folder / "project"}
    options = ["--sync", "--name", "first", "--setup", "export WHO=job", "--rank-order", "hostfile"]
    lab.call("run", "-w", "node2,node1", *options, "job.sh", **here)
    lab.write("project/job.sh", "edited since")
    expected = ["[node1:1] job node1", "[node2:0] job node2"]
    for command in ("exec", "run"):
        done = lab.call(command, "--in", "first", "-c", "echo $WHO $(cat shard)", **here)
        assert sorted(done.stdout.splitlines()) == expected
        assert "warning" not in done.stderr


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ({"code": 0, "stop": None}, (0, "")),
        ({"code": 7, "stop": {"reason": "failure"}}, (7, "exited with 7")),
        ({"code": -9, "stop": {"reason": "failure"}}, (137, "killed by SIGKILL")),
        ({"code": 0, "stop": {"reason": "timeout"}}, (124, "timed out after 1m")),
        ({"code": 0, "stop": {"reason": "orphaned", "detail": "why"}}, (255, "lost: why")),
    ],
)
def test_endings(status, expected):
    assert (
        ending_of(status, build_spec({"hosts": "a", "shell": "x", "timeout": 60}))[:2] == expected
    )


def test_the_highest_status_wins():
    endings = [("a1", Ending(3, "three")), ("a2", Ending(3, "three")), ("b", Ending(9, "nine"))]
    code, (report,) = summarise([*endings, ("c", Ending())])
    assert (code, report.text) == (9, "failed on 3 of 4 hosts:\n  a[1-2]: three\n  b: nine")


def test_the_summary_is_capped_and_cannot_steer_the_terminal():
    _, (report,) = summarise([(f"a{n}", Ending(1, f"\x1b{n}", "\x1b")) for n in range(103)])
    lines = report.text.splitlines()
    assert (lines[1], lines[-1], report.hint) == ("  a0: ?0", "  and 3 more", "?")
    assert summarise([("a", Ending(1, "two\nlines"))])[1][0].text.endswith("\n  a: two\n  lines")


def in_job(started=True, **options):
    hosts = [{"host": "ash", "python": "/own/python"}, "birch", "spare"]
    spec = build_spec(
        {"hosts": hosts, "nnodes": 2, "shell": "x", "setup": "old", "python": "/old", "user": "kim"}
    )
    manifest = Manifest.new("a1", spec)
    nodes = [
        NodePlan(rank, host, None, None, "", "", "", 4, 0, "", f"/on/{host}", [])
        for rank, host in enumerate(["birch", "ash"])
    ]
    manifest.plan = Plan("a1", 0, "", 0, False, nodes) if started else None
    return build_spec({"in_": "a1", "shell": "y", **options}, lambda _: as_placed(manifest))


def test_in_takes_over_the_placement_and_the_tools():
    spec = in_job()
    assert [(one.host, one.slots, one.workdir, one.python) for one in spec.hosts] == [
        ("birch", 4, "/on/birch", None),
        ("ash", 4, "/on/ash", "/own/python"),
    ]
    assert (spec.rank_order, spec.python, spec.setup) == ("hostfile", "/old", "old")
    assert (spec.ssh.user, spec.nnodes) == ("kim", None)


def test_what_is_given_wins_over_the_job():
    spec = in_job(python=sys.executable, setup="new", workdir="sub", include="ash", ssh_port=2)
    assert [(one.host, one.workdir, one.python) for one in spec.hosts] == [
        ("ash", "/on/ash/sub", None)
    ]
    assert (spec.python, spec.setup) == (sys.executable, "new")
    assert (spec.ssh.user, spec.ssh.port) == ("kim", 2)


def test_in_wins_over_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text("hosts: elm\nsync: true\nworkdir: sub\nnnodes: 1")
    with_file, without = in_job(job=tmp_path / "job.yaml"), in_job()
    assert replace(with_file, continues=None) == replace(without, continues=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hosts": "elm"}, "cannot be used with --hosts"),
        ({"sync": True}, "ran without --sync, so it has no job folder"),
        ({"fresh": True}, "--fresh: cannot be used with"),
        ({"rank_order": "connect"}, "--rank-order: cannot be used with"),
        ({"started": False}, "job a1 has not started"),
    ],
)
def test_what_in_refuses(options, message):
    with pytest.raises(InputError, match=message):
        in_job(**options)
