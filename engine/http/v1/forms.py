"""Reading a body as a JSON object, whether it was sent as JSON or as a form."""

import asyncio
import base64
import contextlib
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection
from typing import Any

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser

from engine.errors import JobError, invalid
from engine.http.bodies import parse_json, read_body

_Keys = tuple[str, ...]
"""`lora[][name]` is ("lora", "", "name")."""

_NAME = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){1,6})")
_UNTYPED = ("pipeline_args", "diffusers_kwargs", "scheduler")
"""No schema says what is inside these fields, so a value that is valid JSON is read as JSON."""
_STRUCTURED = (*_UNTYPED, "lora", "controlnet", "ip_adapter", "then", "metadata", "extra_body")
_NULLS = ("", "null", "None", "undefined")


async def read_fields(request: Request, max_mb: int, pictures: Collection[str]) -> dict[str, Any]:
    """Read the body. Files that are sent under the names in `pictures` become base64."""
    body = await read_body(request, max_mb)
    form = await _parse_form(request, body)
    if form is None:
        fields = parse_json(body)
        if not isinstance(fields, dict):
            raise invalid(None, "the request must be a JSON object")
        return fields

    parts: dict[str, list[tuple[_Keys, Any]]] = defaultdict(list)
    try:
        for name, part in form.multi_items():
            nested = _NAME.fullmatch(name)
            keys = (nested[1], *nested[2][1:-1].split("][")) if nested else (name,)
            is_picture = keys[0] in pictures
            text = part if isinstance(part, str) else await _text(keys[0], part, is_picture)
            if (value := _value(keys, text, is_picture)) is not None:
                parts[keys[0]].append((keys[1:], value))
    finally:
        await form.close()
    return {name: _nest(name, found) for name, found in parts.items()}


async def _parse_form(request: Request, body: bytearray) -> FormData | None:
    async def chunks() -> AsyncGenerator[bytes]:
        for start in range(0, len(body), 2**20):
            yield bytes(body[start : start + 2**20])
            await asyncio.sleep(0)  # The coordinator shares this event loop.
        # A request's own stream ends like this. Some Starlette versions drop a field without it.
        yield b""

    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if kind == "multipart/form-data":
            return await MultiPartParser(request.headers, chunks(), max_part_size=len(body)).parse()
        # `curl -d` gives this content type to JSON too, so the body itself is checked.
        if kind == "application/x-www-form-urlencoded" and re.match(rb"[\w%.\[\]-]+=", body):
            return await FormParser(request.headers, chunks(), max_part_size=len(body)).parse()
    except MultiPartException as error:
        raise invalid(None, f"the body is not a valid form: {error.message}") from None
    return None


async def _text(field: str, file: UploadFile, is_picture: bool) -> str:
    data = await file.read()
    # A browser sends an unused file input as an empty file without a name, which is no error.
    if is_picture and not data and file.filename:
        raise invalid(field, "the file is empty")
    return base64.b64encode(data).decode() if is_picture else data.decode("utf-8-sig", "replace")


def _value(keys: _Keys, text: str, is_picture: bool) -> Any:
    """Text stays text where the field will convert it, so that a prompt can be "123"."""
    if re.fullmatch(r"(negative_)?prompt(_\d)?", keys[-1]):
        return text
    if len(keys) > 1 and keys[0] in _UNTYPED:
        with contextlib.suppress(JobError):
            return parse_json(text.encode())
    if len(keys) > 1 and not is_picture:
        return text
    if (is_picture or keys[0] in _STRUCTURED) and text.lstrip()[:1] in ("{", "["):
        return parse_json(text.encode(), keys[0])
    return None if text in _NULLS else text


def _nest(field: str, parts: list[tuple[_Keys, Any]]) -> Any:
    """Build the lists and objects that `a[b]`, `a[]`, `a[0]` and repeated names stand for."""
    if not any(keys for keys, _ in parts):
        return parts[0][1] if len(parts) == 1 else [value for _, value in parts]
    groups: dict[str, list[tuple[_Keys, Any]]] = defaultdict(list)
    for keys, value in parts:
        groups[keys[0] if keys else ""].append((keys[1:], value))
    if "" not in groups:
        nested = {key: _nest(field, group) for key, group in groups.items()}
        if all(re.fullmatch(r"[0-9]{1,4}", key) for key in nested):
            return [nested[key] for key in sorted(nested, key=int)]
        return nested

    # The openai package sends a list of objects column by column.
    columns: dict[_Keys, list[Any]] = defaultdict(list)
    for keys, value in groups[""]:
        columns[keys].append(value)
    if len(groups) > 1 or len({len(column) for column in columns.values()}) > 1:
        raise invalid(field[:100], "a form cannot say which item has which key; send JSON text")
    rows = zip(*columns.values(), strict=True)
    return [_nest(field, list(zip(columns, row, strict=True))) for row in rows]
