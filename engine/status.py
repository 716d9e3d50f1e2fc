"""The body of `/status`."""

from typing import Any

from dispatch.admission import Admission
from dispatch.scheduler import Scheduler
from engine.config import Config
from engine.fleet import Fleet


def report(
    config: Config, admission: Admission, fleet: Fleet | None, scheduler: Scheduler | None
) -> dict[str, Any]:
    name, source = config.named_model
    model: dict[str, Any] = {"name": name, "source": source}
    if fleet and fleet.interface:
        model |= {
            "pipeline": fleet.interface.pipeline,
            "size_multiple": fleet.interface.size_multiple,
            "default_size": fleet.interface.default_size,
            "split": not fleet.why_whole,
            "why_not_split": fleet.why_whole,
            "why_not_resume": fleet.abilities.why_not_resume,
            "why_not_interleave": fleet.abilities.why_not_interleave,
        }
    workers = [
        {
            "id": str(member.id),
            "stage": member.id.stage,
            "model": name,
            "state": member.state,
            "pid": member.identity and member.identity.pid,
            "node": member.identity and member.identity.node,
            "device": member.device,
            "slots": member.slots,
            "batch_tokens": member.batch_tokens,
            "active": scheduler.active(member.id) if scheduler else 0,
            "completed": member.completed,
            "weight_bytes": sum(member.weights.values()),
            "components": list(member.weights),
        }
        for member in (fleet.members if fleet else [])
    ]
    queue = {"waiting": admission.waiting, "capacity": config.max_queue}
    return {"queue": queue, "models": [model], "workers": workers}
