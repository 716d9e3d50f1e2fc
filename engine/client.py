"""A client for a server's HTTP API. It gives the same jobs and errors as an `Engine`."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self
from urllib.parse import quote

import httpx

from engine.errors import JobError, cancelled, invalid
from engine.jobs import Job, Output, Status
from engine.requests.python_values import as_json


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
        self.url = f"{'' if '://' in url else 'http://'}{url.rstrip('/')}"
        key = api_key or os.environ.get("TRIPTYCH_API_KEY", "").partition(",")[0]
        self._http = httpx.Client(
            headers={b"Authorization": b"Bearer " + key.encode()} if key else {},
            timeout=timeout,
            limits=httpx.Limits(max_connections=None),
        )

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
        body = {"prompt": prompt, **fields, "stream": True}
        return self._follow("POST", "/generate", body, on_progress, on_queued)

    def submit(self, prompt: str | None = None, **fields: Any) -> Job:
        """Queue a job that outlasts this program, and a restart of the server."""
        return self._job("POST", "/jobs", {"prompt": prompt, **fields})

    def wait(self, job_id: str, on_progress: Callable[[int, int], None] | None = None) -> Job:
        """Wait until a submitted job has succeeded, and give it with its outputs' data."""
        job = self._follow("GET", f"{_path(job_id)}/events", None, on_progress)
        return replace(job, outputs=tuple(map(self._downloaded, job.outputs)))

    def job(self, job_id: str) -> Job:
        """Give the job as it is now, without its outputs' data."""
        return self._job("GET", _path(job_id))

    def cancel(self, job_id: str) -> Job:
        return self._job("POST", f"{_path(job_id)}/cancel")

    def status(self) -> dict[str, Any]:
        with self._call("GET", "/status") as answer:
            status: dict[str, Any] = json.loads(answer.read())
            if "workers" not in status:
                raise KeyError("workers")
            return status

    def lora_digest(self, name: str, model: str | None = None) -> str | None:
        """Give the SHA-256 of the file that the LoRA's name stands for now."""
        path = f"/v1/models/{quote(model or 'default', safe='')}?lora={quote(name, safe='')}"
        with self._call("GET", path) as answer:
            digest: str | None = json.loads(answer.read()).get("lora_sha256")
            return digest

    def _job(self, method: str, path: str, body: Any = None) -> Job:
        with self._call(method, path, body) as answer:
            return Job.from_json(json.loads(answer.read()))

    def _downloaded(self, output: Output) -> Output:
        with self._call("GET", f"/files/{output.file}") as answer:
            return replace(output, data=answer.read())

    def _follow(
        self,
        method: str,
        path: str,
        body: Any,
        on_progress: Callable[[int, int], None] | None,
        on_queued: Callable[[int], None] | None = None,
    ) -> Job:
        for event in self._events(method, path, body):
            if isinstance(event, Job):
                if event.status is Status.SUCCEEDED:
                    return event
                raise event.error or cancelled()
            name, data = event
            if name == "progress" and on_progress:
                on_progress(data["step"], data["steps"] or data["step"])
            elif name == "queued" and on_queued and data["position"]:
                on_queued(data["position"])
        raise JobError("unavailable", "the server went away before the job finished")

    def _events(self, method: str, path: str, body: Any) -> Iterator[Job | tuple[str, Any]]:
        """Yield the events. The finished job comes last, when the connection is free again."""
        name, job = "", None
        with self._call(method, path, body) as answer:
            for line in answer.iter_lines():
                field, _, value = line.partition(": ")
                if field == "event":
                    name = value
                elif field == "data" and name == "error":
                    raise JobError.from_json(json.loads(value)["error"])
                elif field == "data" and name in ("succeeded", "failed", "cancelled"):
                    job = Job.from_json(json.loads(value))
                elif field == "data":
                    yield name, json.loads(value)
        if job:
            yield job

    @contextmanager
    def _call(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        content = None if body is None else _encoded(body)
        try:
            with self._http.stream(method, self.url + path, content=content) as answer:
                if not answer.is_success:
                    retry_after = int(answer.headers.get("retry-after", 0)) or None
                    raise JobError.from_json(json.loads(answer.read())["error"], retry_after)
                yield answer
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise JobError("unavailable", f"cannot reach {self.url}: {error}") from error
        except (ValueError, KeyError, TypeError) as error:
            problem = f"{self.url} does not answer like a Triptych server"
            raise JobError("unavailable", problem) from error


def _encoded(fields: dict[str, Any]) -> str:
    parts = []
    for name, value in as_json(fields).items():
        try:
            parts.append(f"{json.dumps(name)}: {json.dumps(value)}")
        except (TypeError, ValueError) as error:
            raise invalid(name, str(error)) from None
    return f"{{{', '.join(parts)}}}"


def _path(job_id: str) -> str:
    return f"/jobs/{quote(job_id, safe='')}"
