"""The slow checks of a request, which read its pictures and LoRA files off the event loop."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dispatch.admission.admission import Tenant
from dispatch.messages import JobId
from engine.errors import JobError
from engine.requests.catalog import ListedModel
from engine.requests.choices import choose_task, require_conditions
from engine.requests.pictures import read_pictures
from engine.requests.request import Request
from engine.requests.spec import Spec, specify

_picture_threads = ThreadPoolExecutor(2, "pictures")
"""There are few of these threads, because each may hold a decoded picture.

They are separate from the default ones, so that hashing a large LoRA does not delay pictures.
"""


async def prepare_spec(request: Request, job: JobId, model: ListedModel) -> Spec:
    interface, config = model.interface, model.config
    assert interface
    require_conditions(request, task := choose_task(request, interface))
    loras = [await model.find_lora(choice.name) for choice in request.lora or ()]
    if not task.keywords:
        return specify(request, job, interface, config, loras=loras)
    pictures = await asyncio.wrap_future(_picture_threads.submit(read_pictures, request, config))
    return specify(request, job, interface, config, pictures, loras)


def check_model(model: ListedModel, tenant: Tenant) -> None:
    if not tenant.may_use(model.name):
        raise JobError("forbidden", "model: this key may not use this model", "model")


def check_adapters(request: Request, tenant: Tenant) -> None:
    """Check the names before they are looked up, so that a key cannot learn which ones exist."""
    for field, choices in (("lora", request.lora), ("controlnet", request.controlnet)):
        names = {choice.name for choice in choices or ()}
        if tenant.adapters is not None and names - tenant.adapters:
            raise JobError("forbidden", f"{field}: this key may not use this adapter", field)


def picture_bytes(fields: Mapping[str, Any]) -> int:
    texts = *fields.get("image", ()), *fields.get("control_image", ()), fields.get("mask_image", "")
    return sum(map(len, texts))
