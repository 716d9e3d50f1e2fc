"""Storing each job's end, and all that follows from it: metrics, the log, webhooks and pruning."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace

from engine.config.front_end import FrontEndConfig, JobSettings
from engine.errors import JobError
from engine.job_service.live_job import LiveJob, LiveJobs
from engine.job_service.webhooks import TAKEOVER_SECONDS, Webhooks
from engine.jobs import Status
from engine.store import JobStore, Row, StoreError
from engine.tasks import Tasks
from engine.telemetry.job_log import log_job
from engine.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

PRUNE_SECONDS = 60


class Finalizer:
    """Owns the metrics and the webhooks. It runs on the event loop."""

    def __init__(self, config: JobSettings, live: LiveJobs, store: JobStore, tasks: Tasks) -> None:
        secret = config.webhook_secret and config.webhook_secret.get_secret_value()
        keys = config.keys_file if isinstance(config, FrontEndConfig) else None
        self.webhooks = Webhooks(config.webhook_host, secret or None, store.folder.path, keys)
        self.metrics = Metrics()
        self.live, self.store, self.tasks = live, store, tasks
        self._config = config
        self._calling: set[int] = set()

    async def start(self) -> None:
        """Also take up the webhooks that the last server left."""
        await self._take_up_webhooks(ended_before=math.inf)
        self.tasks.spawn(self._keep_pruning())

    async def finalize(self, job: LiveJob, awaited: bool = False) -> None:
        """Wait for the job's end, store it for as long as that takes, and only then show it.

        A job is `awaited` if a client of this process waits for its outputs' data.
        """
        await job.ended.wait()
        while not job.gone.is_set():
            try:
                await self._record(job, awaited)
            except StoreError as error:
                if not job.saving_tried.is_set():
                    log.error("cannot store job %s, and will keep trying: %s", job.id.name, error)
                    # Whoever waits can have the pictures anyway. A link to them would not work.
                    linked = job.entry.detached and job.outcome and job.outcome.outputs
                    if not (self.store.shared or linked):
                        self.live.publish(job, f"the job could not be stored yet: {error}")
                job.saving_tried.set()
                await asyncio.sleep(1)
            else:
                self.live.forget(job)
        self.live.publish(job)
        await self.make_room()

    async def make_room(self) -> None:
        if self.store.is_over_its_size:
            await self._prune()

    async def _record(self, job: LiveJob, awaited: bool) -> None:
        serial, outcome = job.serial, job.outcome
        assert serial and outcome
        if job.ended_elsewhere or not await self.store.finish(serial, job.entry, outcome):
            # The store has another end for it, or has it no longer.
            row = await self.store.at(serial)
            stored = row and (await self.store.with_data(row.job) if awaited else row.job)
            return self.live.settle(job, stored or job.entry.as_job(Status.CANCELLED), True)
        self.metrics.count(outcome)
        log_job(outcome, job.id.tenant, self._config.log_prompts)
        if "webhook_url" in job.entry.request:
            outputs = tuple(replace(output, data=b"", spooled=None) for output in outcome.outputs)
            row = Row(serial, job.entry.without_inputs(), replace(outcome, outputs=outputs))
            self.tasks.spawn(self._call_back(row))

    async def _take_up_webhooks(self, ended_before: float) -> None:
        for row in await self.store.webhooks_due(ended_before):
            self.tasks.spawn(self._call_back(row))

    async def _call_back(self, row: Row) -> None:
        if row.serial in self._calling:
            return
        self._calling.add(row.serial)
        with contextlib.suppress(JobError):  # the host may have been allowed only before a restart
            self.webhooks.check(row.entry.request["webhook_url"])
            await self.webhooks.deliver(row, self._is_settled)
        with contextlib.suppress(StoreError):  # at worst it is delivered once more
            await self.store.settle_webhook(row.serial)
        self._calling.discard(row.serial)

    async def _is_settled(self, row: Row) -> bool:
        """Another front end may have delivered it, or the job may have been deleted."""
        with contextlib.suppress(StoreError):
            return await self.store.webhook_is_settled(row.serial)
        return False

    async def _keep_pruning(self) -> None:
        while True:
            await self._prune()
            await asyncio.sleep(PRUNE_SECONDS)
            if self.store.shared and self._config.webhook_host:
                # Those of a front end that has not come back.
                with contextlib.suppress(StoreError):
                    await self._take_up_webhooks(time.time() - TAKEOVER_SECONDS)

    async def _prune(self) -> None:
        try:
            await self.store.prune()
        except StoreError as error:
            log.error("cannot prune the history: %s", error)
