"""The body of `/status`."""

from dataclasses import asdict
from typing import Any

from dispatch.admission import Admission
from engine.config import Config
from engine.coordinator import Coordinator
from engine.fleet import Fleet
from engine.pool import Member


def report(config: Config, admission: Admission, coordinator: Coordinator | None) -> dict[str, Any]:
    name, source = config.named_model
    model: dict[str, Any] = {"name": name, "source": source}
    workers, nodes = [], []
    if coordinator:
        fleet = coordinator.fleet
        model |= _model(fleet)
        workers = [_worker(member, name, coordinator) for member in fleet.members]
        nodes = [
            {
                "id": node.id,
                "address": node.address,
                "resources": node.resources,
                "error": fleet.node_errors.get(node.id),
            }
            for node in fleet.seating.nodes.values()
        ]
    queue = {"waiting": admission.waiting, "capacity": config.max_queue}
    return {"queue": queue, "models": [model], "workers": workers, "nodes": nodes}


def _model(fleet: Fleet) -> dict[str, Any]:
    pools = {"pools": {f"{stage}s": pool.size for stage, pool in fleet.pools.items()}}
    if not (interface := fleet.onboarding.findings.interface):
        return pools
    return pools | {
        "pipeline": interface.pipeline,
        "size_multiple": interface.size_multiple,
        "default_size": interface.default_size,
        "video": interface.video,
        "tasks": {name: task.pipeline for name, task in interface.tasks.items()},
        "why_not_tasks": interface.why_not,
        "scheduler": interface.scheduler,
        "split": not fleet.why_whole,
        "why_not_split": fleet.why_whole,
        "why_not_resume": fleet.onboarding.abilities.why_not_resume,
        "why_not_interleave": fleet.onboarding.abilities.why_not_interleave,
    }


def _worker(member: Member, model: str, coordinator: Coordinator) -> dict[str, Any]:
    seating = coordinator.fleet.seating
    seat = seating.seats.get(member.id)
    return {
        "id": str(member.id),
        "stage": member.id.stage,
        "model": model,
        "state": coordinator.scheduler.state(member.id),
        "error": member.error,
        "restarts": member.restarts,
        "pid": member.pid,
        "node": seat and seating.nodes[seat.node].address,
        "device": member.device,
        "slots": member.slots,
        "batch_tokens": member.batch_tokens,
        "active": coordinator.scheduler.active(member.id),
        "completed": member.completed,
        **asdict(member.vitals),
        "weight_bytes": sum(member.weights.values()),
        "components": list(member.weights),
    }
