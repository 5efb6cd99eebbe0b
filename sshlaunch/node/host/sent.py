"""Reads back what --sync sent to this node, for a spare node that needs exactly the same code."""

from __future__ import annotations

import os
import re

from ...files.copies import PUSHED, Ledger, copy_around, digest_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire import healing

BLOCK = 1 << 20


def list_sent(request: healing.ListSent) -> healing.Sent:
    copy = copy_around(request["workdir"])
    sent: healing.Sent = {
        "name": "",
        "number": 1,
        "inside": None,
        "files": {},
        "folders": [],
        "changed": [],
        "ignored": [],
    }
    if copy is None:
        return sent
    ledger, name = Ledger(copy), os.path.basename(copy)
    # The name of a folder's first copy ends in eight hex digits or a job id. Later copies add -N.
    numbered = re.fullmatch(r"(.*)-([1-9][0-9]{0,6})", name)
    sent["name"], sent["number"] = (numbered[1], int(numbered[2])) if numbered else (name, 1)
    sent["inside"] = os.path.relpath(os.path.realpath(request["workdir"]), os.path.realpath(copy))
    sent["ignored"] = ledger.ignored
    for file in sorted({*ledger.files, *ledger.pushed}):
        if digest := ledger.ours(file):
            sent["files"][file] = digest_of(f"{copy}/{file}") if digest == PUSHED else digest
        elif file in ledger.files:
            sent["changed"].append(file)
    sent["folders"] = ledger.folders
    return sent


def read_sent(request: healing.ReadSent) -> healing.SentBlock:
    """Return a piece of each of the first few files. The first file is read from `offset`."""
    copy, offset = copy_around(request["workdir"]), request["offset"]
    sizes: list[int] = []
    data = bytearray()
    for name in request["names"]:
        path = f"{copy}/{name}"
        if os.path.islink(path):
            piece = os.fsencode(os.readlink(path))
        else:
            with open(path, "rb") as file:
                piece = os.pread(file.fileno(), BLOCK, offset)
        sizes.append(len(piece))
        data += piece
        offset = offset + BLOCK if len(piece) == BLOCK else 0
        if len(data) >= BLOCK:
            break
    return {"sizes": sizes, "offset": offset, "data": bytes(data)}
