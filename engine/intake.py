"""The slow part of checking a request, its pictures and LoRA files, off the event loop."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dispatch.admission import Tenant
from dispatch.messages import JobId
from engine.choices import choose_task
from engine.config import Config
from engine.errors import JobError
from engine.loras import Loras
from engine.pictures import read_pictures
from engine.request import Request
from engine.spec import Spec, specify
from stages.findings import Interface


class Intake:
    def __init__(self, config: Config, loras: Loras) -> None:
        self._config = config
        self._loras = loras
        # Few, because each may hold a decoded picture. A large LoRA's digest must not delay those.
        self._picture_threads = ThreadPoolExecutor(2, "pictures")

    async def specify(self, request: Request, job: JobId, interface: Interface) -> Spec:
        loras = [await asyncio.to_thread(self._loras.find, c.name) for c in request.lora or ()]
        if not choose_task(request, interface).keywords:
            return specify(request, job, interface, self._config, loras=loras)
        reading = self._picture_threads.submit(read_pictures, request, self._config)
        pictures = await asyncio.wrap_future(reading)
        return specify(request, job, interface, self._config, pictures, loras)


def check_adapters(request: Request, tenant: Tenant) -> None:
    """Before they are looked up, so that a key learns nothing of those that it may not use."""
    for field, choices in (("lora", request.lora), ("controlnet", request.controlnet)):
        names = {choice.name for choice in choices or ()}
        if tenant.adapters is not None and names - tenant.adapters:
            raise JobError("forbidden", f"{field}: this key may not use this adapter", field)


def picture_bytes(fields: Mapping[str, Any]) -> int:
    texts = *fields.get("image", ()), *fields.get("control_image", ()), fields.get("mask_image", "")
    return sum(map(len, texts))
