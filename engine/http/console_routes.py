"""The console's files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

_FOLDER = Path(__file__).parents[1] / "console"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "media-src 'self' blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def console_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {file.name: file for file in _FOLDER.iterdir() if file.suffix in _TYPES}

    @router.get("/console/{name}")
    def part(name: str) -> Response:
        if not (file := files.get(name)):
            raise HTTPException(404)
        return Response(file.read_bytes(), 200, _HEADERS, _TYPES[file.suffix])

    @router.get("/")
    def page() -> Response:
        return part("index.html")

    return router
