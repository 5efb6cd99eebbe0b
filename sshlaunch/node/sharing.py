"""Markers in folders, by which hosts learn that they share a folder."""

from __future__ import annotations

import os

from ..files import disk
from ..wire.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.session import Claim, Claimed

_markers: dict[str, bool] = {}  # each marker that we have seen, and whether it is ours


def claim(request: Claim) -> Claimed:
    if not os.path.isdir(request.folder):
        fault = "is not a folder" if os.path.lexists(request.folder) else "no longer exists"
        raise Refused(f"{request.folder} {fault}")
    marker = f"{request.folder}/{request.marker}"
    first = disk.claim(marker, request.number)
    _markers[marker] = first == request.number
    return {"first": first}


def remove_own() -> None:
    """Leave the other hosts' markers, since a slow host may have yet to look."""
    for marker in [marker for marker, is_ours in _markers.items() if is_ours]:
        disk.remove_tree(marker)


def remove_all() -> None:
    """Once every host has looked."""
    while _markers:
        disk.remove_tree(_markers.popitem()[0])
