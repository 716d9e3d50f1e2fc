"""The route that says what tenants have used."""

import asyncio
import csv
import io
from datetime import date
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from engine.config.keys_file import shown_name, stored_name
from engine.errors import JobError, invalid
from engine.http import reference
from engine.http.exchange import Json
from engine.service import Service
from engine.spreadsheets import as_cell
from engine.store.usage import COLUMNS

Day = Annotated[date | None, Query(description="a day in UTC, which is included")]
Named = Annotated[str | None, Query(pattern=r"^[^\x00]*$", description="its name in the keys file")]


class UsageRow(BaseModel):
    day: date = Field(description="the day in UTC on which the jobs ended")
    tenant: str
    model: str
    jobs: int
    outputs: int
    pixels: int
    steps: int
    device_seconds: float


class UsageRows(BaseModel):
    data: list[UsageRow]


def usage_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/usage", response_model=UsageRows, responses=reference.gives("text/csv"))
    async def usage(
        request: Request,
        tenant: Named = None,
        since: Day = None,
        until: Day = None,
        format: Literal["json", "csv"] | None = None,
    ) -> Response:
        """By day, tenant and model. A tenant sees its own, and the admin all.

        `Accept: text/csv` does the same as `format=csv`.
        """
        own, whose = request.state.tenant.name, stored_name(tenant) if tenant else None
        if not request.state.admin:
            if whose not in (None, own):
                raise JobError("forbidden", "tenant: only the admin sees another's usage", "tenant")
            whose = own
        if since and until and since > until:
            raise invalid("until", "must not be before since")
        rows = await service.job_service.store.usage(whose, since or date.min, until or date.max)
        accepted = request.headers.get("accept", "").lower()
        as_csv = format == "csv" if format else accepted.startswith("text/csv")
        return await asyncio.to_thread(_answer, rows, as_csv)

    return router


def _answer(rows: list[dict[str, Any]], as_csv: bool) -> Response:
    rows = [row | {"tenant": shown_name(row["tenant"])} for row in rows]
    if not as_csv:
        return Json({"data": rows})
    table = csv.writer(text := io.StringIO())
    table.writerow(COLUMNS)
    table.writerows([as_cell(row[name]) for name in COLUMNS] for row in rows)
    headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
    return Response(text.getvalue(), headers=headers, media_type="text/csv")
