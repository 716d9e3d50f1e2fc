"""The settings that each model can have for itself."""

import os
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from dispatch import Stage, create_dispatch_policy
from dispatch.cluster.sizing import Size
from stages.checkpoint.dtypes import parse_dtype
from stages.checkpoint.replacing import Source
from stages.options import IpAdapterSource, Options, parse_quantization, parse_step_cache

_NAMED = ("lora", "controlnet", "component", "embedding", "ip_adapter", "image_encoder")

Resources = dict[str, Annotated[float, Field(ge=0)]]


def _spelled(size: Any) -> int | str:
    parsed = Size.parse(size)
    return str(parsed) if parsed.elastic else parsed.most


def _checked_by(parse: Callable[[str], object]) -> AfterValidator:
    """Make a validator that keeps the text as it is, unless `parse` raises `ValueError` for it."""

    def check(text: str | None) -> str | None:
        if text is not None:
            parse(text)
        return text

    return AfterValidator(check)


def parse_degrees(text: int | str) -> tuple[int, int]:
    """Parse `--parallel`, whose `N` means `1:N`."""
    size = Size.parse(text)
    if not size.least:
        raise ValueError("must be greater than or equal to 1")
    return size.least if ":" in str(text) else 1, size.most


def _spelled_degrees(text: Any) -> int | str:
    least, most = parse_degrees(text)
    return f"{least}:{most}" if least > 1 else most


_NONE_IS_OFF = AfterValidator(lambda text: None if text and text.lower() == "none" else text)
_LOWER_CASE = AfterValidator(lambda text: text and text.lower())
_ANY_CASE = BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)

PoolSize = Annotated[int | str, BeforeValidator(_spelled)]
Policy = Annotated[str, _checked_by(lambda name: create_dispatch_policy(name, 1))]
Quantization = Annotated[str | None, _NONE_IS_OFF, _LOWER_CASE, _checked_by(parse_quantization)]
StepCache = Annotated[str | None, _NONE_IS_OFF, _checked_by(parse_step_cache)]


class ModelSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    base_model: str | None = Field(
        None, min_length=1, description="the folder or hub id that completes a single-file model"
    )
    revision: str | None = Field(None, description="a branch, tag or commit on the hub")
    trust_remote_code: bool = Field(False, description="run code that comes with the model")
    variant: str | None = Field(
        None,
        pattern=r"^[\w.-]+$",
        description="which weight files to load, like fp16 or none; without it, the dtype's best",
    )
    allow_pickle: bool = Field(
        False, description="also load .bin and .ckpt files, through torch's weights_only"
    )
    component: tuple[str, ...] = Field(
        (), description="NAME=SOURCE: a folder, hub id or single file in place of that component"
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda")
    dtype: Annotated[str, _checked_by(parse_dtype)] = Field(
        "auto",
        description="float32, bfloat16 or float16, with exceptions as in bfloat16,vae=float32",
    )
    offload: Annotated[Literal["auto", "none"], _ANY_CASE] = Field(
        "auto", description="auto: stream the weights that do not fit the device; none: refuse"
    )
    gpus_per_denoiser: int = Field(1, ge=1, description="GPUs over which a denoiser is spread")
    parallel: Annotated[int | str, BeforeValidator(_spelled_degrees)] = Field(
        1, description="N or MIN:MAX workers that may share one sample's step"
    )
    compile: bool = Field(False, description="compile the model's blocks, in the background")
    compile_dir: Path | None = Field(
        None, description="where compiled code is kept; without it, in the user's cache folder"
    )
    attention_backend: Annotated[str | None, _LOWER_CASE] = Field(
        None, min_length=1, description="one of diffusers' attention backends, like flash, or auto"
    )
    cuda_graphs: bool = Field(False, description="replay passes that are bound by their launches")
    pinned_copies: bool = Field(False, description="copy to and from a GPU while it steps on")
    quantize: Quantization = Field(
        None,
        description="int8 or float8 weights for the denoiser, and for others as in "
        "int8,text_encoder_2=int8; it changes pixels",
    )
    step_cache: StepCache = Field(
        None, description="first_block[:THRESHOLD] or taylorseer[:INTERVAL], which changes pixels"
    )

    lora: tuple[str, ...] = Field((), description="NAME=PATH of a LoRA that requests can name")
    lora_dir: Path | None = Field(None, description="a folder of LoRAs, named after their files")
    lora_cache_mb: int = Field(2048, ge=0, description="LoRAs kept loaded by each worker")
    controlnet: tuple[str, ...] = Field((), description="NAME=FOLDER_OR_HUB_ID of a ControlNet")
    controlnet_cache_mb: int = Field(6144, ge=0, description="ControlNets kept by each denoiser")
    embedding: tuple[str, ...] = Field((), description="WORD=PATH of a textual inversion")
    embedding_dir: Path | None = Field(None, description="a folder of those, named by their files")
    ip_adapter: tuple[str, ...] = Field((), description="NAME=PATH of an IP-Adapter's file")
    image_encoder: tuple[str, ...] = Field(
        (), description="NAME=FOLDER_OR_HUB_ID for that IP-Adapter; without it, the one beside it"
    )

    encoders: PoolSize = Field(1, description="N or MIN:MAX workers; 0 encodes on the denoisers")
    denoisers: PoolSize = Field(1, description="N workers, or MIN:MAX for an elastic pool")
    decoders: PoolSize = Field(1, description="N or MIN:MAX workers; 0 decodes on the denoisers")
    dispatch_policy: Policy = Field(
        "max_free_slots", description="round_robin, max_free_slots or least_work"
    )
    encoder_policy: Policy | None = Field(None, description="another policy for the encoders")
    denoiser_policy: Policy | None = Field(None, description="another policy for the denoisers")
    decoder_policy: Policy | None = Field(None, description="another policy for the decoders")
    max_batch_size: int = Field(8, ge=1, description="most samples on one worker")
    batch_tokens: int | None = Field(
        None, ge=1, description="most tokens in one batch; without it, learned from real passes"
    )
    prompt_cache_mb: int = Field(512, ge=0, description="prompt encodings kept by each encoder")

    encoder_resources: Resources = Field({}, description="NAME=AMOUNT that an encoder's node has")
    denoiser_resources: Resources = Field({}, description="the same for a denoiser")
    decoder_resources: Resources = Field({}, description="the same for a decoder")
    default: dict[str, Any] = Field({}, description="KEY=VALUE: a default for a request field")
    no_png_settings: bool = Field(False, description="keep the prompt and settings out of PNGs")
    no_provenance: bool = Field(False, description="do not mark outputs as generated, in XMP")
    moderator: str | None = Field(
        None, min_length=1, description="the folder or hub id of a classifier for every output"
    )
    moderate: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(
        {}, description="LABEL=THRESHOLD: an output that scores so much is served black"
    )
    max_steps: int = Field(1000, ge=1, description="most steps in a request")
    max_pixels: int = Field(4096 * 4096, ge=1, description="most pixels in an image")
    max_frames: int = Field(1024, ge=1, description="most frames in a video")
    max_seconds: float = Field(600, gt=0, description="the longest sound that is made")
    max_input_seconds: float = Field(1800, gt=0, description="the longest video or sound sent in")
    max_input_pixels: int = Field(
        2**27, ge=1, description="most pixels in a request's pictures together"
    )

    @field_validator(*_NAMED, mode="before")
    @classmethod
    def _table_as_pairs(cls, value: Any) -> Any:
        return [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value

    @field_validator(*_NAMED)
    @classmethod
    def _named_once(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[^=/]+=.+", pair) for pair in pairs):
            raise ValueError("must be NAME=PATH")
        if len({pair.partition("=")[0] for pair in pairs}) < len(pairs):
            raise ValueError("a name is given twice")
        return pairs

    @field_validator("encoder_resources", "denoiser_resources", "decoder_resources")
    @classmethod
    def _one_gpu_at_most(cls, given: dict[str, float]) -> dict[str, float]:
        resources = {k.upper() if k.lower() in ("cpu", "gpu") else k: v for k, v in given.items()}
        if resources.get("GPU", 0) not in (0, 1):
            raise ValueError("the amount of GPU must be 1, or 0 to run on the CPU")
        return resources

    @field_validator("denoisers")
    @classmethod
    def _some(cls, size: int | str) -> int | str:
        if not size:
            raise ValueError("must be greater than or equal to 1")
        return size

    @field_validator("default")
    @classmethod
    def _not_the_model(cls, default: dict[str, Any]) -> dict[str, Any]:
        if "model" in default:
            raise ValueError("the default model is the first --model")
        if "then" in default:
            raise ValueError("only a request can have further phases")
        return default

    @field_validator("gpus_per_denoiser")
    @classmethod
    def _not_on_a_cpu(cls, count: int, info: ValidationInfo) -> int:
        if count > 1 and info.data.get("device") == "cpu":
            raise ValueError("needs GPUs, and --device is cpu")
        return count

    @field_validator("parallel")
    @classmethod
    def _with_whole_denoisers(cls, degrees: int | str, info: ValidationInfo) -> int | str:
        if degrees != 1 and info.data.get("gpus_per_denoiser", 1) > 1:
            raise ValueError(
                "needs all of a denoiser on one device, and --gpus-per-denoiser spreads it"
            )
        return degrees

    @field_validator("moderator")
    @classmethod
    def _from_anywhere(cls, source: str | None) -> str | None:
        return source and _anchored(source)

    @field_validator("moderate")
    @classmethod
    def _with_a_moderator(cls, labels: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        if labels and not info.data.get("moderator"):
            raise ValueError("needs a --moderator")
        return labels

    @property
    def degrees(self) -> tuple[int, int]:
        """The fewest and the most workers for one step."""
        return parse_degrees(self.parallel)

    @property
    def replaced(self) -> dict[str, Source]:
        return {name: Source(_anchored(source)) for name, source in self.named("component")}

    def named(self, setting: str) -> list[tuple[str, str]]:
        return [pair.partition("=")[::2] for pair in getattr(self, setting)]

    def image_encoder_of(self, ip_adapter: str) -> str | None:
        """Give the one that was named, or else the folder beside the adapter's file, if any."""
        if named := dict(self.named("image_encoder")).get(ip_adapter):
            return _anchored(named)
        beside = (
            Path(_anchored(dict(self.named("ip_adapter"))[ip_adapter])).parent / "image_encoder"
        )
        return str(beside) if beside.is_dir() else None

    @property
    def pool_sizes(self) -> dict[Stage, Size]:
        """The size of each stage's pool. A stage that has no pool is left out."""
        sizes = {stage: Size.parse(getattr(self, f"{stage}s")) for stage in Stage}
        return {stage: size for stage, size in sizes.items() if size.most}

    def resources(self, stage: Stage) -> dict[str, float]:
        wanted: dict[str, float] = getattr(self, f"{stage}_resources")
        return wanted

    @property
    def options(self) -> Options:
        same_name = {field.name for field in fields(Options)} - {"compile_dir"}
        return Options(
            **self.model_dump(include=same_name),
            prompt_cache_bytes=self.prompt_cache_mb * 2**20,
            lora_cache_bytes=self.lora_cache_mb * 2**20,
            controlnets=tuple((name, _anchored(at)) for name, at in self.named("controlnet")),
            controlnet_cache_bytes=self.controlnet_cache_mb * 2**20,
            ip_adapters=tuple(
                IpAdapterSource(name, _anchored(path), self.image_encoder_of(name))
                for name, path in self.named("ip_adapter")
            ),
            compile_dir=self.compile_dir and self.compile_dir.expanduser().absolute(),
        )


class ModelConfig(ModelSettings):
    name: str
    source: str
    """A folder, a single file or a hub id."""


def _anchored(source: str) -> str:
    """Make a folder's path absolute, for workers that start elsewhere. Leave a hub id as it is."""
    folder = os.path.expanduser(source)
    return os.path.abspath(folder) if os.path.exists(folder) else source
