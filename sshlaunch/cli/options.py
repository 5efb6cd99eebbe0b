"""Give the launcher's options to typer commands.

    @app.command()
    @with_options(*HOST_OPTIONS)
    def gpus(options: dict[str, object]) -> None: ...

Values stay text here. `sshlaunch.spec` checks them, so flags and job files fail alike.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer

from sshlaunch.spec.options.table import (
    CHECK_OPTIONS,
    HOST_OPTIONS,
    RUN_OPTIONS,
    SSH_OPTIONS,
    Option,
)

__all__ = [
    "CHECK_OPTIONS",
    "HOST_OPTIONS",
    "RUN_OPTIONS",
    "SSH_OPTIONS",
    "with_options",
]

_TYPES = {"switch": bool, "value": str | None, "repeated": list[str] | None}


def with_options(*options: Option) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add options to a command. Those that were given reach its `options` parameter."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        hints = get_type_hints(function, include_extras=True)
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
            for name, parameter in inspect.signature(function).parameters.items()
            if name != "options"
        ]
        keys = {}
        for option in options:
            for parameter in _parameters(option):
                parameters.append(parameter)
                keys[parameter.name] = option.key

        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            given: dict[str, Any] = {}
            for name, key in keys.items():
                value = arguments.pop(name, None)
                if isinstance(value, list | tuple):
                    value = [*given.get(key, ()), *value] or None
                if value is not None and value is not False:
                    given[key] = False if name.startswith("opposite_") else value
            function(options=given, **arguments)

        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


@functools.cache  # many commands share the same options
def _parameters(option: Option) -> list[inspect.Parameter]:
    def parameter(prefix: str, value_type: object, declaration: object) -> inspect.Parameter:
        return inspect.Parameter(
            prefix + option.key,  # the prefix avoids a clash with the command's own parameters
            inspect.Parameter.KEYWORD_ONLY,
            default=False if option.kind == "switch" else None,
            annotation=Annotated[value_type, declaration],
        )

    shown: dict[str, Any] = {"metavar": option.metavar, "help": option.help}
    if option.kind == "words":
        return [parameter("words_", _TYPES["repeated"], typer.Argument(**shown))]
    declared = {"option_": typer.Option(*option.flags, rich_help_panel=option.group, **shown)}
    if option.spellings:
        declared["spelling_"] = typer.Option(*option.spellings, hidden=True)
    if option.kind == "switch":
        declared["opposite_"] = typer.Option(option.opposite, hidden=True)
    return [parameter(prefix, _TYPES[option.kind], one) for prefix, one in declared.items()]
