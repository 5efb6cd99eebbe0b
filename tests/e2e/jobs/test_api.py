"""The public Python API."""

import asyncio
import sys

import pytest

import sshlaunch


@pytest.fixture(autouse=True)
def own_state(local, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", local.env["XDG_STATE_HOME"])
    monkeypatch.chdir(local.folder.parent)


def test_the_public_surface():
    assert sorted(sshlaunch.__all__) == [
        *("BlockingJob", "Job", "JobSpec", "LaunchError", "Line", "Result"),
        *("find", "find_blocking", "launch", "launch_blocking", "make_spec"),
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
    assert found.stop().exit_code == job.wait().exit_code == 143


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
