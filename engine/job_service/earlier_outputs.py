"""Pictures that a request names as `{"job": id, "output": 0}`."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from dispatch.messages import JobId
from engine.errors import JobError, invalid
from engine.jobs import Job, Status
from engine.requests.request import Request, blaming_phase, pictures_in, with_pictures
from engine.store import JobStore


async def with_earlier_outputs(
    request: Request,
    tenant: str,
    find: Callable[[JobId], Awaitable[Job]],
    store: JobStore,
    max_bytes: int,
) -> Request:
    """Put each named output's file in its place, so that the job outlasts the earlier one."""
    fields = request.model_dump(exclude_defaults=True)
    texts: dict[tuple[str, int], str] = {}
    size = 0
    for number, field, picture in pictures_in(fields):
        if not isinstance(picture, Mapping):
            continue
        key = picture["job"], picture["output"]
        with blaming_phase(number):
            if key not in texts:
                texts[key] = await _as_base64(field, JobId(tenant, key[0]), key[1], find, store)
            if (size := size + len(texts[key])) > max_bytes:
                problem = f"a request's pictures can have {max_bytes >> 20} MB (--max-upload-mb)"
                raise invalid(field, problem)

    def filled(_: str, picture: Any) -> Any:
        return texts[picture["job"], picture["output"]] if isinstance(picture, Mapping) else picture

    return Request.parse(with_pictures(fields, filled), {})


async def _as_base64(
    field: str, job_id: JobId, index: int, find: Callable[[JobId], Awaitable[Job]], store: JobStore
) -> str:
    try:
        job = await find(job_id)
    except JobError:
        raise invalid(field, f"there is no job with the id {job_id.name!r}") from None
    if job.status is not Status.SUCCEEDED:
        raise invalid(field, f"the job {job.id!r} has no outputs, as it is {job.status}")
    if index >= len(job.outputs):
        raise invalid(field, f"the outputs of the job {job.id!r} are 0 to {len(job.outputs) - 1}")
    if not job.outputs[index].content_type.startswith("image/"):
        raise invalid(field, f"the output of the job {job.id!r} is not a picture")
    try:
        if file := await store.file(job.outputs[index].file):
            return await asyncio.to_thread(
                lambda: base64.b64encode(Path(file).read_bytes()).decode()
            )
    except FileNotFoundError:
        pass
    raise invalid(field, f"the output of the job {job.id!r} has been deleted")
