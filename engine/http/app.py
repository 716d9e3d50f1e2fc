"""The application: its routes, its guards and its errors."""

from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.config.front_end import FrontEndConfig
from engine.errors import JobError, invalid
from engine.http import reference
from engine.http.admin_routes import admin_routes
from engine.http.bodies import Bodies
from engine.http.console_routes import console_routes
from engine.http.exchange import Json, error_response
from engine.http.guard import Guard
from engine.http.job_routes import job_routes
from engine.http.keys import Keys
from engine.http.sdapi.routes import sdapi_routes
from engine.http.status_routes import status_routes
from engine.http.tenants.erasure import erasure_routes
from engine.http.tenants.loras import lora_routes
from engine.http.tenants.usage import usage_routes
from engine.http.upload_routes import upload_routes
from engine.http.v1 import chat, images, models, videos
from engine.service import Service
from engine.store import StoreError


def create_app(service: Service, config: FrontEndConfig, keys: Keys) -> FastAPI:
    asks_for_keys = keys.required or config.admin_api_key
    app: FastAPI = FastAPIOffline(
        title="Triptych",
        version=version("triptych-serve"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        # This only makes the API reference mention the key. `Guard` checks it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if asks_for_keys else [],
        responses={
            "4XX": {"model": reference.RefusalSchema, "description": "Refused"},
            "5XX": {"model": reference.RefusalSchema, "description": "Failed, or not available"},
        },
    )
    app.state.bodies = Bodies(config.max_upload_mb)
    app.add_middleware(Guard, config=config, keys=keys)
    if config.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Job-Id", "X-Seed", "X-Flagged"],
        )
    for kind in (JobError, StoreError, ClientDisconnect, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _answer_error)
    app.include_router(job_routes(service, config))
    app.include_router(upload_routes(service, config))
    app.include_router(admin_routes(service, config))
    for router in (
        usage_routes(service),
        lora_routes(service, config),
        erasure_routes(service, keys),
    ):
        app.include_router(router, tags=["Tenants"])
    v1 = APIRouter(prefix="/v1", tags=["OpenAI"])
    for routes in (images.image_routes, videos.video_routes, models.model_routes, chat.chat_routes):
        v1.include_router(routes(service, config))
    app.include_router(v1)
    app.include_router(sdapi_routes(service, config))
    app.include_router(status_routes(service))
    app.include_router(console_routes())
    app.openapi = reference.with_short_names(app.openapi)  # type: ignore[method-assign]
    return app


async def _answer_error(_: Request, error: Exception) -> Response:
    match error:
        case JobError():
            return error_response(error)
        case RequestValidationError():
            first = error.errors()[0]
            return error_response(invalid(str(first["loc"][-1]), first["msg"]))
        case HTTPException():
            code = "not_found" if error.status_code == 404 else "invalid_request"
            body = JobError(code, f"{error.detail}; the routes are listed at /docs").as_json()
            return Json({"error": body}, error.status_code, error.headers)
        case StoreError():
            return error_response(JobError("unavailable", f"the job store failed: {error}"))
    return error_response(JobError("cancelled", "the client hung up"))
