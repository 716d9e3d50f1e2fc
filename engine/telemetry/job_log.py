"""One line of the log for each job that ends."""

import json
import logging

from engine.jobs import Job

log = logging.getLogger(__name__)


def log_job(job: Job, tenant: str, with_prompt: bool) -> None:
    """Log a finished job. An error appears only as its code, as its text may quote the prompt."""
    fields = {
        "job": job.id,
        "status": job.status,
        "error": job.error and job.error.code,
        "model": job.model,
        "tenant": tenant or None,
        "outputs": len(job.outputs),
        "flagged": sum(output.flagged for output in job.outputs) or None,
        "pixels": job.usage.pixels,
        "steps": job.step,
        "sample_steps": job.usage.steps,
        "device_seconds": job.usage.device_seconds,
        "failovers": len(job.failovers),
        **{f"{name}_seconds": round(seconds, 3) for name, seconds in job.timings.items()},
        "prompt": job.settings.get("prompt") if with_prompt else None,
    }
    fields = {name: value for name, value in fields.items() if value is not None}
    # Values are written as JSON, so that none can break the line or control a terminal.
    line = " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
    log.info("%s", line, extra=fields)
