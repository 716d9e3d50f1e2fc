"""The route that erases a tenant. `Guard` lets only the admin key through."""

from datetime import date

from fastapi import APIRouter
from pydantic import BaseModel, Field

from engine.config.keys_file import stored_name
from engine.errors import JobError
from engine.http.keys import Keys
from engine.service import Service


class Erased(BaseModel):
    tenant: str
    jobs: int
    uploads: int
    loras: int
    warnings: list[str] = Field(description="where copies may be left, beyond this server's reach")


def erasure_routes(service: Service, keys: Keys) -> APIRouter:
    router, jobs = APIRouter(), service.job_service

    @router.delete("/tenants/{name:path}/data")
    async def erase(name: str) -> Erased:
        """Cancel a tenant's jobs, and erase them with its files and LoRAs. Its usage stays."""
        tenant, missing = (
            stored_name(name),
            JobError("not_found", "there is no tenant of this name"),
        )
        if "\0" in tenant:
            raise missing
        counts = await jobs.erase(tenant)
        known = tenant in keys.file.accounts() or any(counts.values())
        if not (known or await jobs.store.usage(tenant, date.min, date.max)):
            raise missing
        warnings = [*await jobs.store.scrub(), *service.forget_tenant(tenant)]
        return Erased(tenant=name, **counts, warnings=warnings)

    return router
