"""The job service of a front end, whose store other front ends may be changing too."""

from dispatch.messages import JobId
from engine.broker.frontend.runner import BrokerRunner
from engine.errors import JobError
from engine.job_service.live_job import LiveJob
from engine.job_service.service import JobService
from engine.store import Row, StoreError


class FrontEndJobService(JobService):
    _runner: BrokerRunner

    async def find(self, job_id: JobId) -> LiveJob | Row:
        if self.store.shared:
            await self._runner.catch_up(job_id)
        return await super().find(job_id)

    async def cancel(self, job_id: JobId) -> LiveJob | Row:
        try:
            found = await super().cancel(job_id)
        except JobError:
            self._runner.notify(job_id, "cancelled_early")
            raise
        if isinstance(found, LiveJob) and not found.status.final:
            raise StoreError("it will be cancelled once the store is back")
        return found

    def renew(self, job_id: JobId) -> None:
        super().renew(job_id)
        self._runner.notify(job_id, "renewed")
