"""--gpu: a number of free GPUs, or the grammar of LSF's `bsub -gpu`, as in `num=2:mps=yes`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal

from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.model import GpuRequest
from sshlaunch.spec.units import parse_size
from sshlaunch.spec.values import MAX_GPU_INDEX

_UNSUPPORTED = ("gvendor", "gtile", "glink", "nvlink", "mig")
_Fields = dict[str, Any]


def parse_gpu_request(given: Given) -> GpuRequest | Literal["auto", "none"]:
    if not given.is_mapping:
        text = given.text().lower()
        if text == "-":  # LSF's spelling of "all defaults"
            return GpuRequest()
        if text in ("auto", "none"):
            return "auto" if text == "auto" else "none"
        if re.fullmatch(r"[+-]?[0-9.]+", text):
            hint = "give the number of GPUs on each host; for no GPUs, use --gpu none"
            if not text.strip("0"):
                hint = "for no GPUs, use --gpu none; for the GPU with index 0, --include HOST:0"
                raise given.error("0 is not a number of GPUs to take", hint)
            number = given.integer(1, MAX_GPU_INDEX + 1, hint)
            return GpuRequest(num=number, rank_each=True, j_exclusive=True)
    fields: _Fields = {}
    seen = set()
    for written_key, value in _pairs(given):
        key = written_key.strip().lower().replace("-", "_")
        if key in _UNSUPPORTED:
            raise given.error(f"LSF's {key} is not supported", f"the keys are {', '.join(_KEYS)}")
        if key not in _KEYS:
            raise given.error(f"unknown key {written_key!r}", suggest(key, _KEYS))
        if key in seen:
            raise given.error(f"{key} is given twice", "keep one")
        seen.add(key)
        fields |= _KEYS[key](value.part(value.value, f"{given.label} {key}"))
    fields["joins_others"] = fields.get("mode") == "shared"
    if fields.get("mode") == "exclusive_process":
        fields["j_exclusive"] = True
    if fields.get("block"):
        fields["aff"] = False
    if fields.get("gpack") and fields.get("j_exclusive"):
        raise given.error(
            "gpack=yes packs shared jobs, but this request is exclusive",
            "drop gpack, or use mode=shared without j_exclusive=yes",
        )
    return GpuRequest(**fields)


def _pairs(given: Given) -> list[tuple[str, Given]]:
    if given.is_mapping:
        return list(given.mapping().items())
    pairs = []
    for piece in filter(str.strip, given.text().split(":")):
        key, equals, value = piece.partition("=")
        if not equals:
            hint = "write a number, none, or keys with values, such as num=2:mode=shared"
            if re.fullmatch("[0-9][0-9,-]*", piece):
                hint = "give the number of GPUs, as in --gpu 2; choose them with --include HOST:0,2"
            raise given.error(f"{piece!r} is not KEY=VALUE", hint)
        if "=" in value:
            raise given.error(f"{piece!r} holds two keys", "join keys with colons: num=2:aff=yes")
        pairs.append((key, given.part(value)))
    return pairs


def _num(given: Given) -> _Fields:
    count, slash, scope = given.text().partition("/")
    hint = "write num=2, num=2/host or num=1/task; for no GPUs, use --gpu none"
    return {
        "num": given.part(count).integer(1, MAX_GPU_INDEX + 1, hint),
        "per_task": bool(slash) and given.part(scope).choice("task", "host") == "task",
    }


def _gmodel(given: Given) -> _Fields:
    name = given.text().replace(" ", "")
    # Only a unit marks the memory: the 4090 of RTX-4090 belongs to the name.
    if match := re.fullmatch(r"(.+)-([0-9.]+[MGT]i?B?)", name, re.IGNORECASE):
        return {"gmodel": match[1], "gmodel_memory": _memory(given.part(match[2]))}
    return {"gmodel": name}


def _memory(given: Given) -> int:
    text = given.text()
    with given.blamed():
        size = parse_size(text, bare_unit=2**20)
    if not size:
        raise given.error("the size is zero", "give a size such as 20G, or leave the key out")
    return size


def _mps(given: Given) -> _Fields:
    first, *rest = ",".join(item.text() for item in given.items()).lower().split(",")
    if first.strip() == "per_socket":
        raise given.error("LSF's per_socket is not supported", "use mps=yes or mps=per_gpu")
    kind = given.part({"true": "yes", "false": "no"}.get(first, first)).choice(
        "no", "yes", "per_gpu"
    )
    extras = {given.part(word).choice("shared", "share", "nocvd") for word in rest}
    if extras and kind == "no":
        raise given.error(f"{rest[0]} needs an MPS daemon", f"write mps=yes,{rest[0]}")
    return {"mps": kind, "mps_shared": bool(extras - {"nocvd"}), "nocvd": "nocvd" in extras}


_KEYS: dict[str, Callable[[Given], _Fields]] = {
    "num": _num,
    "mode": lambda given: {"mode": given.choice("shared", "exclusive_process")},
    "j_exclusive": lambda given: {"j_exclusive": given.flag()},
    "gmodel": _gmodel,
    "gmem": lambda given: {"gmem": _memory(given)},
    "aff": lambda given: {"aff": given.flag()},
    "block": lambda given: {"block": given.flag()},
    "gpack": lambda given: {"gpack": given.flag()},
    "mps": _mps,
}
