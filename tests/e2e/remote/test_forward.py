"""--forward."""

import os
import signal
import socket

import pytest

from sshlaunch.spec.build import build_spec
from sshlaunch.wire.errors import InputError
from tests.harness.cluster.processes import SSHD_NAMES, signal_all
from tests.harness.forward import ECHO, talk


def test_an_open_connection_survives_a_reconnect(lab):
    lab.write("echo.py", ECHO)
    options = ["--rank-order", "hostfile", "--forward", "7007:6006"]
    job = lab.begin(*options, "-c", "python3 -S echo.py 6006").until("listening", 2)
    client = talk(lab, 7007).until("node1\n")
    sent = os.urandom(3 << 20)
    client.process.stdin.write(sent[: 2 << 20])
    signal_all(lab.cluster.pids_named("node1", *SSHD_NAMES), signal.SIGKILL)
    client.process.stdin.write(sent[2 << 20 :])
    client.process.stdin.close()
    assert client.finish(0).raw == b"node1\n" + sent
    job.send(signal.SIGTERM).finish(143)
    lab.assert_nothing_left()


def test_attach_forwards_through_a_jump_host(lab):
    lab.write("echo.py", ECHO)
    lab.write("config", "Host node2\n ProxyJump node1")
    options = ["-w", "node2", "--ssh-config", "config", "--transport", "openssh"]
    job = lab.call("run", "-d", *options, "-c", "python3 -S echo.py 6006").stdout.strip()
    watcher = lab.start("attach", job, "--forward", 6006, "--forward", 6007)
    watcher.until("listening").until("localhost:6006 leads to port 6006 on node2")
    talk(lab, 6006).until("node2\n")
    assert talk(lab, 6007).finish().stdout == ""
    watcher.until("port 6007 on node2: Connection refused")
    lab.call("stop", job)
    watcher.finish(143)


def test_a_taken_port_is_refused_and_this_machine_needs_no_tunnel(local):
    local.write("echo.py", ECHO)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = local.run("--forward", port, "touch", "ran", status=2)
    assert f"port {port} on this machine is taken" in refused.stderr
    assert not (local.folder / "ran").exists()
    chore = local.start("exec", "--local", 1, "--forward", port, "echo.py", port)
    chore.until("listening").until("is this machine")
    talk(local, port).until(socket.gethostname())
    chore.send(signal.SIGTERM).finish(143)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forward": "host:80"}, r"is not \[LOCAL:\]PORT"),
        ({"forward": "70000"}, "not between 1 and 65535"),
        ({"forward": ["80", "80:81"]}, "named twice"),
        ({"forward": 80, "detach": True}, "cannot be used with --detach"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        build_spec({"hosts": "ash", "shell": "x", **options})
