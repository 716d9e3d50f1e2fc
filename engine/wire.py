"""What the two clients send, and how they read the server's answers. It does no I/O itself."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from engine.errors import JobError, cancelled, invalid
from engine.jobs import Job, Status
from engine.requests.python_values import as_json
from stages.media.files import Content, LocalFile


class Listener:
    """Reads the lines of one job's events, and keeps the job's end."""

    def __init__(
        self,
        on_progress: Callable[[int, int], None] | None,
        on_queued: Callable[[int], None] | None = None,
    ) -> None:
        self._on_progress, self._on_queued = on_progress, on_queued
        self._name = ""
        self._job: Job | None = None

    def read(self, line: str) -> tuple[str, Any] | None:
        """Give an event to `tell`. That is apart, so that a callback's errors stay its own."""
        field, _, value = line.partition(": ")
        if field == "event":
            self._name = value
        elif field == "data" and self._name == "error":
            raise JobError.from_json(json.loads(value)["error"])
        elif field == "data" and self._name in ("succeeded", "failed", "cancelled"):
            self._job = Job.from_json(json.loads(value))
        elif field == "data":
            return self._name, json.loads(value)
        return None

    def tell(self, name: str, data: Any) -> None:
        if name == "progress" and self._on_progress:
            self._on_progress(data["step"], data["steps"] or data["step"])
        elif name == "queued" and self._on_queued and data["position"]:
            self._on_queued(data["position"])

    def result(self) -> Job:
        if self._job is None:
            raise JobError("unavailable", "the server went away before the job finished")
        if self._job.status is not Status.SUCCEEDED:
            raise self._job.error or cancelled()
        return self._job


def base_url(url: str) -> str:
    return f"{'' if '://' in url else 'http://'}{url.rstrip('/')}"


def settings(api_key: str | None, timeout: float) -> dict[str, Any]:
    """Give the keywords of an httpx client."""
    key = api_key or os.environ.get("TRIPTYCH_API_KEY", "").partition(",")[0]
    headers = {b"Authorization": b"Bearer " + key.encode()} if key else {}
    return {"headers": headers, "timeout": timeout, "limits": httpx.Limits(max_connections=None)}


def job_path(job_id: str) -> str:
    return f"/jobs/{quote(job_id, safe='')}"


def encoded(fields: dict[str, Any]) -> str:
    parts = []
    for name, value in as_json(fields).items():
        try:
            parts.append(f"{json.dumps(name)}: {json.dumps(value)}")
        except (TypeError, ValueError) as error:
            raise invalid(name, str(error)) from None
    return f"{{{', '.join(parts)}}}"


def content_of(file: bytes | str | os.PathLike[str]) -> Content:
    """Raise `OSError` for a file that is not there, before anything is sent."""
    if isinstance(file, bytes):
        return file
    (path := Path(file).expanduser()).open("rb").close()
    return LocalFile(str(path))


def upload_in(body: bytes) -> dict[str, str]:
    return {"upload": json.loads(body)["id"]}


def status_in(body: bytes) -> dict[str, Any]:
    status: dict[str, Any] = json.loads(body)
    if "workers" not in status:
        raise KeyError("workers")
    return status


def refusal(answer: httpx.Response, body: bytes) -> JobError:
    retry_after = int(answer.headers.get("retry-after", 0)) or None
    return JobError.from_json(json.loads(body)["error"], retry_after)


@contextmanager
def as_job_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise JobError("unavailable", f"cannot reach {url}: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise JobError("unavailable", f"{url} does not answer like a Triptych server") from error
