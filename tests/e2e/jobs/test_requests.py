"""An unknown, untimely or malformed request gets an error, and never ends a job."""

import asyncio

import pytest

from sshlaunch import service
from sshlaunch.hosts.node import Context, nodes_of
from sshlaunch.jobs import control
from sshlaunch.jobs.record import Record
from sshlaunch.ssh.local import LocalDialer
from sshlaunch.wire.control import Stop
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.gpus import Take
from sshlaunch.wire.job import (
    Conclude,
    HoldOutput,
    Input,
    OpenHub,
    ReadStacks,
    Release,
    Start,
    Steer,
    StopJob,
)
from sshlaunch.wire.link import Request
from sshlaunch.wire.prepare import HoldPort, Survey
from sshlaunch.wire.session import Mark
from tests.harness.cluster.processes import wait_until


class Dance(Request):
    pass


BAD = [
    *(Dance(), Start(), Survey(), Take(), OpenHub(), HoldPort(), Conclude(), Steer(), Mark()),
    *(StopJob(), Input(), HoldOutput(), Release(is_last=False), Steer(epoch="newest")),
    StopJob(cause={"reason": "boredom"}, cancel=True, hurry=True),
]
STUBBORN = "trap 'touch stopping' TERM; echo up; until [ -e go ]; do sleep 0.02; done"


@pytest.mark.parametrize("phase", ["running", "stopping"])
def test_bad_requests_to_an_agent_and_to_a_coordinator(local, monkeypatch, phase):
    monkeypatch.setenv("XDG_STATE_HOME", local.env["XDG_STATE_HOME"])
    local.hosts = ["--local", "1"]
    record = Record(local.detach("--grace", "1h", "-c", STUBBORN))
    local.until_logged(record.id, "up")
    manifest = record.load().manifest

    async def misbehave():
        heard = []
        context = Context(manifest.read_spec(), LocalDialer(), heard.append)
        (node,) = nodes_of(context, manifest.plan, [0])
        await node.connect("attach", {})
        if phase == "stopping":
            await control.ask(record, Stop(code=143, hurry=False))
            while not (local.folder / "stopping").exists():
                await asyncio.sleep(0.01)
        for request in BAD:
            node.agent.send(request)  # with no id
            with pytest.raises(Refused):
                await node.agent.call(request)
        assert any(
            "does not know the request 'test_requests.Dance'" in str(entry) for entry in heard
        )
        for request in (Dance(), Stop()):
            with pytest.raises(LaunchError, match="the request"):
                await control.ask(record, request)
        await node.agent.call(ReadStacks())
        assert node.status["phase"] == phase
        await node.leave()
        await context.dialer.close()

    asyncio.run(misbehave())
    (local.folder / "go").touch()
    local.call("wait", record.id, status=0 if phase == "running" else 143)


def test_a_daemon_whose_command_dies_before_its_first_request_ends_quietly(local, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", local.env["XDG_STATE_HOME"])
    record = Record("0123abcd")
    service.start("job", record.try_lock(), str(record.daemon_log), record.id).close()
    wait_until(lambda: not record.is_attended(), "the daemon to end")
    assert record.daemon_log.read_text() == ""
