"""`logs`, `attach` and `stacks`, which show a job."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import starmap
from typing import NoReturn

from sshlaunch.cli.keyboard import Keyboard
from sshlaunch.cli.render.screen import Screen, leave
from sshlaunch.jobs.catalogue import find_job, has_record, read_catalogue
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.record import Damaged
from sshlaunch.notice import Notice
from sshlaunch.output.entries import Chunk
from sshlaunch.output.printer import View
from sshlaunch.output.terminal import Outlet, for_terminal
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.errors import InputError, OtherVersion, Unreachable

MOST_FOLLOWED = 64  # at a time. The others follow as these end


def act(
    options: Mapping[str, object], job: str | None, action: Callable[[Handle], Awaitable[int]]
) -> NoReturn:
    async def find_and_act() -> int:
        return await _act_on(await find_job(job, options), action)

    leave(asyncio.run(find_and_act()))


def act_on_each(
    options: Mapping[str, object],
    wanted: Sequence[str],
    action: Callable[[Handle, str], Awaitable[int]],
    at_once: bool,
) -> NoReturn:
    """`action` also gets a name for the job, unless the user has named just one."""
    if not wanted or (not wanted[1:] and has_record(wanted[0])):
        act(options, wanted[0] if wanted else None, lambda handle: action(handle, ""))

    async def find_and_act() -> int:
        catalogue = await read_catalogue(options, *wanted)
        jobs, turns = catalogue.select(wanted), asyncio.Semaphore(MOST_FOLLOWED if at_once else 1)
        is_one = not (wanted[1:] or catalogue.is_several(wanted[0]))

        async def act_on(job: str, label: str) -> int:
            async with turns:
                handle = await catalogue.open(job)
                await handle.revisit()
                return await _act_on(handle, lambda _: action(handle, "" if is_one else label))

        return max(await asyncio.gather(*starmap(act_on, catalogue.labels(jobs).items())))

    leave(asyncio.run(find_and_act()))


async def _act_on(handle: Handle, action: Callable[[Handle], Awaitable[int]]) -> int:
    handle.on_warning = Outlet(2).tell
    try:
        return await action(handle)
    finally:
        _tell_warnings(handle)


async def logs(
    handle: Handle, label: str, follow: bool, node: str | None, tail: int | None, timestamps: bool
) -> int:
    try:
        await handle.catch_up()
    except (Unreachable, Damaged, OtherVersion) as error:
        Outlet(2).tell(Notice("warning", f"showing only what is stored here: {error.message}"))
        follow = follow and not isinstance(error, Damaged)
    _tell_warnings(handle)
    if not label:
        await _say_if_queued(handle)
    view = View(await _choose_nodes(handle, node), timestamps, notices=False, job=label)
    history, reader = await handle.read_output(tail, view.wanted, follow)
    screen = Screen(view)
    screen.on_closed = lambda: leave(128 + signal.SIGPIPE)
    if follow:
        screen.follow(history, reader)
        await handle.wait(for_output=True)
    else:
        screen.show(history)
    verdict = await _verdict(handle, if_good=follow)
    await screen.finish(
        [one._replace(text=f"{label}: " * bool(label) + one.text) for one in verdict]
    )
    return 0


async def attach(handle: Handle, timestamps: bool, ports: Sequence[tuple[int, int]]) -> int:
    # Only a detached job's debuggers are answered here. A foreground job has its own terminal.
    stored = await handle.load()
    detached = stored.manifest.spec["detach"]
    if stored.outcome:
        await handle.catch_up()
    await _say_if_queued(handle)
    screen = Screen(View(timestamps=timestamps, interactive=detached))
    screen.on_closed = lambda: leave(128 + signal.SIGPIPE)
    waiting = asyncio.ensure_future(handle.wait(for_output=True))
    forwarding = TaskOwner(waiting.cancel)
    if ports and not stored.outcome:
        from sshlaunch.jobs.forward import Ports, follow_first_node

        forwarding.start(follow_first_node(Ports(ports), handle, screen.tell))
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, waiting.cancel)
    Keyboard(handle, screen.printer)
    screen.follow(*await handle.read_output())
    await asyncio.wait([waiting])
    await forwarding.close()
    if waiting.cancelled():
        text = f"the job is still running; `sshlaunch stop {handle.id}` stops it"
        await screen.abandon(Notice("info", text))
        return 128 + signal.SIGINT
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, screen.cut_short)
    await handle.note_collected()
    await screen.finish(waiting.result().report)
    return waiting.result().exit_code


async def stacks(handle: Handle) -> int:
    Outlet(1).write([for_terminal(await handle.stacks() + "\n")])
    return 0


async def _verdict(handle: Handle, *, if_good: bool) -> list[Notice]:
    with contextlib.suppress(Damaged):
        outcome = (await handle.load()).outcome
        if outcome and (if_good or outcome.report[-1].level == "error"):
            return outcome.report[-1:]
    return []


async def _say_if_queued(handle: Handle) -> None:
    with contextlib.suppress(Damaged):
        if (await handle.load()).state == "queued":
            Outlet(2).tell(Notice("info", f"job {handle.id} is queued; `sshlaunch ps` says why"))


def _tell_warnings(handle: Handle) -> None:
    for notice in handle.warnings:
        Outlet(2).tell(notice)
    handle.warnings.clear()


async def _choose_nodes(handle: Handle, wanted: str | None) -> Callable[[Chunk], bool]:
    """Return the filter for --node. A rank may have had several hosts, if spares were used."""
    plan = None if wanted is None else (await handle.load()).manifest.plan
    if plan is None:
        return lambda chunk: True
    attempts = [plan.nodes_in(attempt) for attempt in range(max(plan.attempt, 0) + 1)]
    ranks = [
        {one.rank for one in nodes if wanted in (one.host, str(one.rank))} for nodes in attempts
    ]
    if not any(ranks):
        hosts = fold_names(node.host for node in plan.nodes)
        hint = f"give a node rank from 0 to {len(plan.nodes) - 1}, or one of {hosts}"
        raise InputError(f"--node: the job has no node {wanted}", hint)
    return lambda chunk: chunk.node in ranks[min(chunk.attempt, len(ranks) - 1)]
