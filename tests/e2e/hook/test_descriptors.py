"""A job may close or reuse any descriptor. The hook touches only those that are still its own."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from sshlaunch.hosts import bootstrap

PRELUDE = """
import gc, os, signal, socket, sys, time

def descriptors(kind=""):
    paths = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}
    found = {fd: os.readlink(path) for fd, path in paths.items() if os.path.exists(path)}
    return [fd for fd, target in found.items() if fd > 2 and kind in target]

def take_over(numbers, fd):
    for number in numbers:
        os.dup2(fd, number)

def new_file():
    return os.open("mine", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

def until(condition):
    while not condition():
        time.sleep(0.005)

def other_threads():
    return [name for name in os.listdir("/proc/self/task") if int(name) != os.getpid()]

def until_the_hook_waits():
    until(lambda: "unix" in open(f"/proc/self/task/{other_threads()[0]}/wchan").read())

def in_a_child(action):
    if os.fork() == 0:
        action()
        os._exit(0)
    assert os.wait()[1] == 0
"""


GREETINGS = {"hook": "hook.Register", "debugger": "hook.OpenDebugger"}
STACK, TEXT = {"op": "hook.ReadStack", "purpose": "stack", "id": 1}, {"op": "hook.DebuggerText"}


class Peer:
    """The agent's end of one connection."""

    def __init__(self, connection):
        connection.settimeout(30)
        self.socket = connection

    def send(self, message, data=b""):
        payload = json.dumps(message).encode() + b"\n" + data
        self.socket.sendall(struct.pack(">IB", len(payload), 1) + payload)

    def receive(self):
        size, _ = struct.unpack(">IB", self.socket.recv(5, socket.MSG_WAITALL))
        text, _, data = self.socket.recv(size, socket.MSG_WAITALL).partition(b"\n")
        return json.loads(text), data

    def until_prompt(self):
        shown = b""
        while not shown.endswith(b"\0"):
            shown += self.receive()[1]
        return shown


class Node:
    """Runs one rank with the hook laid out as on a node, and plays its agent."""

    def __init__(self, folder, listener):
        self.folder, self._listener = folder, listener
        self.process, self.peers = None, []
        for name, text in bootstrap.hook_files().items():
            (folder / "hook" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "hook" / name).write_text(text)

    def start(self, text):
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(text))
        self.process = subprocess.Popen(
            [os.environ.get("HOOK_PYTHON", sys.executable), "-u", "job.py"],
            cwd=self.folder,
            env={
                "PYTHONPATH": str(self.folder / "hook"),
                "_SSHLAUNCH_SOCKET": self._listener.getsockname(),
                "_SSHLAUNCH_SCRATCH": str(self.folder),
                "RANK": "0",
                "LOCAL_RANK": "0",
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,  # the hook may kill its whole process group
        )
        return self.accept("hook")

    def accept(self, role):
        self.peers.append(Peer(self._listener.accept()[0]))
        assert self.peers[-1].receive()[0]["op"] == GREETINGS[role]
        return self.peers[-1]

    def until_ready(self):
        assert self.process.stdout.readline() == "ready\n"

    def finish(self, status=0):
        output, errors = self.process.communicate("\n", timeout=30)
        assert self.process.returncode == status, errors
        assert "sshlaunch_hook" not in errors
        return output

    @property
    def file(self):
        return (self.folder / "mine").read_text()


@pytest.fixture
def node(tmp_path):
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(Path(short, "agent")))
        listener.listen()
        listener.settimeout(30)
        node = Node(tmp_path, listener)
        yield node
        node.process.kill()
        node.process.wait()
        for peer in node.peers:
            peer.socket.close()


def test_a_file_opened_after_closerange_survives_a_fork(local):
    local.hosts = ["--local", "1"]
    text = """
        import os
        os.closerange(3, 65536)
        file = open("mine", "w", buffering=1)
        if os.fork() == 0:
            file.write("child\\n")
            os._exit(0)
        os.wait()
        file.write("parent\\n")
    """
    local.run("--per-rank", local.write("job.py", text))
    assert (local.folder / "mine").read_text() == "child\nparent\n"


def test_asking_for_stacks_does_no_harm_after_closerange(local):
    local.hosts = ["--local", "1"]
    text = """
        import ctypes, os
        os.closerange(3, 65536)
        files = [open("mine", "a") for _ in range(200)]
        ctypes.PyDLL(None).system(b"echo ready; until [ -e go ]; do sleep 0.05; done")
    """
    job = local.begin("--name", "x", "--per-rank", local.write("job.py", text)).until("ready")
    local.call("stacks", "x")
    (local.folder / "go").touch()
    job.finish(0)
    assert (local.folder / "mine").read_text() == ""


def test_a_child_keeps_the_files_that_took_the_numbers_of_the_hook(node):
    node.start("""
        numbers = descriptors()
        take_over(numbers, new_file())
        def write():
            gc.collect()
            os.kill(os.getpid(), signal.SIGURG)
            for number in numbers:
                os.write(number, b"x")
        in_a_child(write)
    """)
    node.finish()
    assert node.file == "xx"


def test_a_child_lets_go_of_what_is_still_the_hooks(node):
    node.start("in_a_child(lambda: print(descriptors()))")
    assert node.finish() == "[]\n"


def test_a_child_keeps_the_jobs_own_handler_for_sigurg(node):
    node.start("""
        signal.signal(signal.SIGURG, lambda *_: print("handled"))
        in_a_child(lambda: os.kill(os.getpid(), signal.SIGURG))
    """)
    assert node.finish() == "handled\n"


def test_no_report_goes_into_a_socket_of_the_job(node):
    node.start("""
        import atexit
        near, far = socket.socketpair()
        take_over(set(descriptors("socket")) - {near.fileno(), far.fileno()}, near.fileno())
        sys.excepthook(ValueError, ValueError(), None)
        atexit._run_exitfuncs()
        near.send(b"only this")
        print(far.recv(9999))
    """)
    assert node.finish() == "b'only this'\n"


@pytest.mark.parametrize("sent", [b"", b"the job's own data"])
@pytest.mark.parametrize("wake", ["request", "pause"])
def test_the_thread_neither_reads_from_the_job_nor_kills_it(node, sent, wake):
    agent = node.start(f"""
        until_the_hook_waits()
        (number,) = descriptors("socket")
        near, far = socket.socketpair()
        far.send({sent!r})
        far.close()
        take_over([number], near.fileno())
        print("ready")
        until(lambda: not other_threads())
        gc.collect()
        print(os.read(number, 99))
    """)
    node.until_ready()
    if wake == "request":
        agent.send(STACK)
    else:  # the kernel then starts the waiting call again, with the same number
        node.process.send_signal(signal.SIGSTOP)
        os.waitpid(node.process.pid, os.WUNTRACED)
        node.process.send_signal(signal.SIGCONT)
    assert node.finish() == f"{sent!r}\n"


def test_a_job_still_ends_with_its_agent(node):
    agent = node.start("print('ready'); time.sleep(600)")
    node.until_ready()
    agent.socket.close()
    assert node.finish(-signal.SIGKILL) == ""


def test_no_dump_goes_into_files_opened_after_closerange(node):
    node.start("""
        os.closerange(3, 65536)
        files = [new_file() for _ in range(200)]
        os.kill(os.getpid(), signal.SIGURG)
    """)
    node.finish()
    assert node.file == ""


def test_a_request_ends_the_dumps_once_their_number_is_the_jobs(node):
    agent = node.start("""
        take_over(descriptors("/stack."), new_file())
        print("ready")
        input()
        os.kill(os.getpid(), signal.SIGURG)
    """)
    node.until_ready()
    agent.send(STACK)
    assert agent.receive()[0]["frames"]
    node.finish()
    assert node.file == ""


def test_the_debugger_connects_again_and_leaves_the_jobs_file_open(node):
    node.start("""
        before, numbers = descriptors(), []
        def replace():
            numbers.extend(set(descriptors("socket")) - set(before))
            take_over(numbers, new_file())
        breakpoint()
        gc.collect()
        os.write(numbers[0], b"x")
    """)
    first = node.accept("debugger")
    first.until_prompt()
    first.send(TEXT, b"replace(); 6 * 7\n")
    second = node.accept("debugger")
    assert b"42" in second.until_prompt()
    second.send(TEXT, b"continue\n")
    node.finish()
    assert node.file == "x"
