"""What a front end knows of the engines that are connected, and of every model they announced."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.broker.transport.connection import Connection
from engine.broker.transport.description import Description
from engine.broker.transport.messages import EngineHeartbeat, Question, Report
from engine.errors import JobError, invalid
from engine.job_service.live_job import LiveJobs
from engine.models.loras import no_such_lora
from engine.requests.catalog import Catalog, ListedModel, State
from engine.store import JobStore
from engine.tasks import Changes
from stages.probe.results import Interface
from stages.recipe import Lora

log = logging.getLogger(__name__)

AWAY_SECONDS = 10
ANSWER_SECONDS = 2


@dataclass(eq=False)
class AnnouncedModel(ListedModel):
    description: Description = field(kw_only=True)
    registry: "Registry" = field(kw_only=True)

    @property
    def interface(self) -> Interface | None:
        return self.description.interface

    @property
    def has_previews(self) -> bool:
        return self.description.previews

    async def lora_names(self) -> list[str]:
        await self.registry.refresh()
        return self.description.loras

    async def embedding_names(self) -> list[str]:
        await self.registry.refresh()
        return self.description.embeddings

    async def find_lora(self, name: str) -> Lora:
        """Check the name. The result has no path or digest, as only the engine knows the file."""
        if name not in self.description.loras:
            await self.registry.refresh()
        if name not in self.description.loras:
            raise no_such_lora(name, self.description.loras)
        return Lora(name, Path(), "")


@dataclass(eq=False)
class Peer:
    """One engine as a front end sees it. An engine that reconnects becomes a new peer."""

    heartbeat: EngineHeartbeat
    heard_at: float = 0.0
    asked_at: float = 0.0
    report: Report | None = None

    @property
    def id(self) -> str:
        return self.heartbeat.engine

    @property
    def models(self) -> dict[str, Description]:
        return {model.name: model for model in self.report.models} if self.report else {}

    def has_worker(self, name: str) -> bool:
        return bool(self.report and any(w.get("id") == name for w in self.report.status.workers))


class Registry(Catalog[AnnouncedModel]):
    """Owns what a front end knows about engines and their models. It runs on the event loop."""

    def __init__(
        self, connection: Connection, store: JobStore, live: LiveJobs, default: str | None
    ) -> None:
        self.peers: dict[str, Peer] = {}
        self.serving: set[str] = set()
        self.changes = Changes()
        self._live = live
        self._connection, self._store, self._default = connection, store, default
        self._served = {}
        self._known: dict[str, Description] = {}
        """The models that have been ready at some time, the oldest first."""
        self._unstored: dict[str, None] = {}
        self._stored: dict[str, str] = {}
        self._answers: dict[str, dict[Peer, Report]] = {}

    @property
    def default(self) -> AnnouncedModel:
        firsts = (model for model in self if model.description.default)
        if found := self.get(self._default) if self._default else next(firsts, None):
            return found
        raise JobError("unavailable", "no engine has announced the default model", retry_after=5)

    def require_together(self, names: set[str]) -> None:
        """A job stays on one engine. While some of its models are away, it may wait for one."""
        super().require_together(names)
        engines = (peer.heartbeat.models.keys() for peer in self.peers.values())
        if names <= self.serving and not any(names <= models for models in engines):
            raise invalid("then", f"no engine serves all of {', '.join(sorted(names))}")

    def on_heartbeat(self, heartbeat: EngineHeartbeat) -> None:
        peer, now = self.peers.get(heartbeat.engine), time.monotonic()
        if not peer or peer.heartbeat.connection != heartbeat.connection:
            log.info("the engine %s is here", heartbeat.engine)
            peer = self.peers[heartbeat.engine] = Peer(heartbeat)
        peer.heartbeat, peer.heard_at = heartbeat, now
        reported = {name: model.state for name, model in peer.models.items()}
        if heartbeat.leaving:
            self._drop(peer)
        elif reported != heartbeat.models and now - peer.asked_at > 0.2:
            peer.asked_at = now
            self._connection.tell(Question(id=""))
        self._note_serving()

    def on_report(self, report: Report) -> None:
        if not (peer := self.peers.get(report.engine)):
            return
        peer.report = report
        for model in report.models:
            if model.state is State.READY and self._known.get(model.name) != model:
                self._known[model.name], self._unstored[model.name] = model, None
        for question in report.questions:
            self._answers.get(question, {})[peer] = report
        self._list()
        self._note_serving()

    async def refresh(self, timeline_seconds: float = 0) -> list[Report]:
        """Ask every engine for a report, and give those that arrive within `ANSWER_SECONDS`."""
        question = Question(id=secrets.token_hex(8), timeline_seconds=timeline_seconds)
        asked, answers = set(self.peers.values()), self._answers.setdefault(question.id, {})
        self._connection.tell(question)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self.changes.until(lambda: asked & {*self.peers.values()} <= {*answers})
        finally:
            del self._answers[question.id]
        return list(answers.values())

    def expire(self, everyone: bool = False) -> None:
        for peer in list(self.peers.values()):
            if everyone or time.monotonic() - peer.heard_at > AWAY_SECONDS:
                self._drop(peer)
        self._note_serving()

    async def sync(self) -> None:
        """Save new models to the store, and read those that other front ends added or removed."""
        for name in list(self._unstored):
            if model := self._known.get(name):
                await self._store.put_model(name, json.dumps(model.model_dump()))
            if self._known.get(name) is model:
                self._unstored.pop(name, None)
        if (stored := await self._store.models()) == self._stored:
            return
        self._stored, known = stored, {}
        for name, text in stored.items():
            # A description that cannot be read is skipped until an engine announces it again.
            with contextlib.suppress(ValueError):
                known[name] = Description.model_validate(json.loads(text))
        here = {name for peer in self.peers.values() for name in peer.heartbeat.serving}
        kept = here | self._unstored.keys()
        self._known = known | {name: m for name, m in self._known.items() if name in kept}
        self._unstored |= dict.fromkeys(self._known.keys() - stored.keys())
        self._list()

    async def forget(self, name: str) -> None:
        self._known.pop(name, None)
        self._unstored.pop(name, None)
        self._list()
        await self._store.delete_model(name)

    def _drop(self, peer: Peer) -> None:
        log.info("the engine %s has gone", peer.id)
        del self.peers[peer.id]
        self._list()

    def _list(self) -> None:
        """Rebuild the catalog. A model that was ready takes jobs while its engines are away or
        load.
        """
        told = [model for peer in self.peers.values() for model in peer.models.values()]
        usable = {model.name for model in told if model.state in (State.LOADING, State.READY)}
        listed = dict(self._known)
        for model in told:
            if model.name not in listed or model.name not in usable:
                listed[model.name] = model
        before, self._served = self._served, {}
        for name, model in listed.items():
            config = model.as_config()
            entry = before.get(name) or AnnouncedModel(config, description=model, registry=self)
            entry.config, entry.description = config, model
            entry.state, entry.error = model.state, model.error
            self._served[name] = entry

    def _note_serving(self) -> None:
        said = {name for peer in self.peers.values() for name in peer.heartbeat.serving}
        before, self.serving = self.serving, said & self._known.keys()
        for name in before ^ self.serving:
            self._live.set_serving(name in self.serving, name)
        self.changes.announce()


def engines_status(registry: Registry, connected: bool) -> dict[str, Any]:
    """Build the part of a front end's `/status` that describes the engines."""
    peers = sorted(registry.peers.values(), key=lambda peer: peer.id)
    reports = [peer.report for peer in peers if peer.report]
    return {
        "models": [_model_status(model, reports) for model in registry],
        "workers": [w | {"engine": r.engine} for r in reports for w in r.status.workers],
        "busy_seconds": round(sum(report.status.busy_seconds for report in reports), 3),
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


def _model_status(model: AnnouncedModel, reports: list[Report]) -> dict[str, Any]:
    """Describe a model, with the details from one of its engines if any is connected."""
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
