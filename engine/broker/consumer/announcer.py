"""What an engine tells the fleet about itself, and its answers to admins."""

import asyncio
import contextlib
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version

from dispatch.messages import REPORT_SECONDS
from engine.broker.consumer.consumer import Taker
from engine.broker.transport.connection import Handlers, Link
from engine.broker.transport.description import Description
from engine.broker.transport.messages import (
    TICKET,
    Answer,
    Claim,
    Instruction,
    Problem,
    Progress,
    Pulse,
    Question,
    Report,
    Status,
)
from engine.broker.transport.session import Away, Session
from engine.engine import Engine
from engine.errors import JobError
from engine.models.commands import LoraFile
from engine.tasks import Tasks

PULSE_SECONDS = 1.0
"""At the longest. While jobs move, there is a pulse as often as workers report."""


class Voice:
    def __init__(
        self,
        engine: Engine,
        link: Link,
        taker: Taker,
        serving: Callable[[], list[str]],
        max_lora_mb: int,
        tasks: Tasks,
    ) -> None:
        self.id = f"{socket.gethostname()[:100]}-{secrets.token_hex(3)}"
        self.handlers: Handlers = {Question: self._note, Instruction: self._obey}
        self._engine, self._link, self._taker = engine, link, taker
        self._serving = serving
        self._max_lora_mb = max_lora_mb
        self._tasks = Tasks(tasks.on_crash)
        self._release = version("triptych-serve")
        self._questions: list[Question] = []
        self._reporting = False

    def begin(self, session: Session) -> None:
        self._tasks.spawn(self._keep_pulsing(session))

    async def leave(self) -> None:
        self._tasks.cancel()
        if session := self._link.session:
            with contextlib.suppress(Away):
                await session.tell(self._pulse(session).model_copy(update={"leaving": True}))

    async def _keep_pulsing(self, session: Session) -> None:
        told, told_at = None, 0.0
        with contextlib.suppress(Away):
            while True:
                pulse, now = self._pulse(session), time.monotonic()
                if pulse != told or now - told_at >= PULSE_SECONDS:
                    told, told_at = pulse, now
                    await session.tell(pulse)
                if tickets := [ticket for ticket in self._taker.claims if ticket in pulse.jobs]:
                    await session.tell(Claim(tickets=tickets))
                # Workers come and go, and doubts run out, without a word to it.
                self._taker.changes.announce()
                await asyncio.sleep(REPORT_SECONDS)

    def _pulse(self, session: Session) -> Pulse:
        # A message's id is not checked until it is opened.
        held = [pair for pair in self._taker.held.items() if re.fullmatch(TICKET, pair[0])]
        return Pulse(
            engine=self.id,
            connection=session.id,
            models={model.name: model.state for model in self._engine.catalog},
            serving=self._serving(),
            jobs={ticket: h.errand.progress if h.errand else Progress() for ticket, h in held},
        )

    def _note(self, question: Question) -> None:
        self._questions.append(question)
        if not self._reporting:
            self._reporting = True
            self._tasks.spawn(self._report())

    async def _report(self) -> None:
        while questions := self._questions:
            self._questions, catalog = [], self._engine.catalog
            loras = {model: await model.lora_names() for model in catalog}
            status = Status.model_validate(await self._engine.report())
            models = [Description.of(m, m is catalog.default, loras.get(m, [])) for m in catalog]
            if session := self._link.session:
                self._link.tell(self._pulse(session))
            seconds = max(question.timeline_seconds for question in questions)
            report = Report(
                engine=self.id,
                release=self._release,
                questions=[question.id for question in questions],
                models=models,
                status=status,
                spans=self._engine.timeline.latest(seconds) if seconds else [],
            )
            self._link.tell(report)
        self._reporting = False

    def _obey(self, instruction: Instruction) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            yield instruction.data

        async def obey() -> None:
            try:
                upload = LoraFile(chunks(), self._max_lora_mb)
                answer = Answer(
                    id=instruction.id,
                    body=await self._engine.administer(instruction.command, upload),
                )
            except JobError as error:
                answer = Answer(id=instruction.id, error=Problem.of(error))
            self._link.tell(answer)

        self._tasks.spawn(obey())
