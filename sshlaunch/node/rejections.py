"""Refuses, before any node starts, what the kernel, a shell, Python or torch is sure to reject."""

from __future__ import annotations

import os
import re
import sys

from ..wire.errors import Refused

# Each variable's valid values, as a pattern and in words. Any other value makes `import torch` fail
# in every version.
TORCH_VALUES = {
    "TORCH_DISTRIBUTED_DEBUG": ("(?i)off|info|detail", "OFF, INFO or DETAIL"),
    "TORCH_LOGS": (
        r"|(?!\+?help\Z|[0-9]+\Z)([+-]?[\w.]+,\s*)*[+-]?[\w.]+",
        "names of logs with commas between them, such as +dynamo,graph_breaks",
    ),
    "PYTORCH_JIT": ("(?i:[01]|true|false|yes|no)|[01]v", "0 or 1"),
    "PYTHONHASHSEED": (r"|random|\s*[+-]?0*[0-9]{1,10}", "random, or a number"),
}


def refuse_oversize(argv: list[str], env: dict[str, str]) -> None:
    """Linux allows 32 pages for one string, and a quarter of the stack limit for all strings."""
    sizes = {f"word {n} of the command": len(os.fsencode(word)) for n, word in enumerate(argv, 1)}
    for name, value in env.items():
        sizes[f"the variable {name}"] = len(os.fsencode(f"{name}={value}"))
    largest = max(sizes, key=sizes.__getitem__)
    hint = "put the content in a file, and pass the file's name"
    limit = 32 * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "linux" and sizes[largest] >= limit:
        raise Refused(f"{largest} is too long: Linux allows {limit // 1024} KiB", hint)
    limit = os.sysconf("SC_ARG_MAX")
    if sum(size + 9 for size in sizes.values()) > limit > 0:  # each has a NUL and a pointer
        raise Refused(
            f"the command and its variables are too long: the system allows {limit // 1024} KiB"
            f" in all, and the longest is {largest}",
            hint,
        )


def refuse_torch_values(env: dict[str, str], workdir: str) -> None:
    for name, (valid, wanted) in TORCH_VALUES.items():
        if name in env and not re.fullmatch(valid, env[name]):
            raise Refused(
                f"the job would fail on the value of {name}", f"unset it, or set it to {wanted}"
            )
    log = env.get("TORCH_LOGS_OUT")
    if log and not os.path.isdir(os.path.join(workdir, os.path.dirname(log))):
        raise Refused(
            "the job would fail on TORCH_LOGS_OUT, whose folder does not exist",
            "make the folder, or unset the variable",
        )


def refuse_encoding(name: str, head: bytes, *, is_python: bool) -> None:
    """`head` is the start of a script. Only Python accepts a UTF-8 byte order mark."""
    hint = "save it as UTF-8 without a byte order mark (BOM)"
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"#\0!\0")):
        raise Refused(f"{name} is saved as UTF-16", hint)
    if head.startswith(b"\xef\xbb\xbf") and not is_python:
        raise Refused(f"{name} starts with a byte order mark, which spoils its first line", hint)


def windows_line_ends(name: str) -> Refused:
    is_file = " " not in name or os.path.splitext(name)[1]
    return Refused(
        f"{name} has Windows line ends (CRLF), and the CR would become part of each line",
        "save it with Unix line ends (LF)" + (f", or run dos2unix {name}" if is_file else ""),
    )
