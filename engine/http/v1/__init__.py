"""OpenAI's API, with the additions that clients of SGLang and vLLM-Omni expect."""

from fastapi import APIRouter

from engine.config import ServerConfig
from engine.engine import Engine
from engine.http.v1.chat import chat_routes
from engine.http.v1.images import image_routes
from engine.http.v1.models import model_routes
from engine.http.v1.videos import video_routes


def v1_routes(engine: Engine, config: ServerConfig) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    for routes in (image_routes, video_routes, model_routes, chat_routes):
        router.include_router(routes(engine, config))
    return router
