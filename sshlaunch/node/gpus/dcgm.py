"""Health and job statistics from a DCGM host engine, through dcgmi. This runs in a keeper."""

from __future__ import annotations

import contextlib
import json
import re

from ...wire.errors import Refused
from ...wire.gpus import KeeperWarned, Measured
from .tools import number, one_line, run_tool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from ...wire.gpus import GpuName
    from .keeper import Keeping

NO_ENGINE = 235
HINT = "see whether dcgmi works there, or drop --dcgm"
LAP_SECONDS = 1800.0  # the engine keeps samples for an hour, so we measure a long job in laps


class Engine:
    def __init__(self, tool: str, env: dict[str, str], address: str, label: str) -> None:
        """`label` names our groups and jobs in the engine, so people can tell who made them."""
        self.label = f"sshlaunch-{label}"
        self._tool = tool
        self._env = env
        self._address = address

    def call(self, command: str, *words: str) -> str:
        status, text = self._run(command, *words)
        if status:
            raise Refused(f"dcgmi {command} failed: {one_line(text)}", HINT)
        return text

    def find(self, gpus: list[GpuName]) -> dict[str, GpuName]:
        """Map DCGM's ids to the GPUs. These ids may differ from nvidia-smi's indices."""
        listing = self._run("discovery", "-l")[1]
        found = re.findall(r"^\| *(\d+) *\| *Name:.*?UUID: *(GPU-[\w-]+)", listing, re.M | re.S)
        ids = {uuid: one for one, uuid in found} or {g["uuid"]: str(g["index"]) for g in gpus}
        for gpu in gpus:
            if gpu["uuid"] not in ids:
                raise Refused(
                    f"the DCGM host engine at {self._address} does not know GPU {gpu['index']}",
                    "give --dcgm a bare port, so that each node asks its own engine",
                )
        return {ids[gpu["uuid"]]: gpu for gpu in gpus}

    @contextlib.contextmanager
    def group(self, ids: list[str]) -> Iterator[str]:
        """Make a group and always delete it: groups outlive dcgmi, and an engine allows 64."""
        status, text = self._run("group", "-c", self.label, "-a", ",".join(ids))
        made = re.search(r"group ID of (\d+)", text)  # the group exists even if adding GPUs failed
        try:
            if status or not made:
                hint = "`dcgmi group -l` lists its groups, and `dcgmi group -d ID` deletes one"
                raise Refused(f"dcgmi group failed: {one_line(text)}", hint)
            yield made[1]
        finally:
            if made:
                self._delete(made[1])

    def check_health(self, gpus: list[GpuName]) -> dict[str, list[str]]:
        """Map the UUID of each unhealthy GPU to "Warning" or "Failure", and the reason."""
        by_id = self.find(gpus)
        if self._health(list(by_id))[0] == "Healthy":
            return {}
        # Check each GPU alone: DCGM versions label a GPU's incidents differently, but all give the
        # same overall verdict.
        verdicts = {gpu["uuid"]: self._health([one]) for one, gpu in by_id.items()}
        return {uuid: verdict for uuid, verdict in verdicts.items() if verdict[0] != "Healthy"}

    def _delete(self, group: str) -> None:
        try:
            self.call("group", "-d", group)
        except Refused as refusal:
            text = f"cannot delete DCGM group {group}: {refusal.message}"
            raise Refused(text, refusal.hint) from None

    def _health(self, ids: list[str]) -> list[str]:
        with self.group(ids) as group:
            self.call("health", "-g", group, "-s", "a")
            text = self.call("health", "-g", group, "-c", "-j")
        try:
            body = json.loads(text)["body"]
            verdict = body.pop("Overall Health")["value"]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Refused(f"cannot read dcgmi's health report: {one_line(text)}", HINT) from None
        return [verdict, one_line(" ".join(_incidents(body))) or "no reason given"]

    def _run(self, command: str, *words: str) -> tuple[int, str]:
        argv = [self._tool, command, "--host", self._address, *words]
        status, text = run_tool(argv, self._env, HINT)
        if status == NO_ENGINE:
            raise Refused(
                f"no DCGM host engine answers at {self._address}",
                "start nv-hostengine there (the nvidia-dcgm service), or drop --dcgm",
            )
        return status, text


class Meter:
    """Adds up what a group of GPUs does."""

    def __init__(self, engine: Engine, gpus: dict[str, GpuName], group: str) -> None:
        self._engine = engine
        self._gpus = gpus
        self._group = group
        self._laps: list[dict[str, dict[str, Any]]] = []
        engine.call("stats", "-g", group, "-e")

    def start_lap(self) -> None:
        self._engine.call("stats", "-g", self._group, "-s", self._engine.label)

    def end_lap(self) -> None:
        job = self._engine.label
        try:
            self._engine.call("stats", "-x", job)
            self._laps.append(parse_stats(self._engine.call("stats", "-j", job, "-v")))
        finally:
            self._engine.call("stats", "-r", job)

    def usage(self) -> list[dict[str, Any]]:
        return [
            {"gpu": gpu["index"], "uuid": gpu["uuid"], "model": gpu["name"], **add_up(laps)}
            for one, gpu in self._gpus.items()
            for laps in [[lap[one] for lap in self._laps if one in lap]]
            if laps
        ]


def measure_job(
    engine: Engine, gpus: list[GpuName], keeping: Keeping, answer: dict[str, Any]
) -> None:
    """Measure until the job ends. Once the job runs, an engine error is only a warning."""
    by_id = engine.find(gpus)
    with engine.group(list(by_id)) as group:
        meter = Meter(engine, by_id, group)
        meter.start_lap()
        keeping.answer(answer)
        ended = False
        while not ended:
            ended = keeping.job_ends_within(LAP_SECONDS)
            for step in [meter.end_lap] if ended else [meter.end_lap, meter.start_lap]:
                try:
                    step()
                except Refused as refusal:
                    keeping.tell(
                        KeeperWarned(text=f"its GPU figures are incomplete: {refusal.message}")
                    )
            keeping.tell(Measured(usage=meter.usage()))


def parse_stats(text: str) -> dict[str, dict[str, Any]]:
    """Return the figures of each GPU by DCGM id, from the tables of `stats -j JOB -v`."""
    names = {
        "Total Execution Time": "seconds",
        "Energy Consumed": "energy_joules",
        "SM Utilization": "utilization_percent",
        "Max GPU Memory Used": "peak_memory_bytes",
    }
    tables: dict[str, dict[str, Any]] = {}
    table: dict[str, Any] = {}
    for cells in ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()):
        if len(cells) == 1 and cells[0].startswith(("GPU ID:", "Summary")):
            table = tables[cells[0].split()[-1]] = dict.fromkeys(names.values())
        elif len(cells) == 2 and cells[0].partition(" (")[0] in names:
            table[names[cells[0].partition(" (")[0]]] = number(cells[1].replace("Avg:", ""))
    return tables


def add_up(laps: list[dict[str, Any]]) -> dict[str, Any]:
    def known(key: str) -> list[dict[str, Any]]:
        return [lap for lap in laps if lap[key] is not None]

    total: dict[str, Any] = dict.fromkeys(laps[0])
    for key in ("seconds", "energy_joules"):
        if known(key):
            total[key] = round(sum(lap[key] for lap in known(key)), 2)
    if known("peak_memory_bytes"):
        total["peak_memory_bytes"] = int(max(lap["peak_memory_bytes"] or 0 for lap in laps))
    loads = [(x["utilization_percent"], x["seconds"] or 0.01) for x in known("utilization_percent")]
    if loads:
        busy = sum(load * seconds for load, seconds in loads)
        total["utilization_percent"] = round(busy / sum(seconds for _, seconds in loads), 1)
    return total


def _incidents(tree: Any) -> list[str]:
    """Return all the text of a report except the verdicts. A long message comes in pieces."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list):
        return [text for branch in tree for text in _incidents(branch)]
    return [] if tree in ("Healthy", "Warning", "Failure") else [str(tree)]
