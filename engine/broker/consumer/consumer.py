"""An engine's side of a job, from the arrival of its message to the final acknowledgement."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from dispatch.cluster.prefetch import HeldJob
from engine.broker.consumer.job_handler import JobHandler
from engine.broker.consumer.lora_cache import LoraCache
from engine.broker.consumer.subscriptions import Subscription, Subscriptions
from engine.broker.transport import results
from engine.broker.transport.connection import Connection, Handlers
from engine.broker.transport.delivery import Delivery
from engine.broker.transport.envelope import Malformed
from engine.broker.transport.messages import Cancel, Claim, Done, Result, Submission, TicketProgress
from engine.broker.transport.session import Away, NoSuchQueue, Refused, Session
from engine.core import EngineCore
from engine.errors import JobError
from engine.requests.reader import Uploaded
from engine.tasks import Changes, Tasks
from stages.media.files import LocalFile

log = logging.getLogger(__name__)

STRIKES_TO_RUN_ALONE, STRIKES_TO_FAIL = 2, 3
"""A job gets a strike for each engine that is lost while it holds the job."""
CLAIM_SECONDS = 3.0
"""A redelivered job may still be running elsewhere, so it is *in doubt*.

It is run again once no engine has claimed it for this long.
"""
MOST_IN_DOUBT = 64
"""No more jobs are taken at this many, as a broker that crashed marks every message redelivered."""
REMEMBERED_ENDS = 20_000


@dataclass(eq=False)
class HeldMessage:
    model: str
    delivery: Delivery
    """The latest delivery. A job that runs here can arrive again in a new session."""
    handler: JobHandler | None = None
    doubted_until: float = 0.0
    """When the wait for another engine's claim ends. It is 0 if the job is not in doubt."""

    @property
    def progress(self) -> TicketProgress:
        return self.handler.progress if self.handler else TicketProgress()


class Consumer:
    """Owns the messages that this engine has taken, until each is settled or given back.

    It runs on the engine's event loop.
    """

    def __init__(
        self, core: EngineCore, connection: Connection, loras: LoraCache, tasks: Tasks
    ) -> None:
        self.loras = loras
        self.held: dict[str, HeldMessage] = {}
        self.handlers: Handlers = {Cancel: self._end, Done: self._end, Claim: self._defer}
        self.changes = Changes()
        self._core, self._connection = core, connection
        self._tasks = Tasks(tasks.on_crash)
        self._ended: OrderedDict[str, type[Cancel | Done]] = OrderedDict()
        self._alone: HeldMessage | None = None
        self._unsettled = 0

    @property
    def claims(self) -> list[str]:
        """The tickets of the jobs that go on here, although their deliveries were lost."""
        return [t for t, h in self.held.items() if not (h.doubted_until or h.delivery.pending)]

    async def begin(self, session: Session) -> None:
        await session.declare(session.queues.dead)
        self._tasks.spawn(self._keep_consuming(session))

    async def finish(self) -> None:
        """Wait until every message is settled. The engine must have ended all its jobs."""
        self.changes.announce()
        await self.changes.until(lambda: not self._unsettled)

    def abandon(self) -> None:
        """Stop without settling anything, so that the held jobs count as lost with this engine."""
        self._tasks.cancel()

    async def _keep_consuming(self, session: Session) -> None:
        subscriptions = Subscriptions(session, self._arrive)
        with contextlib.suppress(Away):
            while not session.ended.done():
                changed = self.changes.next
                if not await subscriptions.adjust(self._wanted()):
                    await changed.wait()

    def _wanted(self) -> dict[Subscription, int]:
        """Say how many more jobs of each model to take: at rank 1 to run now, at rank 0 to wait."""
        wanted: dict[Subscription, int] = {}
        in_doubt = sum(bool(held.doubted_until) for held in self.held.values())
        taking = not self._alone and in_doubt < MOST_IN_DOUBT
        for model in filter(self._core.serves, self._core.catalog) if taking else ():
            assert model.deployment
            own = (h for h in self.held.values() if h.model == model.name and not h.doubted_until)
            held_jobs = [held.handler.held_job if held.handler else HeldJob(1) for held in own]
            now, soon = self._core.coordinator.prefetch(model.deployment, held_jobs)
            wanted |= {Subscription(model.name, 1): now, Subscription(model.name, 0): soon}
        return wanted

    def _arrive(self, model: str, delivery: Delivery) -> None:
        held = self.held.get(delivery.ticket)
        if held and held.delivery.pending:
            self._tasks.spawn(_settle_copy(delivery, held.delivery))
        elif held and not held.doubted_until:
            held.delivery = delivery
        else:
            held = self.held[delivery.ticket] = HeldMessage(model, delivery)
            held.doubted_until = time.monotonic() + CLAIM_SECONDS if delivery.redelivered else 0
            self._unsettled += 1
            self._tasks.spawn(self._handle(held))
        self.changes.announce()

    def _end(self, news: Cancel | Done) -> None:
        self._ended[news.ticket] = type(news)
        if len(self._ended) > REMEMBERED_ENDS:
            self._ended.popitem(last=False)
        if isinstance(news, Cancel) and (held := self.held.get(news.ticket)) and held.handler:
            held.handler.cancel()
        self.changes.announce()

    def _defer(self, claim: Claim) -> None:
        """Keep waiting for the jobs that another engine has claimed."""
        for held in filter(None, map(self.held.get, claim.tickets)):
            if held.doubted_until:
                held.doubted_until = time.monotonic() + CLAIM_SECONDS

    async def _handle(self, held: HeldMessage) -> None:
        with contextlib.suppress(Away, Refused):
            await self._decide(held)
        self._release(held)
        await held.delivery.requeue()
        self._unsettled -= 1
        self.changes.announce()

    async def _decide(self, held: HeldMessage) -> None:
        """Run the job, put it back, drop it as done, or move it to the dead-letter queue."""
        delivery, ticket = held.delivery, held.delivery.ticket
        strikes = delivery.count("strikes")

        def decidable() -> bool:
            if not (delivery.pending and self._core.live.admission.accepting):
                return True
            return held.doubted_until < time.monotonic() or self._ended.get(ticket) is Done

        await self.changes.until(decidable)
        # A fresh message is run even if its job is done, because a front end sends a job again when
        # the broker has lost its result.
        if self._ended.get(ticket) is Done and (delivery.redelivered or strikes):
            return await delivery.settle()
        if held.doubted_until > time.monotonic() or not delivery.pending:
            return None
        if delivery.redelivered:
            return await self._put_back(held, strikes + 1)
        try:
            submission = await delivery.open(Submission)
            if submission.ticket != ticket:
                raise Malformed("ticket: must be its message_id too")
            uploaded = await delivery.fetch(submission, self._core.folder.spool)
        except Malformed as flaw:
            return await self._dead_letter(held, str(flaw))
        except OSError as fault:
            log.error("cannot keep the files of %s, which goes back: %s", ticket, fault.strerror)
            await asyncio.sleep(1)
            return await self._put_back(held, strikes)
        if strikes >= STRIKES_TO_FAIL:
            problem = f"{strikes} engines were lost with this job, the last while it ran alone"
            error = JobError("generation_failed", problem)
            await self._reply(submission, results.refusal(ticket, error))
            return await self._dead_letter(held, problem)
        await self._run(held, submission, uploaded, strikes)

    async def _run(
        self, held: HeldMessage, submission: Submission, uploaded: Uploaded, strikes: int
    ) -> None:
        ticket = submission.ticket
        if self._alone:
            return await self._put_back(held, strikes)
        if strikes >= STRIKES_TO_RUN_ALONE:
            log.warning("%s is to run alone, as %d engines were lost with it", ticket, strikes)
            self._alone = held
            self.changes.announce()
            await self.changes.until(lambda: not any(other.handler for other in self.held.values()))
        handler = held.handler = JobHandler(
            submission, uploaded, held.model, self._core, self._connection, self.loras
        )
        if self._ended.get(ticket) is Cancel:
            handler.cancel()
        if not (result := await handler.run(self.changes.announce)):
            return await self._put_back(held, strikes)
        self.changes.announce()
        if await self._reply(submission, result, handler.files):
            self._end(done := Done(ticket=ticket))
            if not held.delivery.pending:
                self._connection.tell(done)
        self._release(held)
        await held.delivery.settle()

    async def _reply(
        self, submission: Submission, result: Result, files: Mapping[str, LocalFile] = {}
    ) -> bool:
        """Send the result, and retry until that works. Give False if the reply queue is gone."""
        while True:
            session = await self._connection.connected()
            try:
                await session.send(submission.reply_to, result, result.ticket, files=files)
            except NoSuchQueue:
                log.warning("dropped a result, as there is no queue %s", submission.reply_to)
                return False
            except (Away, Refused):
                await asyncio.sleep(1)
            else:
                return True

    async def _put_back(self, held: HeldMessage, strikes: int) -> None:
        """Queue a copy of the job with its strikes, since classic queues count no deliveries."""
        delivery, queue = held.delivery, self._connection.queues.jobs(held.model)
        # The job is released first, or its copy could arrive here and be dropped as a duplicate.
        self._release(held)
        level = delivery.level if delivery.count("returned") else delivery.level + 1
        await delivery.move(queue, min(level, 255), strikes=strikes, returned=1)

    async def _dead_letter(self, held: HeldMessage, reason: str) -> None:
        dead = self._connection.queues.dead
        log.error("a job of %s goes to %s: %s", held.model, dead.name, reason)
        await held.delivery.move(dead, reason=reason, model=held.model)

    def _release(self, held: HeldMessage) -> None:
        if self.held.get(held.delivery.ticket) is held:
            del self.held[held.delivery.ticket]
        if self._alone is held:
            self._alone = None


async def _settle_copy(delivery: Delivery, held: Delivery) -> None:
    with contextlib.suppress(Away):
        await delivery.settle_as_copy_of(held)
