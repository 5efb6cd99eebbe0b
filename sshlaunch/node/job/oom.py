"""Evidence that the kernel has just killed something for lack of memory."""

from __future__ import annotations

SAMPLES = 30  # the seconds of history to keep: a large process takes many seconds to die


def _counter_files(pid: int | str) -> list[str]:
    """List the OOM counters, the cgroup's first: the machine's counter includes other users."""
    files = []
    try:
        with open(f"/proc/{pid}/cgroup") as groups:
            for line in groups:
                _, controllers, path = line.strip().split(":", 2)
                if controllers == "memory":
                    files.append(f"/sys/fs/cgroup/memory{path}/memory.oom_control")
                elif not controllers:
                    files.append(f"/sys/fs/cgroup{path}/memory.events")
    except OSError:
        return []
    return [*files, "/proc/vmstat"]


class OomWatch:
    def __init__(self, pid: int | str = "self") -> None:
        """`pid` is a process in the job's cgroup."""
        self._files = _counter_files(pid)
        self._counts = [self._count()]

    def sample(self) -> None:
        """Call this every second, so that an old kill does not count as evidence."""
        self._counts = [*self._counts, self._count()][-SAMPLES:]

    def killed_lately(self) -> bool:
        return self._count() > self._counts[0]

    def _count(self) -> int:
        for path in self._files:
            try:
                with open(path) as file:
                    return int(file.read().partition("oom_kill ")[2].split()[0])
            except (OSError, IndexError):
                continue
        return 0
