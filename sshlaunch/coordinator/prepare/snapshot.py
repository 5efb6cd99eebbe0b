"""The code of a submitted job with --sync, kept on the launcher as it was at `submit`."""

from __future__ import annotations

import os
import shutil
from dataclasses import fields
from pathlib import Path

from sshlaunch.coordinator.prepare.filetree import Tree
from sshlaunch.files.copies import digest_of, has_content
from sshlaunch.files.disk import read_json, write_json
from sshlaunch.paths import queue_path
from sshlaunch.wire.errors import Refused


def snapshot_folder(batch: str) -> Path:
    return Path(queue_path("code"), batch)


def take_snapshot(root: Path, tree: Tree, batch: str) -> None:
    """Raises OSError."""
    folder = snapshot_folder(batch)
    for name in ("", *tree.folders):
        (folder / "files" / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    files = dict(tree.files)
    for name in files:
        copy = folder / "files" / name
        if name in tree.targets:
            os.symlink(tree.targets[name], copy)
        else:
            shutil.copy(root / name, copy)
            files[name] = digest_of(str(copy))  # it may have been edited since the scan
    write_json(folder / "tree.json", {**vars(tree), "files": files})


def open_snapshot(batch: str) -> tuple[Path, Tree]:
    """Return the snapshot's folder and its list of files. Refuse a snapshot that has changed."""
    folder = snapshot_folder(batch)
    try:
        stored = read_json(folder / "tree.json")
        tree = Tree(**{one.name: stored[one.name] for one in fields(Tree) if one.name in stored})
        if all(
            has_content(str(folder / "files" / name), tree.files[name]) for name in stored["files"]
        ):
            return folder / "files", tree
        why = "a file has changed"
    except (OSError, ValueError, LookupError, TypeError) as error:
        why = str(error)
    raise Refused(
        f"the code that was kept at submit, in {folder}, is damaged: {why}",
        "`sshlaunch rerun JOB` submits it again, with the code that you have now",
    )
