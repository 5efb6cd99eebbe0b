"""What --help prints: examples first, then the options in groups, as plain text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

COMMAND_GROUPS = {
    "Launch jobs": ("run", "submit", "rerun"),
    "Follow and end jobs": ("ps", "top", "logs", "attach", "stacks", "wait", "stop", "rm"),
    "Work on the hosts": ("exec", "push", "pull", "folders"),
    "Check and plan": ("check", "hosts", "gpus", "warm", "fsdp-plan"),
}
COMMON_OPTIONS = (
    *("--hostfile", "--hosts", "--nnodes", "--nproc-per-node", "--gpu"),
    *("--python", "--setup", "--env", "--sync", "--detach"),
)
EXAMPLES = {
    "sshlaunch": ["check -H hostfile", "run -H hostfile train.py --lr 3e-4", "run --help"],
    "run": [
        "run -H hostfile train.py --lr 3e-4",
        "run -w gpu01,gpu02 --sync --setup 'conda activate ml' train.py",
        "run -H hostfile --detach --name big --max-restarts 3 job.sh",
        "run --local 2 train.py",
    ],
    "submit": [
        "submit -H hostfile --sync --name big train.py",
        "submit --after big --in big eval.py",
        "submit -H hostfile --nnodes 1 --sweep lr=0.1,0.01 train.py --lr {lr}",
    ],
    "rerun": ["rerun big", "rerun big --exclude gpu02 -x HF_TOKEN"],
    "ps": ["ps", "ps --all 'lr*'", "ps -H hostfile --json"],
    "top": ["top", "top -H hostfile"],
    "logs": ["logs -f", "logs big --node gpu02 --tail 100"],
    "attach": ["attach big", "attach big --forward 6006"],
    "stacks": ["stacks big"],
    "wait": ["wait big", "wait 'lr*'"],
    "stop": ["stop big", "stop --all"],
    "rm": ["rm big", "rm --older-than 30d --outputs"],
    "exec": ["exec -H hostfile pip install wandb", "exec --in big ls -l ckpt"],
    "push": ["push -H hostfile data /scratch/", "push --in big eval.py ./"],
    "pull": ["pull big", "pull big ckpt/last --to results"],
    "folders": ["folders -H hostfile", "folders -H hostfile --remove proj-5c1e09aa"],
    "check": ["check -H hostfile", "check -H hostfile --setup 'conda activate ml'"],
    "hosts": ["hosts -H hostfile", "hosts -w 'gpu[01-04]' --exclude gpu02"],
    "gpus": ["gpus -H hostfile"],
    "warm": ["warm", "warm --stop"],
    "fsdp-plan": ["fsdp-plan model:build", "fsdp-plan model:build -n 16 -p 'by_type(Block)'"],
}
EXAMPLES["status"] = EXAMPLES["ps"]
OTHER_TOOLS_WORDS = {"kill": "stop", "cancel": "stop", "ls": "ps", "list": "ps"}
NEED_A_TERMINAL = {"--stdin", "--forward"}  # `submit` reads them only to refuse them


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (one for one in self.params if one.param_type_name == "argument")
        return ["[OPTIONS]", *map(_usage, arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_top(self, ctx, formatter)
        refused = NEED_A_TERMINAL if self.name == "submit" else set()
        parameters = (one for one in self.get_params(ctx) if refused.isdisjoint(one.opts))
        _write_parameters(formatter, parameters, self.name in ("run", "submit"))


class Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in OTHER_TOOLS_WORDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {OTHER_TOOLS_WORDS[args[0]]!r}?")
        return super().resolve_command(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_top(self, ctx, formatter)
        for title, names in COMMAND_GROUPS.items():
            commands = ((name, self.commands[name]) for name in names if name in self.commands)
            with formatter.section(title):
                formatter.write_dl([(f"{n:9}", one.get_short_help_str(999)) for n, one in commands])
        _write_parameters(formatter, self.get_params(ctx), has_many=False)


def _write_top(command: TyperCommand | TyperGroup, ctx: Any, formatter: Any) -> None:
    command.format_usage(ctx, formatter)
    command.format_help_text(ctx, formatter)
    with formatter.section("Examples"):
        for example in EXAMPLES[command.name or "sshlaunch"]:
            formatter.write(f"  sshlaunch {example}\n")


def _write_parameters(formatter: Any, parameters: Iterable[Any], has_many: bool) -> None:
    groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Common options": []}
    for one in parameters:
        if one.param_type_name == "argument":
            title = "Arguments"
        elif has_many and set(one.opts) & set(COMMON_OPTIONS):
            title = "Common options"
        else:
            title = one.rich_help_panel or ("Other options" if has_many else "Options")
        if not one.hidden:
            groups.setdefault(title, []).append((_usage(one), one.help or ""))
    groups["Other options"] = groups.pop("Other options", [])
    for title, rows in groups.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl([(f"{usage:22}", text) for usage, text in rows], col_max=22)


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "option":
        flags = ", ".join(sorted(parameter.opts, key=len))
        return " ".join(filter(None, [flags, parameter.metavar]))
    name = parameter.metavar + (
        "..." if parameter.nargs < 0 and "..." not in parameter.metavar else ""
    )
    return str(name if parameter.required else f"[{name}]")
