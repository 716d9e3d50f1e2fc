"""OpenAI's API, with the additions that clients of SGLang and vLLM-Omni expect."""

from fastapi import APIRouter

from engine.config.front_end import FrontEndConfig
from engine.http.v1.chat import chat_routes
from engine.http.v1.images import image_routes
from engine.http.v1.models import model_routes
from engine.http.v1.videos import video_routes
from engine.service import Service


def v1_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    for routes in (image_routes, video_routes, model_routes, chat_routes):
        router.include_router(routes(service, config))
    return router
