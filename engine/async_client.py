"""The client for programs that use asyncio."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, Self
from urllib.parse import quote

import httpx

from engine import wire
from engine.errors import JobError
from engine.jobs import Job, Output
from engine.requests.python_values import large_inputs, with_uploads
from stages.media.files import PIECE_BYTES, opened


class AsyncClient:
    """It has the methods of `Client`, as coroutines. Cancelling `generate` cancels its job.

    async with AsyncClient("localhost:8000") as client:
        jobs = await asyncio.gather(*map(client.generate, prompts))
    """

    def __init__(
        self, url: str = "localhost:8000", api_key: str | None = None, timeout: float = 60
    ) -> None:
        self.url = wire.base_url(url)
        self._http = httpx.AsyncClient(**wire.settings(api_key, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def generate(
        self,
        prompt: str | None = None,
        *,
        on_progress: Callable[[int, int], None] | None = None,
        on_queued: Callable[[int], None] | None = None,
        **fields: Any,
    ) -> Job:
        listener = wire.Listener(on_progress, on_queued)
        async with self._uploading({"prompt": prompt, **fields, "stream": True}) as body:
            return await self._follow("POST", "/generate", body, listener)

    async def submit(self, prompt: str | None = None, **fields: Any) -> Job:
        async with self._uploading({"prompt": prompt, **fields}) as body:
            return await self._job("POST", "/jobs", body)

    async def upload(self, file: bytes | str | os.PathLike[str]) -> dict[str, str]:
        async def pieces() -> AsyncIterator[bytes]:
            with opened(content) as stream:
                while piece := await asyncio.to_thread(stream.read, PIECE_BYTES):
                    yield piece

        content = wire.content_of(file)
        async with self._call("POST", "/uploads", file=pieces()) as answer:
            return wire.upload_in(await answer.aread())

    async def delete_upload(self, upload: Mapping[str, str]) -> None:
        async with self._call("DELETE", f"/uploads/{quote(upload['upload'], safe='')}"):
            pass

    async def wait(self, job_id: str, on_progress: Callable[[int, int], None] | None = None) -> Job:
        path = f"{wire.job_path(job_id)}/events"
        job = await self._follow("GET", path, None, wire.Listener(on_progress))
        return replace(job, outputs=tuple([await self._downloaded(o) for o in job.outputs]))

    async def job(self, job_id: str) -> Job:
        return await self._job("GET", wire.job_path(job_id))

    async def cancel(self, job_id: str) -> Job:
        return await self._job("POST", f"{wire.job_path(job_id)}/cancel")

    async def status(self) -> dict[str, Any]:
        async with self._call("GET", "/status") as answer:
            return wire.status_in(await answer.aread())

    @asynccontextmanager
    async def _uploading(self, fields: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        uploads: dict[int, dict[str, str]] = {}
        try:
            for key, content in large_inputs(fields).items():
                uploads[key] = await self.upload(content)
            yield with_uploads(fields, uploads)
        finally:
            for upload in uploads.values():
                with suppress(JobError):
                    await self.delete_upload(upload)

    async def _job(self, method: str, path: str, body: Any = None) -> Job:
        async with self._call(method, path, body) as answer:
            return Job.from_json(json.loads(await answer.aread()))

    async def _downloaded(self, output: Output) -> Output:
        async with self._call("GET", f"/files/{output.file}") as answer:
            return replace(output, data=await answer.aread())

    async def _follow(self, method: str, path: str, body: Any, listener: wire.Listener) -> Job:
        async with aclosing(self._events(method, path, body, listener)) as events:
            async for event in events:
                listener.tell(*event)
        return listener.result()

    async def _events(
        self, method: str, path: str, body: Any, listener: wire.Listener
    ) -> AsyncGenerator[tuple[str, Any]]:
        async with self._call(method, path, body) as answer:
            async for line in answer.aiter_lines():
                if event := listener.read(line):
                    yield event

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: Any = None, file: AsyncIterator[bytes] | None = None
    ) -> AsyncIterator[httpx.Response]:
        content = file if body is None else await asyncio.to_thread(wire.encoded, body)
        with wire.as_job_errors(self.url):
            async with self._http.stream(method, self.url + path, content=content) as answer:
                if not answer.is_success:
                    raise wire.refusal(answer, await answer.aread())
                yield answer
