"""What a job is. The launcher's record and every node keep a copy; it holds no secret."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sshlaunch.plan.model import Plan
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import JobSpec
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

    @classmethod
    def new(cls, job_id: str, spec: JobSpec) -> Manifest:
        return cls(job_id, time.time(), spec_to_json(spec, values=False))

    @property
    def name(self) -> str | None:
        return self.spec.get("name")

    @property
    def batch(self) -> str:
        """The id of the job's sweep, or else the job's own id."""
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
        return {"format": FORMAT, **vars(self), "plan": plan, "history": history}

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
        return cls(
            data["id"], data["created"], data["spec"], data["started"], plan, data.get("ticket")
        )

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self.to_json()).encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Manifest:
        return cls.from_json(json.loads(zlib.decompress(packed)))
