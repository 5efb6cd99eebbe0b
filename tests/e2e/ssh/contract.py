"""What base.py promises, as checks that any dialer must pass."""

import asyncio
import random

from sshlaunch.spec.model import Host
from tests.e2e.ssh.scenarios import Recorder


async def bytes_pass_unchanged_both_ways(dialer, host):
    sent = random.Random(1).randbytes(20 << 20) + b"\n~.the end"
    recorder = Recorder()
    pipe = await dialer.open(Host(host), f"head -c {len(sent)}", recorder)
    for start in range(0, len(sent), 300_000):
        pipe.write(sent[start : start + 300_000])
    assert await recorder.until() == sent


async def the_end_comes_once_after_open_returns_with_the_tail_of_stderr(dialer, host):
    recorder = Recorder()
    pipe = await dialer.open(Host(host), "seq 100000 >&2; echo last", recorder)
    assert not recorder.data and not recorder.tails
    assert await recorder.until() == b"last\n"
    pipe.write(b"too late")
    pipe.close()
    await dialer.close()
    [tail] = recorder.tails
    assert tail.endswith("99999\n100000\n") and len(tail) <= 4096


async def the_tail_holds_only_what_the_command_said(dialer, host):
    recorder = Recorder()
    await dialer.open(Host(host), "echo oops >&2; exit 255", recorder)
    assert (await recorder.until(), recorder.tails) == (b"", ["oops\n"])


async def closing_gives_eof_and_spares_a_daemon(dialer, host):
    daemon = "cat; touch $D/eof; until test -e $D/go; do sleep .01; done; touch $D/alive"
    first, second = Recorder(), Recorder()
    pipe = await dialer.open(Host(host), f"export D=$(mktemp -d); echo $D; sh -c '{daemon}'", first)
    folder = (await first.until(b"\n")).decode().strip()
    pipe.close()
    await first.until()
    wait = "until test -e {}; do sleep .01; done".format
    check = f"cd {folder}; {wait('eof')}; touch go; {wait('alive')}; rm -r {folder}; echo yes"
    await dialer.open(Host(host), check, second)
    assert await second.until() == b"yes\n"


async def a_held_pipe_delivers_nothing_until_it_is_let_go(dialer, host):
    held, other = Recorder(), Recorder()
    pipe = await dialer.open(Host(host), "f=$(mktemp); echo $f; read go; echo late; rm $f", held)
    file = (await held.until(b"\n")).decode().strip()
    pipe.hold(True)
    pipe.write(b"go\n")
    await dialer.open(Host(host), f"while test -e {file}; do sleep .01; done; echo gone", other)
    assert await other.until() == b"gone\n"
    assert b"late" not in held.data
    pipe.hold(False)
    assert (await held.until()).endswith(b"late\n")


async def closing_the_dialer_ends_pipes_and_opens(dialer, host):
    recorder = Recorder()
    await dialer.open(Host(host), "cat", recorder)
    opening = asyncio.create_task(dialer.open(Host(host), "cat", Recorder()))
    await asyncio.sleep(0)
    await dialer.close()
    assert len(recorder.tails) == 1
    [error] = await asyncio.gather(opening, return_exceptions=True)
    assert error.message == "the connection was cancelled"
    assert asyncio.all_tasks() == {asyncio.current_task()}


CHECKS = [
    bytes_pass_unchanged_both_ways,
    the_end_comes_once_after_open_returns_with_the_tail_of_stderr,
    the_tail_holds_only_what_the_command_said,
    closing_gives_eof_and_spares_a_daemon,
    a_held_pipe_delivers_nothing_until_it_is_let_go,
    closing_the_dialer_ends_pipes_and_opens,
]
