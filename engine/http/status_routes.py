"""The routes that say how the server is doing."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from engine.errors import JobError
from engine.http import reference
from engine.http.exchange import Json
from engine.service import Service


def status_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health", response_model=reference.HealthSchema)
    async def health() -> Response:
        """200 while jobs can be stored and some model served. A pool that sleeps counts."""
        if not service.healthy:
            raise JobError("unavailable", "no model is ready; see /status")
        await service.job_service.store.check()
        return Json({"status": "ok"})

    @router.get("/live", response_model=reference.HealthSchema)
    async def live() -> Response:
        """200 unless the coordinator has failed, also while the model loads."""
        if service.crashed.is_set():
            raise JobError("unavailable", "the coordinator has failed")
        return Json({"status": "ok"})

    @router.get("/status", response_model=dict[str, Any])
    async def status(request: Request) -> Response:
        """The queue, and every model, worker and node."""
        return Json(await service.report() | {"admin": request.state.admin})

    @router.get("/metrics", response_class=Response, responses=reference.gives("text/plain"))
    async def metrics() -> Response:
        """For Prometheus."""
        text = service.job_service.metrics.text(await service.report())
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/timeline", response_model=reference.TimelineSchema)
    async def timeline(
        request: Request, seconds: Annotated[float, Query(gt=0, le=3600)] = 60
    ) -> Response:
        """Which worker held which samples when. Only the admin sees the ids of others' jobs."""
        spans, groups = [], dict[tuple[str, str], int]()
        for engine, span in await service.spans(seconds):
            own = request.state.admin or span.tenant == request.state.tenant.name
            group = groups.setdefault((span.tenant, span.job), len(groups))
            shown = {"engine": engine, "job": span.job if own else None, "group": group}
            spans.append(span.as_json() | shown)
        return Json({"now": time.time(), "spans": spans})

    return router
