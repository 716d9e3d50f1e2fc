"""The routes that take a large file once, for jobs to name."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from engine.config.front_end import FrontEndConfig
from engine.errors import JobError, invalid
from engine.http.bodies import pieces_of
from engine.requests.request import UPLOAD_ID
from engine.service import Service
from engine.store.uploads import StoredUpload
from stages.media.files import LocalFile

_BODY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
TAKES_A_FILE = {"requestBody": {"required": True, "content": _BODY}}


class UploadSchema(BaseModel):
    id: str = Field(description='a request names it as {"upload": id}')
    bytes: int
    created_at: float
    expires_at: float = Field(description="each job that names it puts this off")


class UploadDeleted(BaseModel):
    id: str
    deleted: Literal[True]


def upload_routes(service: Service, config: FrontEndConfig) -> APIRouter:
    router, jobs = APIRouter(), service.job_service

    def described(upload: StoredUpload) -> UploadSchema:
        times = {"created_at": upload.created_at, "expires_at": upload.used_at + config.keep[0]}
        return UploadSchema(id=upload.id, bytes=upload.bytes, **times)

    async def find(request: Request, id: str) -> StoredUpload:
        tenant = request.state.tenant.name
        if not (upload := UPLOAD_ID.fullmatch(id) and await jobs.store.uploads.get(tenant, id)):
            raise JobError("not_found", "there is no upload with this id")
        return upload

    @router.post("/uploads", openapi_extra=TAKES_A_FILE)
    async def upload(request: Request) -> UploadSchema:
        """The body is one file. Only this key's tenant can use it, and it is checked when used."""
        file = await receive_file(request, service, config.max_file_mb, "--max-file-mb")
        return described(await jobs.keep_upload(request.state.tenant.name, file))

    @router.get("/uploads/{id}")
    async def read_upload(request: Request, id: str) -> UploadSchema:
        return described(await find(request, id))

    @router.delete("/uploads/{id}")
    async def delete_upload(request: Request, id: str) -> UploadDeleted:
        """The jobs that have been accepted with it still run."""
        await jobs.store.uploads.delete((await find(request, id)).id)
        return UploadDeleted(id=id, deleted=True)

    return router


async def receive_file(request: Request, service: Service, max_mb: int, flag: str) -> LocalFile:
    """Write the body to a temporary file as it arrives."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise invalid(None, "the body must be the file itself, as in `curl --data-binary @FILE`")
    jobs = service.job_service
    jobs.live.require_accepting()
    file, size = await jobs.store.new_spool(), 0
    async for piece in pieces_of(request, max_mb, flag):
        await jobs.store.spool(file, size, piece)
        size += len(piece)
    if not size:
        raise invalid(None, "the file is empty")
    return file
