"""An unknown, untimely or malformed request gets an error, and never ends a job."""

import asyncio

import pytest

from sshlaunch.errors import LaunchError, Refused
from sshlaunch.hosts.node import Context, nodes_of
from sshlaunch.jobs import control
from sshlaunch.jobs.record import Record
from sshlaunch.ssh.local import LocalDialer

BAD = [
    *({}, {"op": "dance"}, {"op": 7}, {"op": ["stop"]}, {"op": "__init__"}),
    *({"op": op} for op in ("start", "survey", "take", "open_hub", "hold_port", "conclude")),
    *({"op": op} for op in ("steer", "mark", "stop", "input", "hold_output")),
    {"op": "release", "result": {"state": "restarting"}, "everyone": True},
    {"op": "steer", "epoch": "newest"},
    {"op": "stop", "cause": {"reason": "boredom"}, "cancel": True, "hurry": True},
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
        assert {"stop", "mark", "conclude"} <= set(node.agent.can)
        if phase == "stopping":
            await control.ask(record, {"op": "stop", "code": 143, "hurry": False})
            while not (local.folder / "stopping").exists():
                await asyncio.sleep(0.01)
        for request in BAD:
            node.agent.send(request)  # with no id
            with pytest.raises(Refused):
                await node.agent.call(request)
        assert any("does not know the request 'dance'" in str(entry) for entry in heard)
        for request in ({"op": "dance"}, {"op": "stop"}):
            with pytest.raises(LaunchError, match="the request"):
                await control.ask(record, request)
        await node.agent.call({"op": "stacks"})
        assert node.status["phase"] == phase
        await node.leave()
        await context.dialer.close()

    asyncio.run(misbehave())
    (local.folder / "go").touch()
    local.call("wait", record.id, status=0 if phase == "running" else 143)
