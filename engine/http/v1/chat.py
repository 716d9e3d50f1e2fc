"""Images asked for as a chat message, which is how vLLM-Omni's clients ask by default."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from engine.config.front_end import FrontEndConfig
from engine.errors import invalid
from engine.http import reference
from engine.http.exchange import base_url, while_connected, with_outputs
from engine.http.v1.images import parse_for_images
from engine.http.v1.translation import SCHEMAS, Translation
from engine.jobs import Job
from engine.service import Service

_MESSAGES = {
    "type": "array",
    "items": {"type": "object", "required": ["role", "content"]},
    "minItems": 1,
    "description": "the last one's text is the prompt, and its image_url parts are the image",
}


class LinkSchema(BaseModel):
    url: str


class Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: LinkSchema | None = None


class MessageSchema(BaseModel):
    role: str
    content: str | list[Part]


class ChatChoice(BaseModel):
    index: int
    message: MessageSchema
    finish_reason: Literal["stop"]


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    warnings: list[str]


def chat_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router = APIRouter()
    unused = ("prompt", "image", "stream", "previews", "fps")
    fields = reference.request_schema(*unused, messages=_MESSAGES, **SCHEMAS)
    example = {"messages": [{"role": "user", "content": "a red circle on a blue background"}]}
    fields |= {"required": ["messages"], "examples": [example]}

    @router.post(
        "/chat/completions", response_model=Completion, openapi_extra=reference.takes(fields)
    )
    async def chat(request: Request) -> Response:
        """The answer's content is a list of `image_url` parts, each a data URL."""
        sent = await Translation.read(request, config)
        parts = _last_parts(sent.pop("messages"))
        sent.set("prompt", "\n".join(part.text for part in parts if part.text), "messages")
        sent.set("image", [p.image_url.url for p in parts if p.image_url] or None, "messages")
        asked = parse_for_images(sent, service)
        if asked.stream:
            raise invalid("stream", "is only for /v1/images")
        tenant, url = request.state.tenant, base_url(request, config)
        with sent.in_clients_words():
            run = service.run(asked, tenant, url, warnings=sent.warnings)
            job = await while_connected(request, run)
        return await with_outputs(job, lambda: _completion(job))

    return router


def _last_parts(messages: Any) -> list[Part]:
    try:
        last = messages[-1] if messages and isinstance(messages, list) else None
        content = MessageSchema.model_validate(last).content
    except ValidationError:
        raise invalid("messages", "must end with a message of text and image_url parts") from None
    return [Part(type="text", text=content)] if isinstance(content, str) else content


def _completion(job: Job) -> dict[str, Any]:
    outputs = (output.as_json("", inline=True) for output in job.outputs)
    urls = (f"data:{output['content_type']};base64,{output['b64_json']}" for output in outputs)
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    message = {"role": "assistant", "content": content}
    return {
        "id": job.id,
        "object": "chat.completion",
        "created": int(job.created_at),
        "model": job.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "warnings": list(job.warnings),
    }
