"""Compares the code on the nodes with the launcher's and each other's, for a job without --sync."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

from sshlaunch.coordinator.prepare.version import has_one_version, require_same_version
from sshlaunch.files import project
from sshlaunch.notice import some_of
from sshlaunch.plan.differences import Surveyed, is_needed, other_code
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.prepare import CodeRequest

ONLY_USED: CodeRequest = {"tracked": [], "stamp": ""}  # the files that the command is seen to use
ALSO_TRACKED: CodeRequest = {"tracked": None, "stamp": ""}  # and those that the node's git tracks


class CodeCheck:
    """Making one, and asking for its objections, both read the disk."""

    def __init__(self, spec: JobSpec, *, is_first: bool = True, whole: bool = True) -> None:
        """With `whole`, what git tracks is compared too."""
        self._spec, self._is_first = spec, is_first
        is_early = spec.dry_run and (spec.has_setup or spec.after)  # these may bring the code
        self._is_off = is_early or "other-code" in spec.allow
        self._is_wanted = not (spec.sync or spec.local or self._is_off)
        # Since `submit`, or since the first start, the user may have gone on editing.
        self._is_current = is_first and (spec.dry_run or not spec.queued)
        self._has_one_version = has_one_version(spec)
        self._among_nodes = self._request = ALSO_TRACKED if whole else ONLY_USED
        self._checksum = functools.cache(
            lambda name: project.checksum(os.path.join(spec.origin.folder, name))
        )
        if whole and any(map(self._runs_our_folder, spec.hosts)):
            names = project.tracked_files(spec.origin.folder)
            stamp = project.stamp_of(spec.origin.folder, names) if names else ""
            self._request = {"tracked": names, "stamp": stamp}

    def request_for(self, host: Host) -> CodeRequest | None:
        if self._runs_our_folder(host):
            return self._request
        has_others = (self._spec.nnodes or len(self._spec.hosts)) > 1
        is_wanted = (has_others and self._is_wanted) or self._has_one_version
        return self._among_nodes if is_wanted else None

    def objections(self, nodes: Surveyed) -> list[Objection]:
        """If nodes differ from the launcher, there is no need to say that they differ too."""
        if self._is_off:
            return []
        if self._has_one_version:
            require_same_version(self._spec, nodes, is_first=self._is_first)
        ours = list(self._against_ours(nodes))
        return ours or list(other_code(self._spec, nodes, self._outputs(nodes)))

    def _outputs(self, nodes: Surveyed) -> set[str]:
        """If the code is the launcher's, a JSON file that it lacks was written by a job."""
        names = {n for host, facts in nodes if self._runs_our_folder(host) for n in facts.checksums}
        lacking = {
            name for name in names if name.endswith(".json") and self._checksum(name) is None
        }
        is_ours = lacking and any(self._checksum(name) is not None for name in names)
        return lacking if is_ours else set()

    def _against_ours(self, nodes: Surveyed) -> Iterator[Objection]:
        tracked = set(self._request["tracked"] or ())
        hosts: dict[str, list[str]] = {}
        for host, facts in nodes:
            theirs = facts.checksums if self._runs_our_folder(host) else {}
            odd = [name for name in theirs if theirs[name] != self._checksum(name)]
            odd = [name for name in odd if name in tracked or self._checksum(name) is not None]
            lacking = [name for name in odd if theirs[name] is None and is_needed(name)]
            if other := [name for name in odd if theirs[name] is not None]:
                text = f"has another version of {some_of(other)} than this machine"
                hosts.setdefault(text, []).append(host.host)
            elif lacking:
                text = f"lacks {some_of(lacking)}, which git tracks and this machine has"
                hosts.setdefault(text, []).append(host.host)
        fix = "send your code with --sync"
        if self._spec.in_job or self._request is ONLY_USED:  # such a job, or exec, takes no --sync
            fix = "send your code with `sshlaunch push`"
        for text, names in hosts.items():
            yield Objection("other-code", f"{fold_names(names)} {text}", fix)

    def _runs_our_folder(self, host: Host) -> bool:
        spec = self._spec
        named = host.workdir or spec.workdir
        is_ours = named is None or (spec.in_job is not None and named == spec.origin.folder)
        return is_ours and self._is_wanted and self._is_current
