"""The public Python API."""

import asyncio
import sys
import textwrap

import pytest

import sshlaunch
from tests.harness.files import Project


@pytest.fixture(autouse=True)
def own_state(local, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", local.env["XDG_STATE_HOME"])
    monkeypatch.chdir(local.folder.parent)


def test_the_public_surface():
    assert dir(sshlaunch) == [
        *("BlockingJob", "Job", "JobSpec", "LaunchError", "Line", "RankError", "Result", "call"),
        *("find", "find_blocking", "launch", "launch_blocking", "make_spec"),
        *("submit", "submit_blocking"),
    ]
    assert all(getattr(sshlaunch, name) for name in sshlaunch.__all__)


def test_launch_stream_and_wait():
    async def main():
        spec = sshlaunch.make_spec(local=2, shell="echo $node_rank; printf err >&2")
        job = await sshlaunch.launch(spec)
        return [line async for line in job.lines()], await job.wait()

    lines, result = asyncio.run(main())
    assert sorted((line.rank, line.stream, line.text) for line in lines) == [
        *((0, "stderr", "err"), (0, "stdout", "0"), (1, "stderr", "err"), (1, "stdout", "1"))
    ]
    assert (result.state, result.exit_code) == ("succeeded", 0)


@pytest.mark.parametrize("detach", [False, True])
def test_the_blocking_form_finds_and_stops(detach):
    spec = sshlaunch.make_spec(local=1, shell="echo up; sleep 600", name="api", detach=detach)
    job = sshlaunch.launch_blocking(spec)
    assert next(job.lines()).text == "up"
    found = sshlaunch.find_blocking("api")
    assert found.id == job.id
    assert (job.state(), job.hosts()) == ("running", ["local0"])
    assert repr(job) == f"<BlockingJob {job.id} (api) running on local0>"
    assert found.stop().exit_code == job.wait().exit_code == 143


def test_a_sweep_is_submitted_and_a_job_that_follows_is_pulled(lab):
    project = Project(lab)
    project.write({"driver.py": textwrap.dedent(DRIVER)})
    words = ["driver.py", lab.cluster.hostfile]
    driver = lab.call(*words, program=[sys.executable], cwd="/tmp/proj")
    assert driver.stdout.splitlines() == [
        "queued []",
        "[0, 0, 0]",
        "succeeded ['node1']",
        "2 seen",
        "conflict 1 True",
    ]


DRIVER = """
    import asyncio, pathlib, sys, sshlaunch
    where = dict(hostfile=sys.argv[1], include="node1", sync=True)
    shell = "until [ -e /tmp/go ]; do sleep 0.1; done; echo {lr} > model"
    jobs = sshlaunch.submit_blocking(sshlaunch.make_spec(**where, shell=shell, sweep="lr=1,2"))

    async def main():
        follows = dict(in_=jobs[1].id, after=jobs[1].id, shell="echo $(cat model) seen > score")
        (job,) = await sshlaunch.submit(sshlaunch.make_spec(**follows))
        print(await job.state(), await job.hosts())
        go = sshlaunch.make_spec(**{**where, "sync": False}, workdir="/", shell="touch /tmp/go")
        await (await sshlaunch.launch(go)).wait()
        print([one.wait().exit_code for one in jobs] + [(await job.wait()).exit_code])
        print(await job.state(), await job.hosts())
        await job.pull(to=pathlib.Path("/tmp/got"))

    asyncio.run(main())
    print(open("/tmp/got/score").read().strip())
    try:
        jobs[0].pull("model", to="/tmp/got")
    except sshlaunch.LaunchError as error:
        print("conflict", error.exit_code, "--overwrite" in str(error))
"""


def test_a_refusal_is_raised_with_its_status():
    with pytest.raises(sshlaunch.LaunchError, match="does not exist") as caught:
        sshlaunch.launch_blocking(sshlaunch.make_spec(local=1, command=["x.py"]))
    assert caught.value.exit_code == 125


@pytest.mark.parametrize(
    "call", ["sshlaunch.launch_blocking(spec)", "asyncio.run(sshlaunch.launch(spec))"]
)
def test_a_job_ends_with_the_program_that_launched_it(local, call):
    spec = "sshlaunch.make_spec(local=2, command=['sleep', '600'])"
    text = f"import asyncio, sshlaunch; spec = {spec}; {call}"
    assert local.call("-c", text, program=[sys.executable]).stderr == ""
    local.until_nothing_left()
