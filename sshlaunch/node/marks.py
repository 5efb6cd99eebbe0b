"""What this node remembers of a job across its attempts, so that no coordinator has to.

A coordinator may be asleep during a stop or a takeover, and then start the next attempt. So whoever
stops or restarts a job first leaves a mark, and every start reads the marks under the same lock.
Either the start sees the mark, or the process that leaves the mark sees the start.

A mark is an empty file named JOB+KIND+VALUE. It can be made on a full disk, and is never partial.
"""

from __future__ import annotations

import fcntl
import os

from ..files import disk, locations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.status import Marks


class JobMarks:
    """A context manager that holds the lock."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._root = locations.private_root()

    def __enter__(self) -> JobMarks:
        self._lock = os.open(self._root, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        return self

    def __exit__(self, *exception: object) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)

    def add(self, marks: Marks) -> None:
        for kind, value in marks.items():
            words = value if isinstance(value, list) else [value]
            disk.touch("+".join(map(str, [f"{self._root}/{self._job}", kind, *words])))

    def vote(self, attempt: int, staying: list[int]) -> bool:
        """Agree, unless this host has agreed to a restart that keeps none of these nodes."""
        prefix = f"{self._job}+stays+{attempt}+"
        earlier = [
            name[len(prefix) :] for name in os.listdir(self._root) if name.startswith(prefix)
        ]
        nodes = sum(1 << index for index in staying)
        if not all(int(one, 16) & nodes for one in earlier):
            return False
        disk.touch(f"{self._root}/{prefix}{nodes:x}")
        disk.flush_to_disk(self._root)
        return True

    def read(self) -> Marks:
        marks: Marks = {}
        attempts = []
        for name in os.listdir(self._root):
            job, *words = name.split("+")
            if name.startswith(self._job + ".") and os.path.exists(f"{self._root}/{name}/manifest"):
                attempts.append((int(name.split(".")[1]), name))
            elif job == self._job and words[0] == "stopped":
                marks["stopped"] = max(marks.get("stopped", 0), int(words[1]))
            elif job == self._job and words[0] == "ended":
                marks["ended"] = max(marks.get("ended", -1), int(words[1]))
            elif job == self._job and words[0] == "epoch":
                marks["epoch"] = max(marks.get("epoch", []), [int(words[1]), words[2]])
        if attempts:
            marks["latest"] = max(attempts)[1]
        return marks


def update_marks(job: str, more: Marks) -> Marks:
    with JobMarks(job) as marks:
        try:
            marks.add(more)
        except OSError:
            return marks.read()  # the coordinator will see that a mark is missing
        return marks.read()
