"""A job is refused if its nodes have other code, or another Python, than they should."""

import sys

import pytest

from tests.e2e.checks.helpers import assert_healthy, assert_names_check, put, track

EVERYWHERE = ["head", "node1", "node2"]
HERE = {"cwd": "/tmp/proj"}


def test_all_that_git_tracks_is_compared_with_the_launchers(lab):
    put(lab, EVERYWHERE, {"job.sh": "cat deep/rates.txt", "deep/rates.txt": "new\n"})
    track(lab, "head")
    put(lab, ["node1"], {"results.yaml": "an output"})
    put(lab, ["head"], {"results.yaml": "an earlier output"})
    assert_healthy(lab.run("job.sh", **HERE))
    put(lab, ["node2"], {"deep/rates.txt": "old\n"})
    refused = lab.run("job.sh", status=125, **HERE)
    assert "error: node2 has another version of deep/rates.txt than this machine" in refused.stderr
    assert_names_check(refused, "other-code")
    assert refused.lines == []
    allowed = lab.run("--allow", "other-code", "job.sh", **HERE)
    assert_healthy(allowed)
    assert sorted(allowed.lines) == ["new", "old"]
    # `exec` is how one updates the nodes, so it looks only at what its command uses.
    assert_healthy(lab.call("exec", *lab.hosts, "-i", "node2", "rm", "deep/rates.txt", **HERE))
    assert (
        "node2 lacks deep/rates.txt"
        in lab.call("submit", *lab.hosts, "job.sh", status=125, **HERE).stderr
    )
    put(lab, ["head"], {"job.sh": "echo edited"})
    assert_names_check(lab.call("exec", *lab.hosts, "job.sh", status=125, **HERE), "other-code")


def test_with_a_workdir_only_the_nodes_are_compared(lab):
    put(lab, ["node1", "node2"], {"job.sh": "true", "notes.txt": "same"})
    put(lab, ["head"], {"job.sh": "edited"})
    for node in ("node1", "node2"):
        track(lab, node)
    words = ["--rank-order", "hostfile", "--workdir", "/tmp/proj", "job.sh"]
    assert_healthy(lab.run(*words, **HERE))
    put(lab, ["node2"], {"notes.txt": "other"})
    assert "node2 has another version of notes.txt than node1" in lab.run(*words, status=125).stderr


def test_without_git_the_usual_configs_are_compared(lab):
    put(lab, EVERYWHERE, {"job.sh": "true", "conf/model/big.yaml": "lr: 1"})
    put(lab, ["node1"], {"conf/model/big.yaml": "lr: 2"})
    assert "conf/model/big.yaml" in lab.run("job.sh", status=125, **HERE).stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    "words", ['--config="my exp.yaml"', "--config my\\ exp.yaml", "--config my' exp.yaml'"]
)
def test_a_config_that_a_script_names_is_compared_however_it_is_quoted(lab, words):
    put(lab, EVERYWHERE, {"exp/job.sh": f"cd ..; true {words}", "my exp.yaml": "lr: 1"})
    put(lab, ["node1"], {"my exp.yaml": "lr: 2"})
    assert "my exp.yaml" in lab.run("exp/job.sh", status=125, **HERE).stderr


def test_outputs_and_the_rest_of_the_repository_may_differ(lab):
    put(lab, EVERYWHERE, {"exp/job.sh": "true"})
    put(lab, ["head", "node1"], {"README": "only where the whole repository is"})
    track(lab, "head")
    for node in ("node1", "node2"):
        put(lab, [node], {"exp/config.json": f"written on {node}"})
    assert_healthy(lab.run("job.sh", cwd="/tmp/proj/exp"))


@pytest.mark.slow
def test_a_queued_job_is_not_refused_for_edits_after_submit(lab):
    put(lab, EVERYWHERE, {"job.sh": "echo as submitted"})
    gate = lab.detach("-c", f"until [ -e {lab.folder}/go ]; do sleep 0.05; done")
    lab.call("submit", *lab.hosts, "--after", gate, "--name", "second", "job.sh", **HERE)
    put(lab, ["head"], {"job.sh": "echo edited"})
    (lab.folder / "go").touch()
    lab.call("wait", "second")
    assert lab.call("logs", "second").lines == ["as submitted"] * 2


def fake_environment(lab, host, torch):
    """A Python that claims to have this torch. Its jobs must not import it."""
    version = "python{}.{}".format(*sys.version_info)
    files = {"__init__.py": "", "version.py": f"__version__ = '{torch}'"}
    put(lab, [host], files, f"/opt/env/lib/{version}/site-packages/torch")
    lab.cluster.path(host, "/opt/env/bin").mkdir(exist_ok=True)
    link = lab.cluster.path(host, "/opt/env/bin/python")
    link.is_symlink() or link.symlink_to(sys.executable)


def test_pythons_must_be_alike_if_the_job_runs_ours(lab):
    active = {"env": {"VIRTUAL_ENV": "/opt/env"}}
    words = ["--per-rank", lab.write("job.py", "")]
    fake_environment(lab, "node1", "2.1.0")
    refused = lab.run(*words, status=125, **active)
    assert "node1: /opt/env/bin/python (Python 3." in refused.stderr
    assert_names_check(refused, "other-python")
    assert_healthy(lab.run(lab.write("job.sh", "hostname"), **active))
    fake_environment(lab, "node2", "2.2.0")
    assert "error: torch differs between the nodes" in lab.run(*words, status=125, **active).stderr
    fake_environment(lab, "node2", "2.1.0")
    assert_healthy(job := lab.run(*words, **active))
    assert ", with /opt/env/bin/python (Python 3." in job.stderr


def test_a_path_of_pythonpath_must_be_on_all_nodes_or_none(lab):
    env = {"PYTHONPATH": "/usr:/opt/lib/mine"}
    put(lab, ["head"], {}, "/opt/lib/mine")
    assert_healthy(lab.run("true", env=env))
    put(lab, ["node1"], {}, "/opt/lib/mine")
    refused = lab.run("true", env=env, status=125)
    assert "node2: lacks path number 2 of your PYTHONPATH" in refused.stderr
    assert_names_check(refused, "other-pythonpath")


def test_one_machine_under_two_names_runs_nothing_twice(lab):
    words = ["-w", f"node1,{lab.cluster.address('node1')}", "-c", "echo ran"]
    assert_names_check(refused := lab.call("run", *words, status=125), "same-machine")
    assert refused.lines == []
    assert lab.call("exec", *words, status=125).lines == ["ran"]
    assert lab.call("run", "--allow", "same-machine", *words).lines == ["ran", "ran"]
