"""Uses of a dialer, run on a cluster's head by `python -m tests.e2e.ssh.scenarios NAME JSON`."""

import asyncio
import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

from sshlaunch.spec.model import Host, SshOptions
from sshlaunch.ssh.dialer import make_dialer
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import Unreachable

WHO = 'echo "$(id -un)@$(hostname)"'


class Recorder:
    def __init__(self):
        self.data = bytearray()
        self.tails = []
        self._news = asyncio.Event()

    def received(self, data):
        assert not self.tails
        self.data += data
        self._news.set()

    def pipe_closed(self, stderr_tail):
        self.tails.append(stderr_tail)
        self._news.set()

    async def until(self, text=None):
        """Wait for `text`, or for the end."""
        while not self.tails and (text is None or text not in self.data):
            self._news.clear()
            await self._news.wait()
        return bytes(self.data)


def children():
    """Their command lines. Not from the lists of our threads, which come and go."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if f"\nPPid:\t{os.getpid()}\n" in Path(f"/proc/{pid}/status").read_text():
                found.append(Path(f"/proc/{pid}/cmdline").read_text())
    return found


def descriptors():
    for thread in threading.enumerate():  # a name look-up cannot be cancelled
        if thread.daemon:
            thread.join()
    return len(os.listdir("/proc/self/fd"))


@contextlib.asynccontextmanager
async def dialing(mode, **options):
    """`mode` is a transport, or "no-ssh" for a launcher without OpenSSH. Checks for leaks."""
    path, before = os.environ["PATH"], descriptors()
    if mode == "no-ssh":
        os.environ["PATH"], mode = "/usr/local/sbin", "auto"
    dialer = make_dialer(SshOptions(transport=mode, **options))
    try:
        yield dialer
    finally:
        await dialer.close()
        os.environ["PATH"] = path
    assert (children(), descriptors()) == ([], before)


def as_host(host):
    return Host(host) if isinstance(host, str) else Host(**host)


async def attempt(dialer, host, command=WHO):
    """The command's first line, or the error."""
    recorder = Recorder()
    try:
        await dialer.open(as_host(host), f"{command}; cat", recorder)
    except Unreachable as error:
        assert error.hint
        assert not recorder.data and not recorder.tails
        return {"error": error.message, "kind": type(error).__name__, "hint": error.hint}
    return {"said": (await recorder.until(b"\n")).decode().strip()}


async def dial(hosts, mode="auto", command=WHO, open_files=None, **options):
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    async with dialing(mode, **options) as dialer:
        results = await asyncio.gather(*(attempt(dialer, host, command) for host in hosts))
        clients = [child for child in children() if child.split("\0")[0].endswith("/ssh")]
        via_ssh = any(command in client for client in clients)
        return [{**result, "via_ssh": via_ssh} for result in results]


async def compare(host, modes, command=WHO):
    """What the real ssh gets, and what we get, each from the same known_hosts."""
    known_hosts = Path.home() / ".ssh/known_hosts"
    original = known_hosts.read_bytes() if known_hosts.exists() else None
    real = subprocess.run(["ssh", host, command], capture_output=True, text=True)
    results = {"ssh": {"error": real.stderr} if real.returncode else {"said": real.stdout.strip()}}
    for mode in modes:
        known_hosts.unlink(missing_ok=True)
        if original is not None:
            known_hosts.write_bytes(original)
        [results[mode]] = await dial([host], mode, command)
    return results


async def contract(host, mode):
    from tests.e2e.ssh.contract import CHECKS

    for check in CHECKS:
        async with dialing(mode) as dialer:
            await check(dialer, host)
    return len(CHECKS)


async def reconnect(hosts, mode, **options):
    """Log in, and once more when nobody may be asked."""
    async with dialing(mode, **options) as dialer:
        first = await asyncio.gather(*(attempt(dialer, host) for host in hosts))
        dialer.stop_prompting()
        return first + await asyncio.gather(*(attempt(dialer, host) for host in hosts))


async def cancel_at_every_moment(host, mode):
    """Cancel ever later, until opens get through. Returns what was left after each cancellation."""
    leftovers, delay, chance = [], 0.0, random.Random(1)
    async with dialing(mode) as dialer:
        assert "said" in await attempt(dialer, host)
        before = children(), descriptors()
        while True:
            recorder = Recorder()
            opening = asyncio.create_task(dialer.open(Host(host), "cat", recorder))
            await asyncio.sleep(delay)
            if not opening.cancel():
                opening.result()
                return leftovers
            await asyncio.wait([opening])
            assert opening.cancelled() and not recorder.tails
            leftovers.append([len(children()) - len(before[0]), descriptors() - before[1]])
            delay += chance.uniform(0.0002, 0.002) + delay / 5


async def obey(mode, **options):
    """Take one step for each line of stdin, and print its result."""
    loop = asyncio.get_running_loop()
    interrupted = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, interrupted.set)
    pipes = {}
    async with dialing(mode, **options) as dialer:

        async def step(verb, name):
            if verb == "open":
                pipes[name] = recorder = Recorder()
                recorder.pipe = await dialer.open(Host(name), "cat", recorder)
                return "open"
            if verb == "interruptible-open":
                opening = asyncio.create_task(step("open", name))
                await interrupted.wait()
                opening.cancel()
                await asyncio.wait([opening])
                return "cancelled"
            if verb == "await-signal":
                await interrupted.wait()
                interrupted.clear()
                return "signalled"
            if verb == "await-end":
                await pipes[name].until()
                return "ended"
            word = os.urandom(4).hex().encode()
            pipes[name].pipe.write(word)
            return "echoed" if word in await pipes[name].until(word) else "ended"

        while words := (await in_thread(sys.stdin.readline)).split():
            try:
                print(await step(*words), flush=True)
            except Unreachable as error:
                print(error.message, flush=True)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](**json.loads(sys.argv[2])))))
