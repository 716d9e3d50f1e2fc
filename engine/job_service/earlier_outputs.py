"""Inputs that a request names as `{"job": id, "output": 0}`."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from dispatch.messages import JobId
from engine.errors import JobError, invalid
from engine.jobs import Job, Status
from engine.requests.reader import Uploaded
from engine.requests.request import Request, blaming_phase, inputs_in, with_inputs
from engine.store import JobStore
from stages.media.fields import Kind, kind_of
from stages.media.files import LocalFile

_TYPES = {Kind.PICTURE: ("image/",), Kind.VIDEO: ("video/",), Kind.SOUND: ("audio/", "video/")}


async def with_earlier_outputs(
    request: Request,
    tenant: str,
    find: Callable[[JobId], Awaitable[Job]],
    store: JobStore,
    max_bytes: int,
) -> tuple[Request, Uploaded]:
    """Put a copy in each named output's place, so that the job outlasts the earlier one.

    A picture's copy is base64. That of a video or a sound is an upload, which is given too.
    """
    fields = request.model_dump(exclude_defaults=True)
    copies: dict[tuple[str, int, Kind], Any] = {}
    uploaded, size = dict[str, LocalFile](), 0

    def key_of(field: str, named: Any) -> Any:
        is_output = isinstance(named, Mapping) and "job" in named
        return (named["job"], named["output"], kind_of(field)) if is_output else None

    async def copy(field: str, job: str, index: int, kind: Kind) -> Any:
        file = await _file_of(field, JobId(tenant, job), index, find, store)
        if kind is Kind.PICTURE:
            return await asyncio.to_thread(lambda: base64.b64encode(file.read()).decode())
        upload = await store.uploads.add(tenant, file, listed=False)
        uploaded.update(await store.uploads.files([upload.id]))
        return {"upload": upload.id}

    for number, field, named in inputs_in(fields):
        if key := key_of(field, named):
            with blaming_phase(number):
                try:
                    copies[key] = copies.get(key) or await copy(field, *key)
                except FileNotFoundError:
                    raise invalid(
                        field, f"the output of the job {key[0]!r} has been deleted"
                    ) from None
                if (size := size + len(copies[key])) > max_bytes:
                    most = f"{max_bytes >> 20} MB (--max-upload-mb)"
                    raise invalid(field, f"a request's pictures can have {most}")
    if not copies:
        return request, uploaded
    filled = with_inputs(fields, lambda field, named: copies.get(key_of(field, named), named))
    return Request.parse(filled, {}), uploaded


async def _file_of(
    field: str, job_id: JobId, index: int, find: Callable[[JobId], Awaitable[Job]], store: JobStore
) -> LocalFile:
    try:
        job = await find(job_id)
    except JobError:
        raise invalid(field, f"there is no job with the id {job_id.name!r}") from None
    if job.status is not Status.SUCCEEDED:
        raise invalid(field, f"the job {job.id!r} has no outputs, as it is {job.status}")
    if index >= len(job.outputs):
        raise invalid(field, f"the outputs of the job {job.id!r} are 0 to {len(job.outputs) - 1}")
    if not job.outputs[index].content_type.startswith(_TYPES[kind_of(field)]):
        raise invalid(field, f"the output of the job {job.id!r} is not a {kind_of(field)}")
    if not (file := await store.file(job.outputs[index].file)):
        raise FileNotFoundError
    return file
