"""A job spec as JSON. The keys are the model's field names; job records rely on them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from sshlaunch.spec.model import (
    Command,
    Continued,
    Environment,
    GpuRequest,
    Host,
    InputWarning,
    JobSpec,
    Mount,
    Origin,
    Queued,
    SshOptions,
)

_Model = TypeVar(
    "_Model", Command, Continued, Environment, GpuRequest, Host, JobSpec, Origin, Queued, SshOptions
)
# The fields whose values are secrets.
_VARIABLES = ("env", "explicit", "forwarded", "this_machine", "unsent")


def spec_to_json(spec: JobSpec, *, values: bool) -> dict[str, Any]:
    """With `values`, variables keep their values. Without, only names remain, safe to store."""
    return _encode_fields(spec, values)


def spec_from_json(data: Mapping[str, Any]) -> JobSpec:
    """Read either form. Missing keys take their defaults, and unknown keys are skipped."""
    gpu, only = data.get("gpu", "auto"), data.get("only")
    if queued := data.get("queued"):
        queued = _decode(Queued, {**queued, "values": [tuple(pair) for pair in queued["values"]]})
    return _decode(
        JobSpec,
        {
            **data,
            "command": _decode(Command, data["command"]),
            "hosts": [_decode(Host, host) for host in data["hosts"]],
            "origin": _decode(Origin, data["origin"]),
            "environment": _decode(Environment, data.get("environment", {})),
            "ssh": _decode(SshOptions, data.get("ssh", {})),
            "gpu": gpu if isinstance(gpu, str) else _decode(GpuRequest, gpu),
            "only": None if only is None else frozenset(only),
            "forward": [tuple(pair) for pair in data.get("forward", ())],
            "mount": [Mount(*one) for one in data.get("mount", ())],
            "sweep": [(name, tuple(values)) for name, values in data.get("sweep", ())],
            "queued": queued,
            "continues": data.get("continues") and _decode(Continued, data["continues"]),
            "warnings": [InputWarning(*one) for one in data.get("warnings", ())],
        },
    )


def _encode_fields(model: Any, values: bool) -> dict[str, Any]:
    encoded: dict[str, Any] = {}
    for field in (one for one in fields(model) if one.name != "function"):
        value = getattr(model, field.name)
        hidden = field.name in _VARIABLES and not values
        encoded[field.name] = list(value) if hidden else _encode(value, values)
    if not values:
        encoded.pop("unsent", None)  # only the launch needs these
    return encoded


def _encode(value: object, values: bool) -> object:
    if is_dataclass(value):
        return _encode_fields(value, values)
    if isinstance(value, tuple):
        return [_encode(item, values) for item in value]
    if isinstance(value, frozenset):
        return sorted(value)
    return dict(value) if isinstance(value, Mapping) else value


def _decode(model: type[_Model], data: Mapping[str, Any]) -> _Model:
    arguments: dict[str, Any] = {}
    for field in fields(model):
        if field.name in data:
            value = data[field.name]
            if isinstance(value, list):
                value = {} if field.name in _VARIABLES else tuple(value)
            arguments[field.name] = value
    return model(**arguments)
