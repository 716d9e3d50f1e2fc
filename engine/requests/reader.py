"""Reading a request's files. They are measured first, and tried before the job is accepted."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image, UnidentifiedImageError

from engine.config.model import ModelSettings
from engine.errors import JobError, invalid
from engine.requests.request import INCOMING, INPUT_FIELDS, PhaseRequest, Request, listed
from stages.errors import one_line
from stages.media.clips import SOUND_FORMATS, VIDEO_FORMATS, Clip, Limits, Recording, Unusable
from stages.media.fields import FURTHER_INPUTS, Kind, kind_of
from stages.media.files import Content, LocalFile, SentFile
from stages.media.uploads import FORMATS, Upload, measure

_TO_COME = Upload(b"", 0, 0)

Uploaded = Mapping[str, LocalFile]
"""These are the files that a request names as `{"upload": id}`, by id."""


@dataclass(frozen=True)
class Inputs:
    images: tuple[Upload, ...] = ()
    mask: Upload | None = None
    controls: tuple[Upload, ...] = ()
    prompts: tuple[Upload, ...] = ()
    """These are for IP-Adapters."""
    further: Mapping[str, SentFile] = field(default_factory=dict)
    """These are the last image, the videos and the sounds, by their fields."""
    follows: bool = False
    """The first image is the result of the phase before."""

    @property
    def clip(self) -> Clip | None:
        """Give the video that the output follows in its size and its frames."""
        return next((file for file in self.further.values() if isinstance(file, Clip)), None)

    def after(self, result: Upload) -> "Inputs":
        """Put the result of the phase before where it was to come."""
        images, controls = (
            tuple(result if upload is _TO_COME else upload for upload in uploads)
            for uploads in (self.images, self.controls)
        )
        return replace(self, images=images, controls=controls, follows=True)


class InputReader:
    """Reads the files of one job's phases, each only once, and the pictures within one limit."""

    def __init__(self, config: ModelSettings, uploaded: Uploaded | None = None) -> None:
        self._limit, self._pixels = config.max_input_pixels, 0
        self._limits = Limits(config.max_input_seconds, config.max_pixels)
        self._uploaded = uploaded or {}
        self._known: dict[tuple[str, Any], Any] = {}

    def read(self, request: Request) -> Inputs:
        """Raise `JobError` for a bad file. This blocks for as long as decoding pictures takes."""
        keys = {name: [*map(_key, listed(getattr(request, name)) or ())] for name in INPUT_FIELDS}
        if isinstance(request, PhaseRequest):
            self._known |= {(name, INCOMING): _TO_COME for name in ("image", "control_image")}
        new = [(name, key) for name in keys for key in keys[name] if (name, key) not in self._known]
        files = [(name, key, self._content(name, key)) for name, key in new]
        for name, _, data in files:
            if kind_of(name) is Kind.PICTURE:
                with _blaming_picture(name, self._limit):
                    self._pixels += measure(data)
                if self._pixels > self._limit:
                    raise _too_many_pixels(name, self._limit)
        for name, key, data in files:
            self._known[name, key] = self._read(name, data)
        read = {name: tuple(self._known[name, key] for key in keys[name]) for name in keys}
        mask, prompts = next(iter(read["mask_image"]), None), read["ip_adapter_image"]
        further = {name: file for name in FURTHER_INPUTS for file in read[name]}
        return Inputs(read["image"], mask, read["control_image"], prompts, further)

    def _content(self, name: str, key: Any) -> Content:
        if not isinstance(key, tuple):
            return decode_base64(name, key)
        if not (file := self._uploaded.get(key[0] or "")):
            problem = "there is no upload with this id; it may have expired, or been deleted"
            raise invalid(name, problem if key[0] else "must be base64 or a data URL here")
        return file

    def _read(self, name: str, data: Content) -> SentFile:
        if (kind := kind_of(name)) is Kind.PICTURE:
            with _blaming_picture(name, self._limit):
                return Upload.read(data, is_mask=name == "mask_image")
        cls, formats = (Clip, VIDEO_FORMATS) if kind is Kind.VIDEO else (Recording, SOUND_FORMATS)
        try:
            return cls.read(data, self._limits)
        except Unusable as error:
            raise invalid(name, str(error)) from None
        except Exception as error:  # FFmpeg has the same errors for unknown files and damaged ones.
            problem = getattr(error, "strerror", None) or one_line(error)
            known = f"{', '.join(formats[:-1])} or {formats[-1]}"
            raise invalid(name, f"is damaged, or is not a {kind} in {known}: {problem}") from None


def decode_base64(field: str, text: str) -> bytes:
    """Decode base64 in either alphabet, wrapped or not, padded or not, bare or in a data URL."""
    if header := re.match(r"\s*data:[^,]{0,200}(?:,[^,]{0,100};base64)?,", text, re.IGNORECASE):
        text = text[header.end() :]
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        problem = "must be base64 or a data URL; paths are never read, nor URLs fetched"
        raise invalid(field, problem) from None


def _key(given: Any) -> Any:
    return (given.get("upload"),) if isinstance(given, Mapping) else given


@contextmanager
def _blaming_picture(field: str, limit: int) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise _too_many_pixels(field, limit) from None
    except UnidentifiedImageError:
        raise invalid(field, f"must be a picture in one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Each decoder raises errors of its own kinds.
        raise invalid(field, f"the picture is damaged: {error}") from None


def _too_many_pixels(field: str, limit: int) -> JobError:
    problem = f"a request's pictures can have at most {limit} pixels in all (--max-input-pixels)"
    return invalid(field, problem)
