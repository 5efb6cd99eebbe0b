"""Lays a snapshot out as the lines of `top`. It does no I/O, and reads no text as markup.

The hosts get the most detail that fits: a line for each GPU, a line for each host, or several hosts
on a line. A key chooses another, which can then be scrolled.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from sshlaunch.cli.render.gpus import listed_gpus, memory_cell
from sshlaunch.jobs.record import Stored
from sshlaunch.jobs.top.host_watch import HostWatch
from sshlaunch.jobs.top.overview import JobView, Snapshot
from sshlaunch.notice import count, fold_by_text
from sshlaunch.plan.inventory import Gpu
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.ssh.reasons import printable

BARS = "▁▂▃▄▅▆▇█"
HOT = 85  # degrees Celsius; most GPUs begin to slow down about here
NAME_WIDTH = 20
GRID = 2  # the last of the three layouts for hosts
_LINES = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
_PAGES = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}

Cell = str | Text


class User(NamedTuple):
    """Somebody on a GPU."""

    who: str
    age: float | None


class TopScreen:
    def __init__(self) -> None:
        self._chosen: int | None = None  # the layout for hosts, once the user picks one
        self._shown = self._first = 0
        self._room = 1

    def press(self, key: str) -> None:
        if key == "\t":
            self._chosen, self._first = (self._shown + 1) % (GRID + 1), 0
        self._first += _LINES.get(key, 0) + _PAGES.get(key, 0) * self._room

    def in_full(self, snapshot: Snapshot) -> list[Text]:
        parts = [_jobs(snapshot.jobs), _queue(snapshot), _by_gpu(snapshot.hosts)]
        return [_title(snapshot), *_problems(snapshot), *_spaced(parts)]

    def fit(self, snapshot: Snapshot, width: int, height: int) -> list[Text]:
        hosts, grid = snapshot.hosts, _grid(snapshot.hosts, width)
        title = [_title(snapshot), *_clip(_problems(snapshot), max(2, height // 8))]
        jobs, queue = _jobs(snapshot.jobs), _queue(snapshot)
        # The jobs and the queue may take half of the screen, plus any lines that the hosts leave.
        ours = max(height // 2, height - len(grid) - 4) - len(title)
        queue = _clip(queue, max(2, ours // 3, ours - len(jobs)))
        parts = [_clip(jobs, max(3, ours - len(queue))), queue]
        self._room = room = max(1, height - sum(map(len, (title, *parts))) - 2)  # heading and keys
        sizes = [sum(len(gpus_of(host)) or 1 for host in hosts), len(hosts), 0]
        fitting = next(form for form, size in enumerate(sizes) if size <= room)
        self._shown = fitting if self._chosen is None else self._chosen
        table = grid if self._shown == GRID else (_by_gpu, _by_host)[self._shown](hosts)
        heading, rows = table[:1], table[1:]
        self._first = first = max(0, min(self._first, len(rows) - room))
        parts.append([*heading, *rows[first : first + room]])
        lines = [*title, *_spaced(parts)]
        if len(lines) >= height:
            lines = [line for part in (title, *parts) for line in part][: height - 1]
        keys = "q quits" + "   tab changes the detail" * bool(rows)
        if len(rows) > room:
            keys += f"   ↑↓ space scroll (lines {first + 1}-{first + room} of {len(rows)})"
        lines += [*(Text() for _ in range(height - 1 - len(lines))), Text(keys, "dim")]
        for line in lines:
            line.rstrip()
            line.truncate(width, overflow="ellipsis")
        return lines


def gpus_of(host: HostWatch) -> list[Gpu]:
    return listed_gpus(host.host, host.inventory)


def users_of(host: HostWatch, gpu: Gpu) -> list[User]:
    inventory, ages = host.inventory, host.overview["ages"] if host.overview else {}
    users = [
        User(f"{job.user} {job.name or job.job}", ages.get(job.file))
        for job in inventory.jobs_on(gpu)
    ]
    for one in inventory.strangers_on(gpu):
        who = " ".join(filter(None, [one.user, one.name, f"(pid {one.pid})" * bool(one.pid)]))
        users.append(User(who or "a process", ages.get(str(one.pid))))
    return users or [User(who, None) for who in inventory.users_of(gpu)]


def host_problems(snapshot: Snapshot) -> list[str]:
    lost = [(one.host.host, f"lost: {one.problem}") for one in snapshot.hosts if one.problem]
    blind = [(one.host.host, one.overview and one.overview["problem"]) for one in snapshot.hosts]
    return fold_by_text([*lost, *((name, why) for name, why in blind if why)])


# The parts above the hosts.


def _title(snapshot: Snapshot) -> Text:
    hosts = snapshot.hosts
    gpus = [gpu for host in hosts for gpu in gpus_of(host)]
    facts = [time.strftime("%H:%M:%S"), count(len(hosts), "host")]
    if lost := sum(bool(host.problem) for host in hosts):
        facts[-1] += f", {lost} lost"
    if gpus:
        free = sum(gpu.is_free and gpu.visible for gpu in gpus)
        facts.append(f"{free} of {count(len(gpus), 'GPU')} free")
    if not (snapshot.jobs or snapshot.queue):
        facts.append("you have no jobs" + "; name hosts with -H or -w" * (not hosts))
    return Text.assemble(("sshlaunch top", "bold"), "   ", "   ".join(facts))


def _problems(snapshot: Snapshot) -> list[Text]:
    texts = [*host_problems(snapshot), *(notice.text for notice in snapshot.warnings)]
    return [_text(text, "red") for text in texts]


def _jobs(jobs: Sequence[JobView]) -> list[Text]:
    rows: list[list[Cell]] = []
    for job in jobs:
        manifest, plan = job.stored.manifest, job.stored.manifest.plan
        attempt = f"{plan.attempt + 1} of {manifest.spec['max_restarts'] + 1}" if plan else ""
        slowest = "" if job.slowest is None else f"rank {job.slowest}"
        hosts = [node.host for node in plan.nodes if job.slowest in node.ranks] if plan else []
        rows.append(
            [
                _name(manifest.name or manifest.id),
                job.stored.state,
                _age(manifest.started and time.time() - manifest.started),
                attempt,
                _text(job.rate, "yellow" if job.rate.startswith("none") else ""),
                _text(" on ".join([slowest, *hosts]), "yellow"),
            ]
        )
    lines = _table(["JOB", "STATE", "TIME", "ATTEMPT", "PROGRESS", "SLOWEST"], rows)
    for place, job in reversed(list(enumerate(jobs, 2))):
        if last := job.stored.reason or job.line:
            lines.insert(place, Text("  ") + _text(last, "dim"))
    return lines


def _queue(snapshot: Snapshot) -> list[Text]:
    batches: dict[str, list[Stored]] = {}
    for job in snapshot.queue:
        batches.setdefault(job.manifest.batch, []).append(job)
    rows: list[list[Cell]] = []
    for first, *rest in batches.values():
        manifest = first.manifest
        name = (manifest.spec["queued"]["name"] or manifest.batch) if rest else manifest.name
        waited = _age(time.time() - manifest.created)
        rows.append([_name(name or manifest.id), str(1 + len(rest)), waited, first.reason or ""])
    for place in snapshot.others:
        rows.append([_name(place.name or place.job), str(place.count), "", f"of {place.user}"])
    return _table(["QUEUE", "JOBS", "WAITED", "WHY"], rows)


# The three layouts for hosts. Each begins with a heading.


def _by_gpu(hosts: Sequence[HostWatch]) -> list[Text]:
    rows: list[list[Cell]] = []
    for host in hosts:
        for gpu in gpus_of(host):
            load = "" if gpu.utilization is None else f"{gpu.utilization:>3}%"
            memory, heat, users = memory_cell(gpu), _heat(host, [gpu]), _users(host, [gpu])
            rows.append([_name(host.host.host), str(gpu.index), load, memory, heat, users])
        if not gpus_of(host):
            rows.append([_name(host.host.host), "", "", "", "", _condition(host)])
    return _table(["HOST", "GPU", "LOAD", "MEMORY", "TEMP", "USED BY"], rows)


def _by_host(hosts: Sequence[HostWatch]) -> list[Text]:
    rows: list[list[Cell]] = []
    for host in hosts:
        gpus = gpus_of(host)
        memory = [gpu.memory and (gpu.memory_used or 0) / gpu.memory for gpu in gpus]
        users = _users(host, gpus) if gpus else _condition(host)
        bars = [_load_bars(gpus), _bars(gpus, memory)]
        rows.append([_name(host.host.host), *bars, _heat(host, gpus), users])
    return _table(["HOST", "LOAD", "MEMORY", "TEMP", "USED BY"], rows)


def _grid(hosts: Sequence[HostWatch], width: int) -> list[Text]:
    cells, holders = [], dict[str, tuple[list[str], list[float]]]()
    pad = max((_name(host.host.host).cell_len for host in hosts), default=0)
    for host in hosts:
        name, gpus = _name(host.host.host), gpus_of(host)
        name.pad_right(pad - name.cell_len + 1)
        state = _load_bars(gpus) + " " + _heat(host, gpus) if gpus else _condition(host)
        cells.append(name + state)
        for user in (user for gpu in gpus for user in users_of(host, gpu)):
            names, ages = holders.setdefault(user.who, ([], []))
            names.append(host.host.host)
            ages += filter(None, [user.age])
    each = max((cell.cell_len for cell in cells), default=0) + 2
    across = max(1, (width + 2) // each)
    for cell in cells:
        cell.pad_right(each - cell.cell_len)
    lines = [Text().join(cells[first : first + across]) for first in range(0, len(cells), across)]
    for who, (names, ages) in holders.items():
        since = f" for {_age(max(ages))}" if ages else ""
        lines.append(_text(f"{who}{since}: {fold_names(names)}"))
    return [Text("HOST, LOAD OF EACH GPU, HIGHEST TEMPERATURE", "bold"), *lines] if lines else []


def _condition(host: HostWatch) -> Text:
    """Return the state to show for a host that has no GPUs to list."""
    if host.problem:
        return Text("lost", "bold red")
    if host.overview is None:
        return Text("connecting", "dim")
    return Text("unknown", "red") if host.overview["problem"] else Text("no GPUs", "dim")


def _users(host: HostWatch, gpus: Sequence[Gpu]) -> Text:
    ages = {user.who: user.age for gpu in gpus for user in users_of(host, gpu)}
    faults = dict.fromkeys(gpu.fault for gpu in gpus if gpu.fault)
    words = [f"{who} for {_age(age)}" if age else who for who, age in ages.items()]
    return _text(", ".join([*faults, *words])) or Text("free", "green")


def _heat(host: HostWatch, gpus: Sequence[Gpu]) -> Text:
    known = host.overview["temperatures"] if host.overview else {}
    degrees = max((known[gpu.uuid] for gpu in gpus if gpu.uuid in known), default=None)
    if degrees is None:
        return Text()
    return Text(f"{degrees:.0f}°", "bold red" if degrees >= HOT else "")


def _load_bars(gpus: Sequence[Gpu]) -> Text:
    return _bars(gpus, [gpu.utilization and gpu.utilization / 100 for gpu in gpus])


def _bars(gpus: Sequence[Gpu], shares: Sequence[float | None]) -> Text:
    """Draw one character for each GPU. A dot is a free GPU."""
    bars = Text()
    for gpu, share in zip(gpus, shares, strict=True):
        if gpu.fault or gpu.is_free:
            bars.append(*(("!", "red") if gpu.fault else ("·", "green")))
        else:
            bars.append("?" if share is None else BARS[min(int(share * 8), 7)], "cyan")
    return bars


# Text.


def _text(words: str, style: str = "") -> Text:
    return Text.assemble((printable(words.replace("\n", " ")), style))


def _name(name: str) -> Text:
    """Shorten a long name in the middle, since its end says more."""
    half = NAME_WIDTH // 2
    return _text(name if cell_len(name) <= NAME_WIDTH else f"{name[: half - 1]}…{name[-half:]}")


def _age(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(max(1, round(seconds)))


def _table(heading: Sequence[str], rows: Sequence[Sequence[Cell]]) -> list[Text]:
    if not rows:
        return []
    cells = [[Text.assemble((name, "bold")) for name in heading]]
    cells += [[_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    for column in list(zip(*cells, strict=True))[:-1]:
        widest = max(cell.cell_len for cell in column)
        for cell in column:
            cell.pad_right(widest - cell.cell_len)
    return [Text("  ").join(row) for row in cells]


def _clip(lines: list[Text], most: int) -> list[Text]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], Text(f"and {count(len(lines) - most + 1, 'more line')}", "dim")]


def _spaced(parts: Sequence[list[Text]]) -> list[Text]:
    return [line for part in parts if part for line in (Text(), *part)]
