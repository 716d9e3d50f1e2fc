"""The routes for a tenant's own LoRAs."""

import asyncio
import time
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from engine.config.front_end import FrontEndConfig
from engine.errors import JobError, invalid
from engine.http.upload_routes import TAKES_A_FILE, receive_file
from engine.models.loras import check_name, examine_untrusted
from engine.requests.adapters import OwnLora
from engine.requests.intake import check_model
from engine.service import Service
from engine.store.loras import StoredLora

ForModel = Annotated[str | None, Query(max_length=1000, description="without it, the first")]


class OwnLoraSchema(BaseModel):
    name: str = Field(description="a request gives it as its `lora`")
    model: str
    sha256: str
    bytes: int
    created_at: float


class OwnLoraAdded(OwnLoraSchema):
    warnings: list[str]


class OwnLoraList(BaseModel):
    data: list[OwnLoraSchema]


class OwnLoraDeleted(BaseModel):
    name: str
    deleted: Literal[True]


def lora_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, store = APIRouter(), service.job_service.store

    def name_of(model: str | None) -> str:
        """A tenant's LoRAs can outlast their model."""
        try:
            return service.catalog.find(model).name
        except JobError:
            if model is None:
                raise
            return model

    @router.get("/loras")
    async def list_own_loras(
        request: Request, model: Annotated[str | None, Query(description="without it, all")] = None
    ) -> OwnLoraList:
        """Those that this key's tenant has uploaded."""
        wanted, found = model and name_of(model), await store.loras.of(request.state.tenant.name)
        return OwnLoraList(data=[_told(s) for s in found if not wanted or s.lora.model == wanted])

    @router.put("/loras/{name}", openapi_extra=TAKES_A_FILE)
    async def put_own_lora(request: Request, name: str, model: ForModel = None) -> OwnLoraAdded:
        """Add or replace one. The body is its safetensors file, which is tried on the model."""
        tenant, found = request.state.tenant, service.catalog.find(model)
        problem = f"this key may have {tenant.own_loras} LoRAs of its own (own_loras)"
        check_name(name)
        check_model(found, tenant)
        held = {(s.lora.model, s.lora.name) for s in await store.loras.of(tenant.name)}
        if len(held - {(found.name, name)}) >= tenant.own_loras:
            raise JobError("forbidden", problem)
        if not (interface := found.require_ready()).lora_targets:
            raise invalid("model", f"{interface.pipeline} takes no LoRA")
        file = await receive_file(request, service, config.max_lora_mb, "--max-lora-mb")
        digest = await asyncio.to_thread(examine_untrusted, Path(file))
        upload = await store.uploads.add(tenant.name, file, listed=False, counted=False)
        stored = StoredLora(OwnLora(found.name, name, upload.id, digest), file.size, time.time())
        try:
            warnings = await service.try_lora(tenant.name, stored.lora, file)
            if not await store.loras.put(tenant.name, stored, tenant.own_loras):
                raise JobError("forbidden", problem)
        except JobError:
            await store.uploads.delete(upload.id)
            raise
        return OwnLoraAdded(**vars(_told(stored)), warnings=warnings)

    @router.delete("/loras/{name}")
    async def delete_own_lora(
        request: Request, name: str, model: ForModel = None
    ) -> OwnLoraDeleted:
        """The jobs that have been accepted with it still run."""
        wanted = name_of(model), name
        for stored in await store.loras.of(request.state.tenant.name):
            if (stored.lora.model, stored.lora.name) == wanted:
                await store.loras.delete(stored.lora)
                return OwnLoraDeleted(name=name, deleted=True)
        raise JobError("not_found", "this key has no LoRA with this name for this model")

    return router


def _told(stored: StoredLora) -> OwnLoraSchema:
    return OwnLoraSchema(**vars(stored.lora), bytes=stored.bytes, created_at=stored.created_at)
