"""The body of `/status`."""

from dataclasses import asdict
from typing import Any

from dispatch.messages import Stage
from engine.models.catalog import LocalCatalog, ServedModel
from engine.requests.request import Request
from engine.runtime.coordinator import Coordinator
from engine.runtime.fit_report import describe_fit
from engine.runtime.pools import Pools
from engine.runtime.worker_handle import WorkerHandle
from engine.worker.protocol import WorkerStats
from stages.probe.results import Ways


def report(catalog: LocalCatalog, coordinator: Coordinator) -> dict[str, Any]:
    pools, placement = coordinator.pools, coordinator.pools.placement
    return {
        "models": [_model(model, pools) for model in catalog],
        "workers": [
            _worker(worker, coordinator) for worker in pools.workers if not coordinator.closed
        ],
        "busy_seconds": round(coordinator.busy_seconds, 3),
        "standby": coordinator.supervisor.standby.ready,
        "nodes": [
            {
                "id": n.id,
                "address": n.address,
                "resources": n.resources,
                "error": placement.node_errors.get(n.id),
            }
            for n in placement.nodes.values()
        ],
    }


def _model(model: ServedModel, pools: Pools) -> dict[str, Any]:
    report: dict[str, Any] = {"name": model.name, "source": model.config.source}
    report |= {"state": model.state, "error": model.error}
    report["replacement"] = model.replacement and model.replacement.config.source
    if not (deployment := model.deployment):
        return report
    sizes = {f"{pool.id.stage}s": pools.size_of(pool) for pool in pools.of(deployment)}
    report["pools"] = {name: str(s) if s.elastic else s.most for name, s in sizes.items()}
    refitted = deployment.config is not model.config
    report["fit"] = describe_fit(deployment, pools.placement) if refitted else None
    if not (interface := model.interface):
        return report
    own, told = interface.own, Request.parse({}, model.config.default).settled()
    unasked = "--parallel is 1" if model.config.parallel == 1 else None
    ways = deployment.ways or Ways(why_none=unasked)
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
        "sample_rate": interface.sample_rate,
        "tasks": {name: task.pipeline for name, task in interface.tasks.items()},
        "why_not_tasks": interface.why_not,
        "scheduler": interface.scheduler,
        "split": not deployment.why_whole,
        "why_not_split": deployment.why_whole,
        "why_not_resume": deployment.capabilities.why_not_resume,
        "why_not_interleave": deployment.capabilities.why_not_interleave,
        "parallel": list(ways.names),
        "why_not_parallel": ways.why_none,
    }


def _worker(worker: WorkerHandle, coordinator: Coordinator) -> dict[str, Any]:
    placement, models = coordinator.pools.placement, coordinator.pools[worker.id.pool].models
    device, slots = placement.devices.get(worker.id), coordinator.scheduler.slots(worker.id)
    startup, counters = worker.startup, worker.counters
    # Until its first heartbeat, a denoiser that was told to compile is taken to be at it.
    compiles = worker.id.stage is Stage.DENOISER and any(model.config.compile for model in models)
    stats = counters.stats or WorkerStats(compiling=worker.ready and compiles)
    weights = sum(startup.weights.values())
    unreported = None if any(worker.id.stage in model.offloaded for model in models) else weights
    return {
        "id": str(worker.id),
        "stage": worker.id.stage,
        "model": models[0].name if models else None,
        "models": [model.name for model in models],
        "state": coordinator.scheduler.state(worker.id),
        "error": worker.error,
        "restarts": worker.restarts,
        "pid": startup.pid,
        "node": device and placement.nodes[device.node].address,
        "device": worker.device,
        "start_seconds": round(startup.seconds, 2) if worker.ready else None,
        "slots": slots.total if slots else 1,
        "batch_tokens": slots and slots.batch_tokens,
        "active": coordinator.scheduler.active(worker.id),
        "completed": counters.completed,
        "preemptions": counters.preemptions,
        "moved_bytes": counters.moved_bytes,
        **asdict(stats),
        "busy_seconds": round(counters.busy_seconds, 3),
        "weight_bytes": weights,
        "resident_bytes": unreported if stats.resident_bytes is None else stats.resident_bytes,
        "components": list(startup.weights),
    }
