"""`sshlaunch fsdp-plan`: show how wrap policies would partition a model."""

from __future__ import annotations

import contextlib
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

import typer

from sshlaunch.wire.errors import InputError

_DTYPES = ("float32", "bfloat16", "float16")


def fsdp_plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FACTORY",
            help="A function or class that builds the model from no arguments.",
        ),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(
            "--policy",
            "-p",
            metavar="POLICY",
            help="A policy as in Python, such as 'by_type(Block) | by_size(1e7)', or MODULE:NAME. "
            "Repeat it to compare. Without it, a few likely policies are compared.",
        ),
    ] = None,
    world_size: Annotated[
        int,
        typer.Option(
            "--world-size", "-n", metavar="N", help="How many ranks share the model. Default: 8."
        ),
    ] = 8,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="A rank's memory for parameters, such as 10GiB. Suggests a size threshold.",
        ),
    ] = None,
    param_dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help=f"The type that mixed precision gathers in: {', '.join(_DTYPES)}."
        ),
    ] = None,
    fsdp_version: Annotated[
        int, typer.Option(metavar="1|2", help="Count padding as FSDP1 or FSDP2 does. Default: 2.")
    ] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plans as JSON.")] = False,
) -> None:
    """Show how an FSDP wrap policy would split a model."""
    budget_bytes = None if budget is None else _parse_budget(budget)
    if param_dtype not in (None, *_DTYPES):
        raise InputError(f"unknown --param-dtype {param_dtype!r}", f"use {', '.join(_DTYPES)}")
    try:
        import torch

        from sshlaunch import fsdp
        from sshlaunch.fsdp import _loading
    except (ImportError, OSError) as error:
        raise InputError(
            f"fsdp-plan needs PyTorch 2.6 or later, which did not load here: {error}",
            f"install it for {sys.executable}; a CPU build is enough",
        ) from None

    with redirect_stdout(sys.stderr):  # the model's code may print
        policies = [_loading.load_policy(text) for text in policy or ()]
        built = _loading.load_model(model)
    layout: dict[str, Any] = {
        "world_size": world_size,
        "param_dtype": getattr(torch, param_dtype) if param_dtype else None,
        "fsdp_version": fsdp_version,
    }
    suggested = None
    if budget_bytes is not None:
        suggested = fsdp.suggest_min_params(built, budget_bytes=budget_bytes, **layout)
        policies.append(fsdp.by_size(suggested))
    plans = [fsdp.plan(built, one, **layout) for one in policies or _loading.likely_policies(built)]

    if as_json:
        import json

        print(json.dumps({"plans": list(map(asdict, plans)), "min_params": suggested}, indent=2))
        return
    sections = [str(plan) for plan in plans]
    if len(plans) > 1:
        sections.append(fsdp.compare(*plans))
    if suggested is not None:
        sections.append(f"{policies[-1]} is the largest size threshold that fits {budget}")
    typer.echo("\n\n\n".join(sections))


def _parse_budget(text: str) -> int:
    from sshlaunch.spec.units import parse_size

    with contextlib.suppress(InputError):
        if size := parse_size(text, bare_unit=0):
            return size
    hint = "give a positive number and a unit, such as 10GiB"
    raise InputError(f"--budget {text!r} is not a size", hint)
