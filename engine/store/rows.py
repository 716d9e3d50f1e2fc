"""The stored form of a job. Any change here needs a new version and a migration."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dispatch.messages import JobId
from engine.errors import JobError
from engine.jobs import Failover, Job, Output, Status
from engine.requests.adapters import OwnLora
from engine.requests.request import inputs_in, models_of, settings_of, uploads_in, without_inputs


@dataclass(frozen=True)
class Entry:
    """A job as it was accepted."""

    id: JobId
    model: str
    request: Mapping[str, Any] = field(repr=False)
    """An entry that is read from the store has its inputs only if they were asked for."""
    detached: bool
    base_url: str
    created_at: float
    own_loras: tuple[OwnLora, ...] = field(default=(), repr=False)

    @property
    def pictures(self) -> dict[str, Any]:
        """Give the fields that have files. `then` is whole among them, if any phase has one."""
        names = {"then" if number else field for number, field, _ in inputs_in(self.request)}
        return {name: self.request[name] for name in sorted(names)}

    @property
    def models(self) -> set[str]:
        return models_of(self.request, self.model)

    @property
    def uploads(self) -> set[str]:
        return uploads_in(self.request)

    @property
    def held_uploads(self) -> set[str]:
        """These must stay until it has ended."""
        return self.uploads | {lora.upload for lora in self.own_loras}

    def without_inputs(self) -> "Entry":
        return replace(self, request=without_inputs(self.request))

    def as_job(self, status: Status, **progress: Any) -> Job:
        metadata = self.request.get("metadata")
        progress["settings"] = settings_of(self.request, self.model)
        return Job(self.id.name, status, self.model, self.created_at, metadata, **progress)


@dataclass(frozen=True)
class Row:
    serial: int
    entry: Entry
    job: Job
    ended_at: float | None = None


def encode_result(job: Job) -> str:
    keys = ["seed", "width", "height", "content_type", "workers", "file", "parallel", "duration"]
    keys += ["frames", "flagged"]
    error = job.error
    return json.dumps(
        {
            "step": job.step,
            "steps": job.steps,
            "outputs": [{key: getattr(output, key) for key in keys} for output in job.outputs],
            "device_seconds": job.device_seconds,
            "timings": job.timings,
            "warnings": job.warnings,
            "failovers": [asdict(failover) for failover in job.failovers],
            "error": error and {"code": error.code, "message": error.message, "param": error.param},
        }
    )


def decode(row: Mapping[str, Any], pictures: str | None = None) -> Row:
    entry = Entry(
        JobId(row["tenant"], row["id"]),
        row["model"],
        json.loads(row["request"]) | json.loads(pictures or "{}"),
        bool(row["detached"]),
        row["base_url"],
        row["created_at"],
        tuple(OwnLora(**lora) for lora in json.loads(row["own_loras"] or "[]")),
    )
    result = json.loads(row["result"] or "{}")
    if result:
        outputs = (Output(**{**o, "workers": tuple(o["workers"])}) for o in result["outputs"])
        result["outputs"], result["warnings"] = tuple(outputs), tuple(result["warnings"])
        result["failovers"] = tuple(Failover(**failover) for failover in result["failovers"])
        result["error"] = result["error"] and JobError(**result["error"])
    job = entry.as_job(Status(row["status"]), **result)
    return Row(row["serial"], entry, job, row["ended_at"])
