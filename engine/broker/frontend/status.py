"""The body of a front end's `/status`."""

from typing import Any

from engine.broker.frontend.registry import AnnouncedModel, Registry
from engine.broker.transport.messages import Report
from engine.requests.catalog import State


def engines_status(registry: Registry, connected: bool) -> dict[str, Any]:
    peers = sorted(registry.peers.values(), key=lambda peer: peer.id)
    reports = [peer.report for peer in peers if peer.report]
    return {
        "models": [_model(model, reports) for model in registry],
        "workers": [w | {"engine": r.engine} for r in reports for w in r.status.workers],
        "standby": sum(report.status.standby for report in reports),
        "nodes": [node | {"engine": r.engine} for r in reports for node in r.status.nodes],
        "broker": "connected" if connected else "away",
        "engines": [
            {
                "id": peer.id,
                "release": peer.report and peer.report.release,
                "models": peer.heartbeat.models,
                "serving": peer.heartbeat.serving,
                "jobs": len(peer.heartbeat.jobs),
            }
            for peer in peers
        ],
    }


def _model(model: AnnouncedModel, reports: list[Report]) -> dict[str, Any]:
    """With the details from one of its engines, if any is there."""
    told = {
        report.engine: entry
        for report in reports
        for entry in report.status.models
        if entry.get("name") == model.name
    }
    ready = [engine for engine, entry in told.items() if entry.get("state") == State.READY]
    own = {"name": model.name, "source": model.config.source}
    own |= {"pipeline": model.interface.pipeline} if model.interface else {}
    details = next((told[engine] for engine in (*ready, *told)), {})
    return details | own | {"state": model.state, "error": model.error, "engines": ready}
