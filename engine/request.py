"""A request as users write it, checked as far as that needs no model."""

import difflib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from engine.errors import invalid

MAX_TEXT = 10_000
JOB_ID = re.compile(r"[\w.:@=+~-]{1,200}", re.ASCII)
MAX_JSON_BYTES = {"metadata": 4096, "pipeline_args": 65536}


class Request(BaseModel):
    """A field that is left out or null takes the pipeline's own default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        json_schema_extra={"examples": [{"prompt": "a red circle on a blue background"}]},
    )

    prompt: str = Field(max_length=MAX_TEXT)
    model: str | None = Field(None, max_length=1000)
    negative_prompt: str | None = Field(None, max_length=MAX_TEXT)
    num_inference_steps: int | None = Field(None, ge=1)
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    max_sequence_length: int | None = Field(None, ge=1, le=4096)
    strength: float | None = Field(None, ge=0, le=1)
    num_frames: int | None = Field(None, ge=1)
    width: int | None = Field(None, ge=1)
    height: int | None = Field(None, ge=1)
    size: str | None = Field(None, max_length=40, description='"1024x768", or "auto"')
    seed: int | None = Field(None, ge=0, lt=2**63, description="output i uses seed + i")
    n: int = Field(1, ge=1, le=16)
    output_format: Literal["png", "jpeg", "webp"] = "png"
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

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name != "stream":
            raise ValueError("cannot be true or false")
        return value

    @field_validator("request_id")
    @classmethod
    def _fits_a_url(cls, name: str | None) -> str | None:
        if name is not None and not (JOB_ID.fullmatch(name) and name.strip(".")):
            raise ValueError("must be made of letters, digits and _ . : @ = + ~ -")
        return name

    @field_validator("output_format", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return value.lower().replace("jpg", "jpeg") if isinstance(value, str) else value

    @field_validator("metadata", "pipeline_args")
    @classmethod
    def _small(cls, value: Any, info: ValidationInfo) -> Any:
        limit = MAX_JSON_BYTES[str(info.field_name)]
        if len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) > limit:
            raise ValueError(f"must be at most {limit} bytes as JSON")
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
        try:
            return cls.model_validate({**kept, **given})
        except ValidationError as error:
            raise invalid(*describe(error)) from None

    def settled(self) -> "Request":
        """With an id, a seed, and `size` spelled out as width and height."""
        drawn = {"request_id": secrets.token_hex(16), "seed": secrets.randbits(31)}
        missing = {name: value for name, value in drawn.items() if getattr(self, name) is None}
        width, height = self._sides()
        return self.model_copy(update={**missing, "width": width, "height": height})

    def _sides(self) -> tuple[int | None, int | None]:
        """Width and height, from their own fields or from `size`."""
        if self.size is None or self.size.strip().lower() == "auto":
            return self.width, self.height
        sides = re.fullmatch(r"\s*([1-9]\d*)\s*[xX\u00d7*]\s*([1-9]\d*)\s*", self.size)
        if not sides:
            raise invalid("size", 'must be like "1024x768", or "auto"')
        width, height = int(sides[1]), int(sides[2])
        if self.width not in (None, width) or self.height not in (None, height):
            raise invalid("size", "disagrees with width and height; give one or the other")
        return width, height


def refuse_unknown(names: Iterable[str], model: type[BaseModel]) -> None:
    for name in names:
        if name not in model.model_fields:
            raise invalid(name[:100], f"unknown field{suggest(name, model.model_fields)}")


def describe(error: ValidationError) -> tuple[str, str]:
    """The first field at fault, and what is wrong with it."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    return str(first["loc"][0]), message[0].lower() + message[1:]


def suggest(name: str, known: Iterable[str]) -> str:
    known = list(known)
    name = name[:100].lower()
    nearest = [other for other in known if name in other.split("_")]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.8) or nearest
    nearest = nearest or difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
