"""A plan's units and costs, and their form as plain text, so that a training script can log one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

Row = Sequence[str]


@dataclass(frozen=True)
class Unit:
    """Parameters that are gathered and freed together. The root's path is empty."""

    path: str
    type: str
    parent: str | None  # the path of the unit around it
    parameter_names: tuple[str, ...]
    parameters: int
    gathered_bytes: int
    guarded: bool


@dataclass(frozen=True)
class Plan:
    """`print(plan)` draws it. Counts are for one step, and memory is for one rank."""

    policy: str
    world_size: int
    units: tuple[Unit, ...]  # the root first, and each unit before those inside it
    all_gathers: int
    reduce_scatters: int
    sharded_bytes: int
    peak_bytes: int
    warnings: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return _draw(self)


def _draw(plan: Plan) -> str:
    root, *_ = plan.units
    inside: dict[str | None, list[Unit]] = defaultdict(list)
    for unit in plan.units:
        inside[unit.parent].append(unit)
    rows = [
        ("unit", "type", "count", "parameters", "gathered"),
        _row("(root)", root, 1),
        *_branches(root, inside, "", 1),
    ]
    return "\n".join(
        [
            f"{plan.policy}, world size {plan.world_size}",
            "",
            *_table(rows, text_columns=2),
            "",
            *_table(list(_figures(plan).items()), text_columns=1),
            *(f"warning: {line}" for line in plan.warnings),
            *(f"note: {line}" for line in plan.notes),
        ]
    )


def compare(*plans: Plan) -> str:
    """A table with one column for each plan."""
    columns = [{**_figures(plan), "warnings": str(len(plan.warnings))} for plan in plans]
    labels = [f"[{number}]" for number in range(1, len(plans) + 1)]
    names = columns[0] if columns else ()
    rows = [["", *labels], *([name, *(column[name] for column in columns)] for name in names)]
    legend = [
        f"{label} {plan.policy}, world size {plan.world_size}"
        for label, plan in zip(labels, plans, strict=True)
    ]
    return "\n".join([*legend, "", *_table(rows, text_columns=1)])


def format_bytes(count: float) -> str:
    for power, name in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {name}"
    return f"{count:.0f} B"


def _figures(plan: Plan) -> dict[str, str]:
    return {
        "units": f"{len(plan.units):,}",
        "largest unit": format_bytes(max(unit.gathered_bytes for unit in plan.units)),
        "all-gathers per step": f"{plan.all_gathers:,}",
        "reduce-scatters per step": f"{plan.reduce_scatters:,}",
        "shards per rank": format_bytes(plan.sharded_bytes),
        "peak parameters per rank": format_bytes(plan.peak_bytes),
    }


def _branches(
    holder: Unit, inside: dict[str | None, list[Unit]], indent: str, repeats: int
) -> Iterator[Row]:
    """Units that differ only in their numbers share a row."""

    def shape(unit: Unit, around: Unit) -> str:
        inner = [shape(each, unit) for each in inside[unit.path]]
        name = ["#" if part.isdigit() else part for part in _relative(unit, around)]
        return repr((name, unit.type, unit.parameters, unit.gathered_bytes, inner))

    alike: dict[str, list[Unit]] = defaultdict(list)
    for unit in inside[holder.path]:
        alike[shape(unit, holder)].append(unit)
    for position, units in enumerate(alike.values(), start=1):
        branch, below = ("└─ ", "   ") if position == len(alike) else ("├─ ", "│  ")
        parts = zip(*(_relative(unit, holder) for unit in units), strict=True)
        name = ".".join(map(_fold, parts))
        yield _row(indent + branch + name, units[0], repeats * len(units))
        yield from _branches(units[0], inside, indent + below, repeats * len(units))


def _relative(unit: Unit, holder: Unit) -> list[str]:
    return unit.path.removeprefix(f"{holder.path}.").split(".")


def _fold(names: Sequence[str]) -> str:
    """0, 1, 2 and 5 become [0-2,5]."""
    if len(set(names)) == 1:
        return names[0]
    numbers = enumerate(sorted(set(map(int, names))))
    runs = [[n for _, n in run] for _, run in groupby(numbers, lambda pair: pair[1] - pair[0])]
    return "[" + ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "]"


def _row(name: str, unit: Unit, count: int) -> Row:
    kind = f"{unit.type} (guarded)" if unit.guarded else unit.type
    return name, kind, f"{count:,}", f"{unit.parameters:,}", format_bytes(unit.gathered_bytes)


def _table(rows: Sequence[Row], text_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
