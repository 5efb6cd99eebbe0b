"""What a job is. The launcher's record and every node keep a copy; it holds no secret."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sshlaunch.plan.model import Plan
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.kept import SHELL_KINDS, Kept, keep, keep_more
from sshlaunch.spec.model import Environment, JobSpec
from sshlaunch.wire.errors import InputError

FORMAT = 1


class NewerFormat(InputError):
    """The manifest was written by a later release."""


@dataclass
class Manifest:
    id: str
    created: float
    spec: dict[str, Any]  # stays JSON, so that the names of variables survive a rewrite
    started: float | None = None
    plan: Plan | None = None
    ticket: int | None = None  # its place in the queue, which a restart keeps
    variables: Kept | None = field(default=None, repr=False)  # only in the launcher's record

    @classmethod
    def new(cls, job_id: str, spec: JobSpec) -> Manifest:
        return cls(job_id, time.time(), spec_to_json(spec, values=False), variables=keep(spec))

    def note_supplied(self, supplied: Environment) -> None:
        """Note values that have been given anew, as the job's own from now on."""
        names, given = self.spec["environment"], supplied.explicit
        changed = {
            "explicit": list(dict.fromkeys([*names["explicit"], *given])),
            **{kind: [one for one in names[kind] if one not in given] for kind in SHELL_KINDS},
            "files": list(dict.fromkeys([*names["files"], *supplied.files])),
            "written": [
                *(one for one in names.get("written", ()) if one not in given),
                *supplied.written,
            ],
        }
        self.spec = {**self.spec, "environment": {**names, **changed}}
        self.variables = self.variables and keep_more(self.variables, given, supplied.written)

    def note_launch(self, spec: JobSpec) -> None:
        """Add what the launch has settled: exact versions, and variables that the nodes mention."""
        settled = {"deps_name": spec.deps_name, "import_paths": list(spec.import_paths)}
        self.spec = {**self.spec, **settled}
        names = self.spec["environment"]
        if spec.environment.forwarded.keys() - set(names["forwarded"]):
            forwarded = list(spec.environment.forwarded)
            self.spec = {**self.spec, "environment": {**names, "forwarded": forwarded}}
            self.variables = keep(spec)

    @property
    def name(self) -> str | None:
        return self.spec.get("name")

    @property
    def batch(self) -> str:
        """The id of the job's sweep, or else the job's own id."""
        return str((self.spec.get("queued") or {}).get("group") or self.submission)

    @property
    def submission(self) -> str:
        """The id that the queue has for those jobs of the sweep that have the same options."""
        return str((self.spec.get("queued") or {}).get("batch", self.id))

    @property
    def series(self) -> str:
        """The id of the first job that this one continues, or else its own."""
        earlier = self.spec.get("continues") or {}
        return str(earlier.get("series") or self.spec.get("in_job") or self.id)

    @property
    def sweep(self) -> str | None:
        return None if self.batch == self.id else self.batch

    def read_spec(self) -> JobSpec:
        return spec_from_json(self.spec)

    def time_left(self) -> float | None:
        """--timeout counts from the first start, across restarts."""
        timeout: float | None = self.spec.get("timeout")
        return timeout and max(0.0, timeout - (time.time() - (self.started or time.time())))

    def to_json(self) -> dict[str, Any]:
        plan, history = self.plan and self.plan.to_json(), self.plan and self.plan.history.to_json()
        public = {name: value for name, value in vars(self).items() if name != "variables"}
        return {"format": FORMAT, **public, "plan": plan, "history": history}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Manifest:
        if data["format"] > FORMAT:
            raise NewerFormat(
                f"job {data.get('id', '?')} is stored in format {data['format']}, and this release"
                f" reads up to format {FORMAT}",
                "upgrade sshlaunch to a newer version",
            )
        plan = Plan.from_json(data["plan"], data.get("history", {})) if data["plan"] else None
        spec_from_json(data["spec"])  # fail on damage here, not in the middle of a command
        optional = data.get("ticket"), data.get("variables")
        return cls(data["id"], data["created"], data["spec"], data["started"], plan, *optional)

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self.to_json()).encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Manifest:
        return cls.from_json(json.loads(zlib.decompress(packed)))
