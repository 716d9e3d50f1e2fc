"""A request as users write it, with the checks that need no model."""

import json
import re
import secrets
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, field_validator

from engine.errors import invalid
from engine.validation import refuse_unknown, validated

MAX_TEXT = 10_000
MAX_TRACEPARENT = 200
JOB_ID = re.compile(r"[\w.:@=+~-]{1,200}", re.ASCII)
MAX_JSON_BYTES = {"metadata": 4096, "pipeline_args": 65536, "scheduler": 4096}
PICTURE_FIELDS = ("image", "mask_image", "control_image")
_NOT_SETTINGS = {
    *PICTURE_FIELDS,
    *("size", "previews", "request_id", "priority", "metadata", "lease_seconds"),
    *("webhook_url", "stream", "traceparent"),
}

_SIDE = r"([1-9][0-9]*) ?(?:px|pixels)?"
# A comma after a single digit separates thousands, as in "1,280", and not the two sides.
_SIZE = re.compile(rf"{_SIDE}(?: ?(?:[x\u00d7\u0445*]|by|(?<=\d\d),) ?{_SIDE})?")


class Choice(BaseModel):
    """A LoRA or a ControlNet, by the name that the server knows it under."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=200)
    scale: float = Field(1, ge=-100, le=100)
    target: str | None = Field(None, max_length=200, description="the only component to change")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return {"name": value} if isinstance(value, str) else value
        if isinstance(value.get("scale"), bool):
            raise ValueError("scale cannot be true or false")
        return {key: item for key, item in value.items() if item is not None}


def _listed(value: Any) -> Any:
    """Turn a single item into a list, and an empty list into None."""
    if isinstance(value, list | tuple):
        return list(value) or None
    return None if value is None else [value]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


_Pictures = Annotated[
    Annotated[list[str], Field(max_length=16)] | None,
    BeforeValidator(_listed, json_schema_input_type=str | list[str] | None),
]
_Choices = Annotated[
    Annotated[list[Choice], Field(max_length=8)] | None,
    BeforeValidator(_listed, json_schema_input_type=str | Choice | list[str | Choice] | None),
]
_Scheduler = Annotated[
    dict[str, JsonValue] | None,
    BeforeValidator(_named, json_schema_input_type=str | dict[str, Any] | None),
]


class Request(BaseModel):
    """A field that is left out or null takes the pipeline's own default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        json_schema_extra={"examples": [{"prompt": "a red circle on a blue background"}]},
    )

    prompt: str | None = Field(None, max_length=MAX_TEXT, description="if the model takes one")
    class_label: int | None = Field(None, ge=0, description="for a class-conditional model")
    model: str | None = Field(None, max_length=1000)
    negative_prompt: str | None = Field(None, max_length=MAX_TEXT)
    num_inference_steps: int | None = Field(None, ge=1)
    guidance_scale: float | None = Field(None, ge=-100, le=100)
    guidance_scale_2: float | None = Field(None, ge=-100, le=100, description="for transformer_2")
    true_cfg_scale: float | None = Field(None, ge=-100, le=100)
    max_sequence_length: int | None = Field(None, ge=1, le=4096)
    strength: float | None = Field(None, ge=0, le=1)
    clip_skip: int | None = Field(None, ge=0, le=64)
    num_frames: int | None = Field(None, ge=1)
    width: int | None = Field(None, ge=1)
    height: int | None = Field(None, ge=1)
    size: str | None = Field(None, max_length=40, description='"1024x768", or "auto"')
    seed: int | None = Field(None, ge=0, lt=2**63, description="output i uses seed + i")
    n: int = Field(1, ge=1, le=16)
    generator_device: Literal["cpu", "cuda"] | None = Field(None, description="draws the noise")

    image: _Pictures = Field(None, repr=False, description="base64 or data URLs")
    mask_image: str | None = Field(None, repr=False, description="white is repainted")
    keep_unmasked: bool = Field(False, description="paste the image back outside the mask")
    control_image: _Pictures = Field(None, repr=False, description="one for each ControlNet")
    lora: _Choices = None
    controlnet: _Choices = None
    scheduler: _Scheduler = Field(None, description='a name, or {"name", ...options}')
    flow_shift: float | None = Field(None, ge=0.01, le=100, description="the scheduler's shift")

    output_format: Literal["png", "jpeg", "webp", "mp4"] | None = Field(
        None, description="without it png, or mp4 from a video model"
    )
    fps: int | float | None = Field(None, ge=1, le=240)
    previews: int = Field(0, ge=0, le=8, description="how many `preview` events of each output")
    pipeline_args: dict[str, JsonValue] = Field(
        {}, description="further keywords of the pipeline's __call__"
    )
    request_id: str | None = Field(None, max_length=200, description="the job's id")
    priority: int = Field(0, ge=-1000, le=1000, description="higher runs first")
    metadata: dict[str, JsonValue] | None = Field(None, description="comes back with the job")

    lease_seconds: float | None = Field(
        None, gt=0, description="fail unless /keepalive is called this often while it waits"
    )
    webhook_url: str | None = Field(None, max_length=2000, description="gets the finished job")
    stream: bool = Field(False, description="answer /generate with the job's events")
    traceparent: str | None = Field(None, max_length=MAX_TRACEPARENT, description="as the header")

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name not in ("stream", "keep_unmasked"):
            raise ValueError("cannot be true or false")
        return value

    @field_validator("request_id")
    @classmethod
    def _fits_a_url(cls, name: str | None) -> str | None:
        if name is not None and not (JOB_ID.fullmatch(name) and name.strip(".")):
            raise ValueError("must be made of letters, digits and _ . : @ = + ~ -")
        return name

    @field_validator("size", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        """Accept numbers too: a form's `1024` is one by now, and Python code says `(1024, 768)`."""
        sides = value if isinstance(value, list | tuple) and len(value) == 2 else [value]
        return "x".join(map(str, sides)) if all(type(side) is int for side in sides) else value

    @field_validator("scheduler")
    @classmethod
    def _has_a_name(cls, value: dict[str, JsonValue] | None) -> Any:
        if value is not None and not isinstance(value.get("name"), str):
            raise ValueError('must be a class name, or an object with that as "name"')
        return value

    @field_validator("output_format", "generator_device", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return value.lower().replace("jpg", "jpeg") if isinstance(value, str) else value

    @field_validator(*MAX_JSON_BYTES, mode="before")
    @classmethod
    def _small(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Check the size before pydantic walks the value, which takes far longer for each byte."""
        size, limit = 0, MAX_JSON_BYTES[str(info.field_name)]
        encoder = json.JSONEncoder(skipkeys=True, ensure_ascii=False, allow_nan=False, default=str)
        try:
            for piece in encoder.iterencode(value):
                if (size := size + len(piece[: limit + 1].encode())) > limit:
                    raise ValueError(f"must be at most {limit} bytes as JSON")
        except RecursionError:
            raise ValueError("is nested too deeply") from None
        return value

    @classmethod
    def parse(cls, fields: Any, defaults: Mapping[str, Any]) -> "Request":
        if not isinstance(fields, Mapping):
            raise invalid(None, "the request must be a JSON object")
        refuse_unknown((*fields, *defaults), cls)
        given = {name: value for name, value in fields.items() if value is not None}
        # A default size gives way to a request's own, in whichever form either is written.
        overridden = {"width", "height"} if "size" in given else set()
        if "size" in defaults and given.keys() & {"width", "height"}:
            overridden = {"size"}
        kept = {name: value for name, value in defaults.items() if name not in overridden}
        return validated(cls, kept | given)

    def settled(self) -> "Request":
        """Give a copy that has an id and a seed, and `size` spelled out as width and height."""
        drawn = {"request_id": secrets.token_hex(16), "seed": secrets.randbits(31)}
        missing = {name: value for name, value in drawn.items() if getattr(self, name) is None}
        width, height = self._sides()
        return self.model_copy(update={**missing, "width": width, "height": height})

    def _sides(self) -> tuple[int | None, int | None]:
        """Give the width and the height, from their own fields or from `size`."""
        size = " ".join(unicodedata.normalize("NFKC", self.size or "").lower().split())
        if size in ("", "auto"):
            return self.width, self.height
        sides = _SIZE.fullmatch(size)
        if not sides:
            raise invalid("size", 'must be like "1024x768", or "auto"')
        width, height = int(sides[1]), int(sides[2] or sides[1])
        if self.width not in (None, width) or self.height not in (None, height):
            raise invalid("size", "disagrees with width and height; give one or the other")
        return width, height


def settings_of(fields: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Give the fields of a settled request that decide its outputs, apart from its pictures."""
    return {k: v for k, v in fields.items() if k not in _NOT_SETTINGS} | {"model": model}
