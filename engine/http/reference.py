"""The schemas that `/docs` shows. Routes read their own bodies, so FastAPI cannot derive them."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, Field

from dispatch.messages import Stage
from engine.jobs import Failover, Status, Usage
from engine.requests.request import Request
from engine.telemetry.timeline import SpanEnd

_BINARY = {"type": "string", "format": "binary"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="the field at fault")
    code: str


class RefusalSchema(BaseModel):
    error: Error


class ProgressSchema(BaseModel):
    step: int
    steps: int | None


class OutputSchema(BaseModel):
    seed: int
    width: int
    height: int
    content_type: str
    url: str
    b64_json: str = Field("", description="from /generate only")
    workers: list[str]
    parallel: int = Field(description="the most denoisers that shared one of its steps")
    duration: float | None = Field(description="the seconds of a video or a sound")
    frames: int | None = Field(description="those of a video")
    flagged: bool = Field(description="by the moderator, or by the model's own safety checker")


class JobSchema(BaseModel):
    id: str
    status: Status
    model: str
    created_at: float
    position: int | None
    estimated_wait: float | None
    progress: ProgressSchema
    outputs: list[OutputSchema]
    timings: dict[str, float]
    warnings: list[str]
    failovers: list[Failover]
    usage: Usage
    settings: dict[str, Any] = Field(description="the fields that would make these outputs again")
    metadata: dict[str, Any] | None
    error: Error | None


class Jobs(BaseModel):
    data: list[JobSchema]
    has_more: bool


class JobDeleted(BaseModel):
    id: str
    deleted: Literal[True]


class JobsDeleted(BaseModel):
    deleted: int


class HealthSchema(BaseModel):
    status: Literal["ok"]


class SpanSchema(BaseModel):
    engine: str | None = Field(description="behind a broker")
    worker: str
    stage: Stage
    job: str | None
    group: int = Field(description="the same for all spans of one job, within this answer")
    samples: list[int]
    began: float
    ended: float | None
    end: SpanEnd | None
    leader: str | None = Field(description="the worker that held the samples, if this one helped")


class TimelineSchema(BaseModel):
    now: float
    spans: list[SpanSchema]


def request_schema(*without: str, **more: dict[str, Any]) -> dict[str, Any]:
    """Give the schema of `Request`. With `more` fields, it also allows unknown ones."""
    schema = Request.model_json_schema()
    schema = _inlined(schema, schema.pop("$defs"))
    kept = {name: field for name, field in schema["properties"].items() if name not in without}
    return {**schema, "properties": kept | more, "additionalProperties": bool(more)}


def takes(schema: dict[str, Any], *files: str) -> dict[str, Any]:
    """Build a route's `openapi_extra`. With `files`, the body can also be a form."""
    content = {"application/json": {"schema": schema}}
    if files:
        fields = schema["properties"] | dict.fromkeys(files, _BINARY)
        content["multipart/form-data"] = {"schema": {**schema, "properties": fields}}
    return {"requestBody": {"required": True, "content": content}}


def gives(*content_types: str) -> dict[int | str, dict[str, Any]]:
    """Build a route's `responses` for the answers that are not JSON."""
    return {200: {"content": {name: {} for name in content_types}}}


def with_short_names(openapi: Callable[[], dict[str, Any]]) -> Callable[[], Any]:
    """Give the schemas the names that generated clients know, such as `Job` and `End`.

    The classes have longer names only to tell them from other classes, such as `engine.Job`.
    """
    return lambda: json.loads(re.sub(r'(?<=\w)Schema(?=")|Span(?=End")', "", json.dumps(openapi())))


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items()}
