"""What an engine tells the front ends about itself, and its answers to an admin's commands."""

import asyncio
import contextlib
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any

from dispatch.messages import REPORT_SECONDS
from engine.broker.consumer.consumer import Consumer
from engine.broker.transport import messages
from engine.broker.transport.connection import Connection, Handlers
from engine.broker.transport.description import Description
from engine.broker.transport.messages import (
    Answer,
    EngineHeartbeat,
    Instruction,
    LoraTrial,
    Question,
)
from engine.broker.transport.session import Away, Session
from engine.core import EngineCore
from engine.errors import JobError
from engine.models.commands import LoraFile
from engine.tasks import Tasks

HEARTBEAT_SECONDS = 1.0
"""The longest time between heartbeats. While jobs advance, they follow the workers' reports."""
TRIAL_SECONDS = 300


class Announcer:
    """Owns this engine's id, and sends its heartbeats, claims, reports and answers.

    It runs on the engine's event loop.
    """

    def __init__(
        self,
        engine: EngineCore,
        connection: Connection,
        consumer: Consumer,
        max_lora_mb: int,
        tasks: Tasks,
    ) -> None:
        self.id = f"{socket.gethostname()[:100]}-{secrets.token_hex(3)}"
        self.handlers: Handlers = {
            Question: self._on_question,
            Instruction: self._on_instruction,
            LoraTrial: self._on_trial,
        }
        self._engine, self._connection, self._consumer = engine, connection, consumer
        self._max_lora_mb = max_lora_mb
        self._tasks = Tasks(tasks.on_crash)
        self._release = version("triptych-serve")
        self._questions: list[Question] = []
        self._reporting = False

    def begin(self, session: Session) -> None:
        self._tasks.spawn(self._keep_announcing(session))

    async def leave(self) -> None:
        self._tasks.cancel()
        if session := self._connection.session:
            with contextlib.suppress(Away):
                await session.tell(self._heartbeat(session).model_copy(update={"leaving": True}))

    async def _keep_announcing(self, session: Session) -> None:
        told, told_at = None, 0.0
        with contextlib.suppress(Away):
            while True:
                heartbeat, now = self._heartbeat(session), time.monotonic()
                if heartbeat != told or now - told_at >= HEARTBEAT_SECONDS:
                    told, told_at = heartbeat, now
                    await session.tell(heartbeat)
                if tickets := [t for t in self._consumer.claims if t in heartbeat.jobs]:
                    await session.tell(messages.Claim(tickets=tickets))
                # Nothing else wakes the consumer when a worker comes or goes, or when the wait for
                # a claim runs out.
                self._consumer.changes.announce()
                await asyncio.sleep(REPORT_SECONDS)

    def _heartbeat(self, session: Session) -> EngineHeartbeat:
        # A ticket is not checked until its message is opened, so invalid ones are left out here.
        held = {t: h for t, h in self._consumer.held.items() if re.fullmatch(messages.TICKET, t)}
        return EngineHeartbeat(
            engine=self.id,
            connection=session.id,
            models={model.name: model.state for model in self._engine.catalog},
            serving=[model.name for model in self._engine.catalog if self._engine.serves(model)],
            jobs={ticket: message.progress for ticket, message in held.items()},
        )

    def _on_question(self, question: Question) -> None:
        self._questions.append(question)
        if not self._reporting:
            self._reporting = True
            self._tasks.spawn(self._report())

    async def _report(self) -> None:
        """Answer the waiting questions. Those that arrive meanwhile share the next report."""
        while questions := self._questions:
            self._questions, catalog = [], self._engine.catalog
            names = {m: (await m.lora_names(), await m.embedding_names()) for m in catalog}
            status = messages.EngineStatus.model_validate(await self._engine.report())
            models = [
                Description.of(m, m is catalog.default, *names.get(m, ([], []))) for m in catalog
            ]
            if session := self._connection.session:
                self._connection.tell(self._heartbeat(session))
            seconds = max(question.timeline_seconds for question in questions)
            report = messages.Report(
                engine=self.id,
                release=self._release,
                questions=[question.id for question in questions],
                models=models,
                status=status,
                spans=self._engine.timeline.latest(seconds) if seconds else [],
            )
            self._connection.tell(report)
        self._reporting = False

    def _on_instruction(self, instruction: Instruction) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            yield instruction.data

        upload = LoraFile(chunks(), self._max_lora_mb)
        command = instruction.command
        self._tasks.spawn(
            self._answer(instruction.id, lambda: self._engine.administer(command, upload))
        )

    def _on_trial(self, trial: LoraTrial) -> None:
        async def try_it() -> dict[str, Any]:
            asked = trial.tenant, trial.lora, trial.reply_to, TRIAL_SECONDS
            file = await self._consumer.loras.get(*asked)
            return {"warnings": await self._engine.try_lora(trial.tenant, trial.lora, file)}

        self._tasks.spawn(self._answer(trial.id, try_it))

    async def _answer(self, id: str, work: Callable[[], Awaitable[dict[str, Any]]]) -> None:
        try:
            answer = Answer(id=id, body=await work())
        except JobError as error:
            answer = Answer(id=id, error=messages.Problem.of(error))
        self._connection.tell(answer)
