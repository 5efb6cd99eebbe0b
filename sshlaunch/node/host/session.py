"""The process that sshd starts. It serves requests about its host, until it joins a job."""

from __future__ import annotations

import os
import signal
import time

from ...wire.channel import Channel
from ...wire.link import Dispatcher
from ...wire.session import Bye, Claim, Join, Mark, Ping
from .. import sharing, workdir
from ..loop import Loop
from ..marks import update_marks
from .joining import join

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator, NoReturn

    from ...wire.link import Route
    from ...wire.session import Clock
    from ..copy.requests import Copying

FIRST_PATIENCE = 60.0
COPY_PATIENCE = 120.0  # the launcher may be waiting for its own disk


class Session:
    def __init__(self, hook_files: dict[str, str]) -> None:
        self._loop = Loop()
        self._hook_files = hook_files
        self._copies: Copying | None = None
        self._patience, self._least_patience = FIRST_PATIENCE, 0.0
        self._on_exit: list[Callable[[], object]] = [sharing.remove_own, workdir.remove_if_empty]
        self._link = link = Channel(self._loop, 0, 1)
        link.on_close = self._loop.stop
        link.dispatcher = Dispatcher(
            Ping.answered_by(self._ping),
            Bye.heard_by(lambda _: self._loop.stop()),
            Mark.heard_by(lambda request: update_marks(request.job, request.marks)),
            Join.answered_by(lambda request: join(link, request, hook_files)),
            Claim.served_by(self._loop.threaded(sharing.claim)),
            host=self._host,
            gpus=self._gpus,
            copy=lambda: self._copying().routes(),
            share=self._share,
            folder=self._folder,
            prepare=self._prepare,
            warm=self._warm,
        )

    def run(self) -> None:
        self._loop.drive(self._end_after_silence())
        try:
            self._loop.run()
        finally:
            for undo in self._on_exit:
                undo()

    def _ping(self, request: Ping) -> Clock:
        self._patience = max(request.patience, self._least_patience)
        return {"time": time.monotonic()}

    def _end_after_silence(self) -> Iterator[float]:
        while True:
            yield 1.0
            if time.monotonic() - self._link.heard > self._patience:
                self._loop.stop()

    def _host(self) -> list[Route]:
        from . import jobs

        return jobs.routes(self._loop)

    def _gpus(self) -> list[Route]:
        from ..gpus.watch import GpuWatch
        from ..prepare.survey import Workspace

        watch = GpuWatch(self._loop, Workspace())
        self._on_exit.append(watch.places.release)
        return watch.routes()

    def _copying(self) -> Copying:
        from ..copy.requests import Copying

        if self._copies is None:
            self._copies = Copying(self._loop)
            self._patience = self._least_patience = COPY_PATIENCE
            self._on_exit.insert(0, self._copies.finish)
        return self._copies

    def _share(self) -> list[Route]:
        from ..copy.exchange import Exchange

        return Exchange(self._copying(), None).routes()

    def _folder(self) -> list[Route]:
        from ..folder import requests
        from ..folder.use import FolderUse

        use = FolderUse()
        self._on_exit.append(use.close)
        return requests.routes(self._loop, use)

    def _prepare(self) -> list[Route]:
        from ...wire.prepare import LookAtWorkdir
        from ..folder.orders import look_at_workdir

        return [LookAtWorkdir.served_by(self._loop.threaded(look_at_workdir))]

    def _warm(self) -> list[Route]:
        from ...warm.node.session import WarmSession

        warm = WarmSession(self._loop, self._hook_files)
        self._on_exit.append(warm.close)
        for number in (signal.SIGTERM, signal.SIGHUP):
            self._loop.on_signal(number, self._loop.stop)
        return warm.routes()


def main(hook_files: dict[str, str]) -> NoReturn:
    try:
        Session(hook_files).run()
    finally:
        os._exit(0)  # any other status would have the shell try the next Python
