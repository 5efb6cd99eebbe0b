"""The files of `sshlaunch.call` on this node: the function's archive, and its ranks' results."""

from __future__ import annotations

import os

from ...wire.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.job import AddToFunction, Block, ReadResult
    from ...wire.link import Done
    from ..paths import AttemptFolder


def add(folder: AttemptFolder, request: AddToFunction) -> Done:
    try:
        os.makedirs(folder.function, 0o700, exist_ok=True)
        with open(f"{folder.function}/function.zip", "ab") as file:
            file.write(request.data)
    except OSError as error:
        raise Refused(f"cannot store the function in {folder.path}: {error.strerror}") from None
    return {}


def read_result(folder: AttemptFolder, request: ReadResult) -> Block:
    """A rank that has left no result gives no bytes."""
    if not os.path.isdir(folder.function):
        raise Refused("it no longer has them")
    try:
        with open(f"{folder.function}/{os.path.basename(request.name)}", "rb") as file:
            file.seek(request.offset)
            return {"data": file.read(request.size)}
    except FileNotFoundError:
        return {"data": b""}
