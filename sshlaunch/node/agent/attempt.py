"""One attempt of a job on this node: its start, its marks, and its verdict."""

from __future__ import annotations

import contextlib
import os
import time

from ...files import disk
from ...wire import errors, frames
from ...wire.errors import Refused
from ...wire.job import is_final, objection_to_start
from ..folder.orders import OrderFile
from ..job.work import Work
from ..marks import JobMarks, update_marks
from ..prepare.survey import Workspace
from .upkeep import Upkeep

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import Callable

    from ...wire.folder import Run
    from ...wire.job import Conclude, FindFiles, FoundFiles, OpenHub, Start
    from ...wire.local import Listener
    from ...wire.prepare import Port
    from ...wire.status import Epoch, Marks, Status, Stop
    from ..job.peers import Peers
    from ..loop import Loop
    from ..paths import AttemptFolder


TERMINATED: Stop = {"reason": "lost", "detail": "its agent got SIGTERM"}


class Attempt:
    def __init__(
        self,
        loop: Loop,
        folder: AttemptFolder,
        lock: int,
        listener: Listener,
        hook_files: dict[str, str],
    ) -> None:
        self.on_change: Callable[[], object] = lambda: None
        self.on_marks: Callable[[Marks], object] = lambda marks: None
        self.has_steering_client: Callable[[], bool] = lambda: False
        self.folder = folder
        self.work = Work(loop, folder, self._changed)
        self.workspace = Workspace(folder)
        self.work.belong_to(self.workspace)
        self.status = self.work.status
        self.upkeep = Upkeep(loop, folder, self.work.spool, lock, listener)
        self.peers: Peers | None = None
        self.restart_data: str | None = None
        self.is_steered = False
        self.has_record = bool(self.status.get("started"))  # a command of `exec` never has one
        self._loop = loop
        self._hook_files = hook_files
        self._lifeline: socket.socket | None = None
        self._marks: Marks = {}
        self._orders: OrderFile | None = None
        self.work.on_finish.append(self._leave_folder)
        if self.status["stop"] == TERMINATED:  # as an earlier agent has stored it
            self.status["stop"] = self.cause_of_sigterm()

    def cause_of_sigterm(self) -> Stop:
        """A `stop` of another version leaves a mark, and then sends that signal."""
        marks: Marks = {}
        with contextlib.suppress(OSError, Refused):
            marks = update_marks(self.folder.job, {})
        if "stopped" not in marks:
            return {**TERMINATED}
        self.status["cancelled"] = True
        return {"reason": "user", "code": marks["stopped"]}

    def report(self) -> Status:
        return {**self.work.snapshot(), "now": time.monotonic(), "steered": self.is_steered}

    def store_status(self) -> Status:
        report = self.report()
        if self.status.get("started"):
            self.folder.write_status(self.status)
        return report

    @property
    def outlasts_agent(self) -> bool:
        """A command of `exec` leaves no record, and a function's results go with the agent."""
        return self.has_record and not os.path.isdir(self.folder.function)

    def is_safe(self) -> bool:
        """Whether the launcher has the result, or a later agent could give it."""
        return self.upkeep.is_stored() if self.outlasts_agent else self.upkeep.released

    def lose(self, detail: str) -> None:
        self.work.stop({"reason": "lost", "detail": detail})

    def watch_guardian(self, lifeline: socket.socket) -> None:
        def died() -> None:
            self._loop.on_readable(lifeline.fileno(), None)
            self.lose("its agent's guardian was killed")

        self._lifeline = lifeline
        self._loop.on_readable(lifeline.fileno(), died)

    def see_epoch(self, epoch: Epoch | None) -> None:
        if epoch and epoch > self.status["epoch"]:
            self.status["epoch"] = epoch
            self._changed()
        self.is_steered = self.is_steered or epoch == self.status["epoch"]

    def add_marks(self, marks: Marks) -> None:
        self._marks = update_marks(self.folder.job, marks)
        self.on_marks(self._marks)

    def notice_marks(self) -> None:
        """Read the marks again. Between attempts, other agents of the job may add marks too."""
        if self.status["phase"] in ("preparing", "finished"):
            marks = update_marks(self.folder.job, {})
            if marks != self._marks:
                self._marks = marks
                self.on_marks(marks)
            if "stopped" in marks:  # give back the GPUs, even if the coordinator is frozen
                self.work.stop({"reason": "user", "code": marks["stopped"]}, hurry=True)

    def open_hub(self, request: OpenHub) -> Port:
        from ..job.peers import Hub

        self.peers = hub = Hub(self._loop, request.link, self.work.stop)
        return {"port": hub.port}

    def start(self, order: Start, epoch: Epoch) -> None:
        try:
            with JobMarks(self.folder.job) as marks:
                self._marks = marks.read()
                if objection := objection_to_start(self._marks, order.attempt, epoch):
                    self.on_marks(self._marks)
                    self.work.stop(objection)
                    return
                if order.manifest:
                    self._begin_record(bytes.fromhex(order.manifest))
            self.restart_data = order.restart_data
            self.status.update({"started": True, "detached": order.detached})
            self._meet_peers(order)
            self._run(order)
        except Exception as error:  # the other nodes are starting, and must not wait for this one
            self.lose(f"it could not start the job: {errors.describe(error)['message']}")
            raise

    def conclude(self, request: Conclude) -> None:
        is_last = request.result["state"] != "restarting"
        if is_last and not {"exit_code", "report", "unreached"} <= request.result.keys():
            raise Refused("the verdict is incomplete")
        if not is_final(self.status.get("result")):
            self.status["result"] = request.result
        if request.everyone:
            self.peers = None
        if is_last and self.workspace.use:
            self.workspace.use.release()
        self._changed()

    def note_writers(self, writers: list[int]) -> None:
        if self._orders:
            self._orders.add_writers(writers)

    def find_files(self, request: FindFiles) -> FoundFiles:
        workdir = self.workspace.workdir
        return {
            "found": [one for one in request.names if os.path.exists(os.path.join(workdir, one))]
        }

    def _note_run(self, run: Run) -> None:
        use, workdir = self.workspace.use, self.workspace.start
        if use and use.record:
            use.note_start(run, workdir)
        if run["order"]:
            folder = use.record.folder if use and use.record and run["is_synced"] else None
            self._orders = (
                OrderFile(folder.file(".order")) if folder else OrderFile.of_workdir(workdir)
            )
            self._orders.begin(run["order"], run["sharers"])

    def _leave_folder(self) -> None:
        """While a restart may follow, the job folder stays the job's until the verdict."""
        status, use = self.status, self.workspace.use
        if self._orders:
            self._orders.end()
        if status["stop"] and status["stop"]["reason"] in ("failure", "peer"):
            from ..prepare.ignored import find_missing, last_words

            words = last_words(self.work.snapshot())
            status["missing"] = find_missing(self.workspace.workdir, words)
            status["ignored"] = self.workspace.find_ignored(words)
            if self.workspace.shared and self.workspace.may_restart:
                status["has_unshared"] = self.workspace.has_unshared()
        for root in self.workspace.shared.values():
            root.note_end()
        if use and not (self.workspace.may_restart and status.get("started")):
            use.release()

    def _changed(self) -> None:
        self.on_change()

    def _begin_record(self, manifest: bytes) -> None:
        """Write the manifest. Its existence shows that the attempt has started here."""
        try:
            self.folder.keep("manifest", manifest)
        except OSError as error:
            self.work.warn(
                f"cannot store the job ({error.strerror}); no other machine can take it over"
            )
            disk.touch(self.folder.manifest)
        self.has_record = True
        self.upkeep.show_alive()

    def _meet_peers(self, order: Start) -> None:
        if order.link and order.node:
            from ..job.peers import Spoke

            self.peers = Spoke(self._loop, order.link, self.work.stop)
        if self.peers and self._lifeline:
            self.peers.begin()
            self._lifeline.send(frames.encode(self.peers.settings))  # in case we are killed

    def _run(self, order: Start) -> None:
        loop, work = self._loop, self.work
        if order.run:
            self._note_run(order.run)
        if order.watches_writes:
            from ..job.writes import WriteWatch

            def on_writer() -> None:
                self.note_writers(self.status["writers"])
                self._changed()

            writes = WriteWatch(loop, work, self.peers, self.workspace, on_writer)
            loop.post(lambda: loop.drive(writes.steps()))
        work.start(order, self.workspace, self._hook_files)
        if order.hang_timeout:
            from ..job.hangs import HangWatch

            loop.drive(HangWatch(loop, work, self.peers, order.hang_timeout, self._changed).steps())
