"""The launcher's part in a job that has an image. `node/container/` does the work."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from sshlaunch.coordinator.prepare.survey import refuse_unfit_python
from sshlaunch.hosts.node import Node, on_all
from sshlaunch.notice import Notice, Say, first_lines, fold_by_text
from sshlaunch.plan.build import Member
from sshlaunch.plan.devices import renumbered
from sshlaunch.plan.images import about_images
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.prepare import EnterContainer

LOOK_SECONDS = 0.1
FIRST_PAUSE, LONGEST_PAUSE = 3.0, 30.0  # between reports of progress


@contextlib.contextmanager
def showing_pulls(spec: JobSpec, nodes: Sequence[Node], say: Say) -> Iterator[None]:
    """While the body surveys these nodes, say which of them pull the image, and how that goes."""
    if not spec.image:
        yield
        return
    loop, began = asyncio.get_running_loop(), time.monotonic()
    announced: set[Node] = set()
    due, pause = began + FIRST_PAUSE, FIRST_PAUSE
    timer: asyncio.TimerHandle = loop.call_later(LOOK_SECONDS, lambda: look())

    def announce() -> None:
        new = [node for node in nodes if "pulling" in node.status and node not in announced]
        if new:
            announced.update(new)
            say(Notice("info", f"{fold_names(node.name for node in new)}: pulling {spec.image}"))

    def look() -> None:
        nonlocal timer, due, pause
        announce()
        now = time.monotonic()
        if now >= due:
            so_far = f"pulling for {format_duration(round(now - began))}"
            states = ((node.name, node.status.get("pulling")) for node in nodes)
            texts = [
                (name, f"{so_far}: {text or 'starting'}")
                for name, text in states
                if text is not None
            ]
            for line in first_lines(fold_by_text(texts)):
                say(Notice("info", line))
            pause = min(pause * 1.5, LONGEST_PAUSE)
            due = now + pause
        timer = loop.call_later(LOOK_SECONDS, look)

    try:
        yield
        announce()
    finally:
        timer.cancel()


async def enter_containers(
    spec: JobSpec, nodes: Sequence[Node], members: list[Member], say: Say, *, is_first: bool
) -> list[Member]:
    """Start the containers that had to wait until their GPUs were leased."""
    if not spec.image:
        return members
    by_node = dict(zip(nodes, members, strict=True))

    async def enter(node: Node) -> Member:
        member = by_node[node]
        if not (member.facts.container and member.facts.container["is_provisional"]):
            return member
        gpus = list(member.share.devices)
        if gpus and any(word.partition("=")[0] == "--gpus" for word in spec.runtime_arg):
            raise Refused(
                "--runtime-arg has --gpus, but the container gets the GPUs that the job leases",
                "choose them with --gpu, or lease none with --gpu none",
            )
        answer = await node.agent.call(EnterContainer(gpus=gpus))
        facts = member.facts.updated(answer)
        refuse_unfit_python(spec, facts)
        numbers = facts.container["numbers"] if facts.container else {}
        return member._replace(facts=facts, share=renumbered(member.share, numbers))

    members = await on_all(nodes, enter)
    found = [(one.host.host, one.facts) for one in members]
    for notice in about_images(spec, found, leases_none=spec.gpu == "none") if is_first else ():
        say(notice)
    if is_first and spec.warm:
        text = "the job runs cold: --warm cannot keep imports in a container"
        say(Notice("info", text, "--warm still keeps the SSH connections"))
    return members
