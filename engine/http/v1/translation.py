"""From the fields that other servers' clients send to a `Request`, and errors back again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from fastapi import Request as HttpRequest

from engine.config.front_end import FrontEndConfig
from engine.errors import JobError, invalid
from engine.http.exchange import traced
from engine.http.v1.forms import read_fields
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.request import INPUT_FIELDS, UPLOAD_ID, Request
from engine.validation import suggest

ALIASES = {
    "images": "image",
    "input_reference": "image",
    "image_reference": "image",
    "reference_url": "image",
    "mask": "mask_image",
    "last_frame": "last_image",
    "video_reference": "video",
    "audio_reference": "audio",
    "partial_images": "previews",
    "num_outputs_per_prompt": "n",
    "num_images_per_prompt": "n",
    "num_videos_per_prompt": "n",
}
MAX_WARNINGS = 20
MAX_FIELDS = 10_000

_PICTURES = {*INPUT_FIELDS, *(name for name in ALIASES if ALIASES[name] in INPUT_FIELDS)}

SCHEMAS: dict[str, dict[str, Any]] = {
    "diffusers_kwargs": {"type": "object", "description": "as pipeline_args"},
    "extra_body": {"type": "object", "description": "more of these fields"},
}


class Translation:
    """One request's fields, renamed to ours, with the warnings that this caused.

    A route takes out its own fields with `pop`, adds what follows from them, and then calls
    `parse`.
    """

    def __init__(self, sent: Mapping[str, Any]) -> None:
        self.fields: dict[str, Any] = {}
        self.warnings: list[str] = []
        self._names: dict[str, str] = {}
        """What the client called each field."""
        sent = dict(sent)
        sent |= _object(sent, "extra_body")
        keywords = _object(sent, "diffusers_kwargs")
        arguments = _object(sent, "pipeline_args")
        if len(sent) + len(keywords) > MAX_FIELDS:
            raise invalid(None, f"the request has more than {MAX_FIELDS} fields")
        for name, value in sent.items():
            self.set(ALIASES.get(name, name), value, name)
        for key, value in keywords.items():
            if (field := ALIASES.get(key, key)) in Request.model_fields:
                self.set(field, value, f"diffusers_kwargs.{key}")
            else:
                arguments[key] = value
                self._names[f"pipeline_args.{key[:100]}"] = f"diffusers_kwargs.{key[:100]}"
        if arguments:
            self.set("pipeline_args", arguments, "diffusers_kwargs" if keywords else None)

    @classmethod
    async def read(cls, request: HttpRequest, config: FrontEndConfig) -> Self:
        return cls(traced(await read_fields(request, config.max_body_mb, _PICTURES), request))

    def set(self, field: str, value: Any, sent_as: str | None = None) -> None:
        if value is None or (field, value) == ("model", ""):
            return
        name = sent_as or field
        if field in INPUT_FIELDS:
            value = _unwrapped(name, value)
        if field in self.fields and self.fields[field] != value:
            self.warnings.append(f"{self._names[field]}: ignored, since {name} is given too")
        self.fields[field], self._names[field] = value, name

    def move(self, field: str, to: str) -> None:
        self.set(to, self.pop(field), self._names[field])

    def rename(self, param: str, sent_as: str) -> None:
        """Have an error about `param` name the client's field."""
        self._names[param] = sent_as

    def pop(self, field: str) -> Any:
        return self.fields.pop(field, None)

    def ignore(self, field: str, reason: str) -> None:
        if self.pop(field):
            self.warnings.append(f"{self._names[field]}: ignored, {reason}")

    def parse(
        self, defaults: Mapping[str, Any], catalog: Catalog[ListedModel] | None = None
    ) -> Request:
        """The `catalog` has the defaults of further phases' models."""
        unknown = [name for name in self.fields if name not in Request.model_fields]
        for name in unknown[:MAX_WARNINGS]:
            hint = suggest(name, Request.model_fields)
            self.warnings.append(f"{name[:100]}: ignored, as this server has no such field{hint}")
        if len(unknown) > MAX_WARNINGS:
            self.warnings.append(f"{len(unknown) - MAX_WARNINGS} more fields were ignored")
        # Unknown fields are dropped. They can be large, and this object lives while the client
        # waits.
        self.fields = {k: v for k, v in self.fields.items() if k in Request.model_fields}
        with self.in_clients_words():
            return (catalog or Request).parse(self.fields, defaults)

    def reword(self, error: JobError) -> JobError:
        param = error.param or ""
        name = self._names.get(param) or self._names.get(f"pipeline_args.{param}")
        if name is None:
            return error
        problem = error.message.removeprefix(f"{param}: ")
        return JobError(error.code, f"{name}: {problem}", name, error.retry_after)

    @contextmanager
    def in_clients_words(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            raise self.reword(error) from None


def _object(sent: dict[str, Any], name: str) -> dict[str, Any]:
    value = sent.pop(name, None)
    if not isinstance(value, dict | None):
        raise invalid(name, "must be a JSON object")
    return dict(value or {})


def _unwrapped(name: str, value: Any) -> Any:
    """Unwrap a file that is written as OpenAI's `{"image_url": ...}` or `{"file_id": ...}`."""

    def unwrap(item: Any) -> Any:
        if not isinstance(item, dict) or item.keys() & {"job", "upload"}:
            return item
        if isinstance(file := item.get("file_id"), str) and UPLOAD_ID.fullmatch(file):
            return {"upload": file}
        url = next(filter(None, map(item.get, ("image_url", "video_url", "audio_url"))), None)
        if url is None:
            raise invalid(name, "needs a data URL as image_url, or an id from /uploads as file_id")
        return url.get("url", url) if isinstance(url, dict) else url

    return [unwrap(item) for item in value] if isinstance(value, list) else unwrap(value)
