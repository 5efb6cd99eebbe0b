"""Reads back what --sync sent to this node, for a spare node that needs exactly the same code."""

from __future__ import annotations

import os
import re

from ...files.copies import PUSHED, CopyRecord, copy_around, digest_of
from ...wire.sync import ListSent, Sent


def list_sent(request: ListSent) -> Sent:
    copy = copy_around(request.workdir)
    sent: Sent = {
        "name": "",
        "number": 1,
        "inside": None,
        "files": {},
        "folders": [],
        "changed": [],
        "ignored": [],
        "links": {},
        "copy": copy or "",
    }
    if copy is None:
        return sent
    record, name = CopyRecord(copy), os.path.basename(copy)
    # The name of a folder's first copy ends in eight hex digits or a job id. Later copies add -N.
    numbered = re.fullmatch(r"(.*)-([1-9][0-9]{0,6})", name)
    sent["name"], sent["number"] = (numbered[1], int(numbered[2])) if numbered else (name, 1)
    sent["inside"] = os.path.relpath(os.path.realpath(request.workdir), os.path.realpath(copy))
    sent["ignored"] = record.ignored
    for file in sorted({*record.files, *record.pushed}):
        if digest := record.ours(file):
            sent["files"][file] = digest_of(f"{copy}/{file}") if digest == PUSHED else digest
        elif file in record.files:
            sent["changed"].append(file)
    links = (name for name, digest in sent["files"].items() if digest.startswith("l"))
    sent["links"] = {name: os.readlink(f"{copy}/{name}") for name in links}
    sent["folders"] = record.folders
    return sent
