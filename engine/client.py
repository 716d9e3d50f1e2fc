"""A client for a server's HTTP API. It gives the same jobs and errors as an `Engine`."""

import json
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import httpx

from engine import wire
from engine.errors import JobError
from engine.jobs import Job, Output
from engine.requests.python_values import large_inputs, with_uploads
from stages.media.files import opened


class Client:
    """Any thread may use it. It raises `JobError`, as `unavailable` if the server is away.

        with Client("localhost:8000") as client:
            client.generate("a lighthouse", seed=7).outputs[0].image.save("out.png")

    Without an `api_key`, it sends the first of `TRIPTYCH_API_KEY`.
    """

    def __init__(
        self, url: str = "localhost:8000", api_key: str | None = None, timeout: float = 60
    ) -> None:
        """`timeout` is how many seconds the server may stay silent.

        It does not limit a job, because the server keeps sending while a job waits or runs.
        """
        self.url = wire.base_url(url)
        self._http = httpx.Client(**wire.settings(api_key, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def generate(
        self,
        prompt: str | None = None,
        *,
        on_progress: Callable[[int, int], None] | None = None,
        on_queued: Callable[[int], None] | None = None,
        **fields: Any,
    ) -> Job:
        """Run a job with the fields of `POST /generate`. Interrupting the call cancels the job."""
        with self._uploading({"prompt": prompt, **fields, "stream": True}) as body:
            return self._follow("POST", "/generate", body, wire.Listener(on_progress, on_queued))

    def submit(self, prompt: str | None = None, **fields: Any) -> Job:
        """Queue a job that outlasts this program, and a restart of the server."""
        with self._uploading({"prompt": prompt, **fields}) as body:
            return self._job("POST", "/jobs", body)

    def upload(self, file: bytes | str | os.PathLike[str]) -> dict[str, str]:
        """Send a file once. The result can be any picture, video or sound of later jobs."""
        with (
            opened(wire.content_of(file)) as stream,
            self._call("POST", "/uploads", file=stream) as answer,
        ):
            return wire.upload_in(answer.read())

    def delete_upload(self, upload: Mapping[str, str]) -> None:
        with self._call("DELETE", f"/uploads/{quote(upload['upload'], safe='')}"):
            pass

    def wait(self, job_id: str, on_progress: Callable[[int, int], None] | None = None) -> Job:
        """Wait until a submitted job has succeeded, and give it with its outputs' data."""
        job = self._follow(
            "GET", f"{wire.job_path(job_id)}/events", None, wire.Listener(on_progress)
        )
        return replace(job, outputs=tuple(map(self._downloaded, job.outputs)))

    def job(self, job_id: str) -> Job:
        """Give the job as it is now, without its outputs' data."""
        return self._job("GET", wire.job_path(job_id))

    def cancel(self, job_id: str) -> Job:
        return self._job("POST", f"{wire.job_path(job_id)}/cancel")

    def status(self) -> dict[str, Any]:
        with self._call("GET", "/status") as answer:
            return wire.status_in(answer.read())

    def lora_digest(self, name: str, model: str | None = None) -> str | None:
        """Give the SHA-256 of the file that the LoRA's name stands for now."""
        path = f"/v1/models/{quote(model or 'default', safe='')}?lora={quote(name, safe='')}"
        with self._call("GET", path) as answer:
            digest: str | None = json.loads(answer.read()).get("lora_sha256")
            return digest

    @contextmanager
    def _uploading(self, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Upload the large inputs. The server keeps them only as long as their job needs them."""
        uploads: dict[int, dict[str, str]] = {}
        try:
            for key, content in large_inputs(fields).items():
                uploads[key] = self.upload(content)
            yield with_uploads(fields, uploads)
        finally:
            for upload in uploads.values():
                with suppress(JobError):
                    self.delete_upload(upload)

    def _job(self, method: str, path: str, body: Any = None) -> Job:
        with self._call(method, path, body) as answer:
            return Job.from_json(json.loads(answer.read()))

    def _downloaded(self, output: Output) -> Output:
        with self._call("GET", f"/files/{output.file}") as answer:
            return replace(output, data=answer.read())

    def _follow(self, method: str, path: str, body: Any, listener: wire.Listener) -> Job:
        with closing(self._events(method, path, body, listener)) as events:
            for event in events:
                listener.tell(*event)
        return listener.result()

    def _events(
        self, method: str, path: str, body: Any, listener: wire.Listener
    ) -> Generator[tuple[str, Any]]:
        with self._call(method, path, body) as answer:
            yield from filter(None, map(listener.read, answer.iter_lines()))

    @contextmanager
    def _call(
        self, method: str, path: str, body: Any = None, file: BinaryIO | None = None
    ) -> Iterator[httpx.Response]:
        content = file if body is None else wire.encoded(body)
        with (
            wire.as_job_errors(self.url),
            self._http.stream(method, self.url + path, content=content) as answer,
        ):
            if not answer.is_success:
                raise wire.refusal(answer, answer.read())
            yield answer
