"""A request as users write it, with the checks that need no model."""

import contextlib
import json
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    field_validator,
)

from engine.errors import JobError, invalid
from engine.validation import refuse_unknown, validated
from stages.media.fields import INPUTS, Kind, kind_of

MAX_TEXT = 10_000
MAX_TRACEPARENT = 200
JOB_ID = re.compile(r"[\w.:@=+~-]{1,200}", re.ASCII)
MAX_JSON_BYTES = {"metadata": 4096, "pipeline_args": 65536, "scheduler": 4096}
MAX_ADAPTERS = MAX_PHASES = 8
INPUT_FIELDS = (*INPUTS, "ip_adapter_image")
UPLOAD_ID = re.compile(r"[0-9a-f]{32}")
_OF_THE_JOB = {
    *("n", "previews", "request_id", "priority", "metadata", "lease_seconds"),
    *("webhook_url", "stream", "traceparent", "then"),
}
INCOMING = "<incoming>"
"""Among the pictures of a phase, this stands for the result of the phase before."""
_NOT_SETTINGS = {
    *("size", "previews", "request_id", "priority", "metadata", "lease_seconds"),
    *("webhook_url", "stream", "traceparent"),
}

_SIDE = r"([1-9][0-9]*) ?(?:px|pixels)?"
# A comma after a single digit separates thousands, as in "1,280", and not the two sides.
_SIZE = re.compile(rf"{_SIDE}(?: ?(?:[x\u00d7\u0445*]|by|(?<=\d\d),) ?{_SIDE})?")


class Choice(BaseModel):
    """An adapter, by the name that the server knows it under."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=200)
    scale: float = Field(1, ge=-100, le=100)
    target: str | None = Field(None, max_length=200, description="the only component to change")
    text_encoder_scale: float | None = Field(
        None, ge=-100, le=100, description="a LoRA's scale there; without it, scale"
    )
    mode: int | None = Field(None, ge=0, description="the kind of picture, for a union ControlNet")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return {"name": value} if isinstance(value, str) else value
        for key in ("scale", "text_encoder_scale", "mode"):
            if isinstance(value.get(key), bool):
                raise ValueError(f"{key} cannot be true or false")
        return {key: item for key, item in value.items() if item is not None}


def listed(value: Any) -> Any:
    """Turn a single item into a list, and an empty list into None."""
    if isinstance(value, list | tuple):
        return list(value) or None
    return None if value is None else [value]


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class EarlierOutput(BaseModel):
    """An output of one of this key's jobs."""

    model_config = ConfigDict(extra="forbid", strict=True)

    job: str = Field(pattern=r"^[A-Za-z0-9_.:@=+~-]{1,200}$")
    output: int = Field(0, ge=0, le=15)


class UploadedFile(BaseModel):
    """A file that this key has sent to `/uploads`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    upload: str = Field(pattern=f"^{UPLOAD_ID.pattern}$")


def _file(value: Any) -> Any:
    if isinstance(value, str):
        return value
    form = UploadedFile if isinstance(value, Mapping) and "upload" in value else EarlierOutput
    try:
        return form.model_validate(value).model_dump()
    except pydantic.ValidationError:
        named = '{"upload": id}, or {"job": id, "output": 0}'
        raise ValueError(f"must be base64, a data URL, {named}") from None


_Sent = str | EarlierOutput | UploadedFile
_File = Annotated[Any, PlainValidator(_file, json_schema_input_type=_Sent)]
_Pictures = Annotated[
    Annotated[list[_File], Field(max_length=16)] | None,
    BeforeValidator(listed, json_schema_input_type=_Sent | list[_Sent] | None),
]
_Phases = Annotated[
    Annotated[list[dict[str, Any]], Field(max_length=MAX_PHASES)] | None,
    BeforeValidator(listed, json_schema_input_type=list[dict[str, Any]] | None),
]
_Choices = Annotated[
    Annotated[list[Choice], Field(max_length=MAX_ADAPTERS)] | None,
    BeforeValidator(listed, json_schema_input_type=str | Choice | list[str | Choice] | None),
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
    prompt_syntax: Literal["plain", "a1111"] | None = Field(
        None, description="a1111 has (weights:1.3), BREAK, <lora:name:0.8> and any length"
    )
    num_inference_steps: int | None = Field(None, ge=1)
    guidance_scale: float | None = Field(None, ge=-100, le=100)
    guidance_scale_2: float | None = Field(None, ge=-100, le=100, description="for transformer_2")
    true_cfg_scale: float | None = Field(None, ge=-100, le=100)
    max_sequence_length: int | None = Field(None, ge=1, le=4096)
    strength: float | None = Field(None, ge=0, le=1)
    clip_skip: int | None = Field(None, ge=0, le=64)
    num_frames: int | None = Field(None, ge=1)
    duration: float | None = Field(None, gt=0, le=1e6, description="seconds of sound or video")
    width: int | None = Field(None, ge=1)
    height: int | None = Field(None, ge=1)
    size: str | None = Field(None, max_length=40, description='"1024x768", or "auto"')
    seed: int | None = Field(None, ge=0, lt=2**63, description="output i uses seed + i")
    n: int = Field(1, ge=1, le=16)
    generator_device: Literal["cpu", "cuda"] | None = Field(None, description="draws the noise")

    image: _Pictures = Field(None, repr=False, description="base64 or data URLs")
    mask_image: _File | None = Field(None, repr=False, description="white is repainted")
    keep_unmasked: bool = Field(False, description="paste the image back outside the mask")
    control_image: _Pictures = Field(None, repr=False, description="one for each ControlNet")
    ip_adapter_image: _Pictures = Field(None, repr=False, description="one for each IP-Adapter")
    last_image: _File | None = Field(None, repr=False, description="the frame to end on")
    video: _File | None = Field(None, repr=False, description="to start from, or to edit")
    mask_video: _File | None = Field(None, repr=False, description="white is repainted")
    control_video: _File | None = Field(None, repr=False, description="poses, depth or edges")
    face_video: _File | None = Field(None, repr=False, description="the expressions to follow")
    audio: _File | None = Field(None, repr=False, description="a sound to start from")
    reference_audio: _File | None = Field(None, repr=False, description="a timbre to follow")
    upscale: float | None = Field(None, ge=1, le=16, description="first enlarge the image so much")
    lora: _Choices = None
    controlnet: _Choices = None
    ip_adapter: _Choices = None
    scheduler: _Scheduler = Field(None, description='a name, or {"name", ...options}')
    flow_shift: float | None = Field(None, ge=0.01, le=100, description="the scheduler's shift")
    then: _Phases = Field(None, repr=False, description="further phases, each with such fields")

    output_format: Literal["png", "jpeg", "webp", "mp4", "wav", "flac", "mp3"] | None = Field(
        None, description="without it png, mp4 or wav, by what the model makes"
    )
    fps: int | float | None = Field(None, ge=1, le=240, description='or a text like "30000/1001"')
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

    @field_validator("fps", mode="before")
    @classmethod
    def _as_number(cls, value: Any) -> Any:
        pattern = r" *([0-9]{1,9}) */ *([1-9][0-9]{0,8}) *"
        fraction = re.fullmatch(pattern, value) if isinstance(value, str) else None
        return int(fraction[1]) / int(fraction[2]) if fraction else value

    @field_validator("scheduler")
    @classmethod
    def _has_a_name(cls, value: dict[str, JsonValue] | None) -> Any:
        if value is not None and not isinstance(value.get("name"), str):
            raise ValueError('must be a class name, or an object with that as "name"')
        return value

    @field_validator("output_format", "generator_device", "prompt_syntax", mode="before")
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
        if "upscale" in given:
            overridden = {"size", "width", "height"}
        if given.keys() & {"duration", "num_frames"}:
            overridden |= {"duration", "num_frames"}
        kept = {name: value for name, value in defaults.items() if name not in overridden}
        request = validated(cls, kept | given)
        if not request.then:
            return request
        phases = [_checked_phase(number, own) for number, own in enumerate(request.then, 1)]
        return request.model_copy(update={"then": phases})

    def settled(self) -> Self:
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


class PhaseRequest(Request):
    """One of the phases in `then`."""

    denoising_start: float | None = Field(None, gt=0, lt=1)

    @classmethod
    def own_fields(cls) -> set[str]:
        return cls.model_fields.keys() - _OF_THE_JOB


def _checked_phase(number: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Give the fields in their one spelling. Nulls are kept, as they say what not to inherit."""
    with blaming_phase(number):
        refuse_unknown(fields, PhaseRequest)
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given.keys() & _OF_THE_JOB:
            raise invalid(name, "holds for the whole job, so give it beside then")
        phase = validated(PhaseRequest, given)
        phase.settled()
    nulls = dict.fromkeys(name for name in fields if getattr(phase, name) is None)
    return phase.model_dump(exclude_defaults=True) | {
        k: None for k in nulls if k not in _OF_THE_JOB
    }


def phase_name(number: int) -> str:
    return f"then[{number - 1}]"


def in_phase(number: int, error: JobError) -> JobError:
    """Name the phase in an error. Number 0 is the request itself."""
    if not number:
        return error
    param = ".".join(filter(None, (phase_name(number), error.param)))
    problem = error.message.removeprefix(f"{error.param}: ")
    return JobError(error.code, f"{param}: {problem}", param, error.retry_after)


@contextlib.contextmanager
def blaming_phase(number: int) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise in_phase(number, error) from None


def models_of(fields: Mapping[str, Any], first: str) -> set[str]:
    """Name the models that a stored request needs."""
    return {first, *(phase.get("model") or first for phase in fields.get("then", ()))}


def inputs_in(fields: Mapping[str, Any]) -> Iterator[tuple[int, str, Any]]:
    """Give each file of a checked request, after its phase's number and its field."""
    for number, phase in enumerate((fields, *(fields.get("then") or ()))):
        for field in INPUT_FIELDS:
            yield from ((number, field, file) for file in listed(phase.get(field)) or ())


def uploads_in(fields: Mapping[str, Any]) -> set[str]:
    files = (file for *_, file in inputs_in(fields) if isinstance(file, Mapping))
    return {file["upload"] for file in files if "upload" in file}


def with_inputs(fields: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Give the fields with `change(field, file)` in place of each file, in every phase."""
    changed = dict(fields)
    for name, value in fields.items():
        # A Python program's video can be a list too.
        several = isinstance(value, list | tuple) and kind_of(name) is Kind.PICTURE
        items = value if several else [value]
        if name in INPUT_FIELDS and value is not None:
            items = [change(name, item) for item in items]
        elif name == "then":
            items = [with_inputs(p, change) if isinstance(p, Mapping) else p for p in items]
        else:
            continue
        changed[name] = items if several else items[0]
    return changed


def without_inputs(fields: Mapping[str, Any]) -> dict[str, Any]:
    rest = {name: value for name, value in fields.items() if name not in INPUT_FIELDS}
    return rest | ({"then": [*map(without_inputs, rest["then"])]} if "then" in rest else {})


def settings_of(fields: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Give the fields of a settled request that decide its outputs, apart from its files."""
    kept = {k: v for k, v in without_inputs(fields).items() if k not in _NOT_SETTINGS}
    return kept | {"model": model}
