"""The routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine import request as schema
from engine.config import ServerConfig
from engine.engine import Engine
from engine.errors import JobError
from engine.http.exchange import Json, accepted_types, error_response, read_json, while_connected

_FORMATS = {"image/png": "png", "image/jpeg": "jpeg", "image/webp": "webp"}


def create_app(engine: Engine, config: ServerConfig) -> FastAPI:
    app: FastAPI = FastAPIOffline(
        title="Triptych",
        version=version("triptych-serve"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )

    @app.exception_handler(JobError)
    async def refuse(_: Request, error: JobError) -> Response:
        return error_response(error)

    @app.exception_handler(ClientDisconnect)
    async def forget(_: Request, error: ClientDisconnect) -> Response:
        return error_response(JobError("cancelled", "the client hung up"))

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        code = "not_found" if error.status_code == 404 else "invalid_request"
        body = JobError(code, f"{error.detail}; the routes are listed at /docs").as_json()
        return Json({"error": body}, error.status_code, error.headers)

    @app.post("/generate", openapi_extra={"requestBody": _request_body()})
    async def generate(request: Request) -> Response:
        """Make images, and answer with the job. With `Accept: image/png`, with the first image."""
        fields = await read_json(request, config.max_body_mb)
        wanted = (
            t for t in accepted_types(request) if t.startswith(("image/", "application/json"))
        )
        first = next(wanted, "")
        if first in _FORMATS and isinstance(fields, dict) and fields.get("output_format") is None:
            fields["output_format"] = _FORMATS[first]
        job = await while_connected(request, engine.run(fields))
        if not first.startswith("image/"):
            return Json(job.as_json())
        output = job.outputs[0]
        return Response(output.data, 200, {"X-Seed": str(output.seed)}, output.content_type)

    @app.get("/health")
    async def health() -> Response:
        """200 while every stage has a warm worker."""
        if not engine.healthy:
            raise JobError("unavailable", "the model is not ready; see /status")
        return Json({"status": "ok"})

    @app.get("/live")
    async def live() -> Response:
        """200 unless the coordinator has failed, also while the model loads."""
        if engine.crashed.is_set():
            raise JobError("unavailable", "the coordinator has failed")
        return Json({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        """The queue, the model and every worker."""
        return Json(engine.status())

    return app


def _request_body() -> dict[str, Any]:
    described = schema.Request.model_json_schema()
    del described["$defs"]
    for name in ("pipeline_args", "metadata"):
        description = described["properties"][name]["description"]
        described["properties"][name] = {"type": "object", "description": description}
    return {"required": True, "content": {"application/json": {"schema": described}}}
