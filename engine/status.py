"""The body of `/status`."""

from dataclasses import asdict
from typing import Any

from engine.job_service.local_runner import LocalLedger
from engine.models.catalog import ServedModel
from engine.requests.request import Request
from engine.runtime.coordinator import Coordinator
from engine.runtime.supervisor import Supervisor
from engine.runtime.worker_handle import WorkerHandle


def report(ledger: LocalLedger, coordinator: Coordinator | None) -> dict[str, Any]:
    fleet = coordinator.fleet if coordinator else None
    return {
        **ledger.report(),
        "models": [_model(model, fleet) for model in ledger.catalog],
        "workers": [_worker(w, coordinator) for w in coordinator.fleet.pools.members]
        if coordinator
        else [],
        "standby": fleet.standby.ready if fleet else 0,
        "nodes": _nodes(fleet) if fleet else [],
    }


def _model(model: ServedModel, fleet: Supervisor | None) -> dict[str, Any]:
    report: dict[str, Any] = {"name": model.name, "source": model.config.source}
    report |= {"state": model.state, "error": model.error}
    if not (fleet and (deployment := model.deployment)):
        return report
    sizes = {
        f"{s}s": fleet.pools.size_of(fleet.pools[name]) for s, name in deployment.route.items()
    }
    report["pools"] = {name: str(s) if s.elastic else s.most for name, s in sizes.items()}
    if not (interface := model.interface):
        return report
    own, told = interface.own, Request.parse({}, model.config.default).settled()
    width, height = own.default_size or (told.height, told.width)
    width, height = told.width or width, told.height or height
    return report | {
        "pipeline": interface.pipeline,
        "size_multiple": interface.size_multiple,
        "default_size": (width, height) if width and height else None,
        "default_steps": told.num_inference_steps or own.default_steps,
        "default_frames": told.num_frames or own.default_frames,
        "needs": [
            *["prompt"] * ("prompt" in own.parameters),
            *["class_label"] * bool(own.classes),
            *own.keywords,
        ],
        "video": interface.video,
        "tasks": {name: task.pipeline for name, task in interface.tasks.items()},
        "why_not_tasks": interface.why_not,
        "scheduler": interface.scheduler,
        "split": not deployment.why_whole,
        "why_not_split": deployment.why_whole,
        "why_not_resume": deployment.capabilities.why_not_resume,
        "why_not_interleave": deployment.capabilities.why_not_interleave,
    }


def _worker(member: WorkerHandle, coordinator: Coordinator) -> dict[str, Any]:
    placement = coordinator.fleet.placement
    device = placement.devices.get(member.id)
    models = [model.name for model in coordinator.fleet.pools[member.id.pool].models]
    return {
        "id": str(member.id),
        "stage": member.id.stage,
        "model": next(iter(models), None),
        "models": models,
        "state": coordinator.scheduler.state(member.id),
        "error": member.error,
        "restarts": member.restarts,
        "pid": member.pid,
        "node": device and placement.nodes[device.node].address,
        "device": member.device,
        "start_seconds": round(member.start_seconds, 2) if member.ready else None,
        "slots": member.slots,
        "batch_tokens": member.batch_tokens,
        "active": coordinator.scheduler.active(member.id),
        "completed": member.completed,
        "preemptions": member.preemptions,
        "moved_bytes": member.moved_bytes,
        **asdict(member.stats),
        "weight_bytes": sum(member.weights.values()),
        "components": list(member.weights),
    }


def _nodes(fleet: Supervisor) -> list[dict[str, Any]]:
    return [
        {
            "id": node.id,
            "address": node.address,
            "resources": node.resources,
            "error": fleet.node_errors.get(node.id),
        }
        for node in fleet.placement.nodes.values()
    ]
