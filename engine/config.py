"""Every setting, with its default and its help text. The command line is built from these."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from dispatch import Stage, create_dispatch_policy
from dispatch.queues import Order
from stages import demo
from stages.options import Options, check_quantization, parse_dtype, parse_step_cache

MAX_WORKERS = 1024
"""In one pool."""

Resources = dict[str, Annotated[float, Field(ge=0)]]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(
        None, min_length=1, description="[NAME=]FOLDER_OR_HUB_ID; without it, a built-in toy"
    )
    base_model: str | None = Field(
        None, min_length=1, description="the folder or hub id that completes a single-file model"
    )
    revision: str | None = Field(None, description="a branch, tag or commit on the hub")
    trust_remote_code: bool = Field(False, description="run code that comes with the model")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda")
    dtype: str = Field(
        "auto",
        description="float32, bfloat16 or float16, with exceptions as in bfloat16,vae=float32",
    )
    compile: bool = Field(False, description="compile the denoiser's blocks, in the background")
    compile_dir: Path | None = Field(
        None, description="where compiled code is kept; without it, in the user's cache folder"
    )
    attention_backend: str | None = Field(
        None, min_length=1, description="one of diffusers' attention backends, like flash"
    )
    quantize: str | None = Field(
        None, description="int8 or float8 weights for the denoiser, which changes pixels"
    )
    step_cache: str | None = Field(
        None, description="first_block[:THRESHOLD] or taylorseer[:INTERVAL], which changes pixels"
    )

    lora: tuple[str, ...] = Field((), description="NAME=PATH of a LoRA that requests can name")
    lora_dir: Path | None = Field(None, description="a folder of LoRAs, named after their files")
    lora_cache_mb: int = Field(2048, ge=0, description="LoRAs kept loaded by each worker")
    controlnet: tuple[str, ...] = Field((), description="NAME=FOLDER_OR_HUB_ID of a ControlNet")

    encoders: int = Field(
        1, ge=0, le=MAX_WORKERS, description="encoder workers; 0 encodes on the denoisers"
    )
    denoisers: int = Field(1, ge=1, le=MAX_WORKERS, description="denoiser workers")
    decoders: int = Field(
        1, ge=0, le=MAX_WORKERS, description="decoder workers; 0 decodes on the denoisers"
    )
    dispatch_policy: str = Field(
        "max_free_slots", description="round_robin, max_free_slots or least_work"
    )
    encoder_policy: str | None = Field(None, description="another policy for the encoders")
    denoiser_policy: str | None = Field(None, description="another policy for the denoisers")
    decoder_policy: str | None = Field(None, description="another policy for the decoders")
    max_batch_size: int = Field(8, ge=1, description="most samples on one worker")
    batch_tokens: int | None = Field(
        None, ge=1, description="most tokens in one batch; without it, measured at start"
    )
    prompt_cache_mb: int = Field(512, ge=0, description="prompt encodings kept by each encoder")

    ray_address: str | None = Field(
        None, description="HOST:PORT of a Ray head, or auto; without it, a private Ray is started"
    )
    encoder_resources: Resources = Field({}, description="NAME=AMOUNT that an encoder's node has")
    denoiser_resources: Resources = Field({}, description="the same for a denoiser")
    decoder_resources: Resources = Field({}, description="the same for a decoder")
    stall_timeout: float | None = Field(
        None,
        gt=0,
        description="seconds without progress before a worker is replaced; "
        "without it, from the step times seen",
    )
    start_timeout: float = Field(
        3600, gt=0, description="seconds that a worker gets to download, to load and to warm up"
    )

    default: dict[str, Any] = Field({}, description="KEY=VALUE: a default for a request field")
    max_queue: int = Field(256, ge=1, description="most jobs that wait for their first step")
    max_wait: float = Field(
        3600, gt=0, description="seconds that a job may wait for its first step"
    )
    order: Order = Field(
        Order.OLDEST, description="among equal priorities: oldest or shortest first"
    )
    max_steps: int = Field(1000, ge=1, description="most steps in a request")
    max_pixels: int = Field(4096 * 4096, ge=1, description="most pixels in an image")
    max_frames: int = Field(1024, ge=1, description="most frames in a video")
    max_input_pixels: int = Field(
        2**27, ge=1, description="most pixels in a request's pictures together"
    )
    max_upload_mb: int = Field(
        1024, ge=1, description="most held of bodies being read, and of waiting jobs' pictures"
    )

    state_dir: Path | None = Field(None, description="the folder for stored jobs and their outputs")
    trace_file: Path | None = Field(None, description="a file to log every hand-out to, as JSON")
    keep_hours: float = Field(168, gt=0, description="how long finished jobs are kept")
    keep_gb: float = Field(10, gt=0, description="how much of them is kept")
    grace: float = Field(25, ge=0, description="seconds that running jobs get when stopping")
    webhook_host: tuple[str, ...] = Field((), description="HOST[:PORT] that webhooks may go to")
    webhook_secret: SecretStr | None = Field(
        None, description="whsec_ and base64; without it, one is made in the state folder"
    )

    @field_validator("webhook_secret")
    @classmethod
    def _standard_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        pattern = r"whsec_(?:[A-Za-z0-9+/]{4}){5,}(?:[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?"
        if secret is not None and not re.fullmatch(pattern, secret.get_secret_value()):
            raise ValueError("must be whsec_ followed by the output of `openssl rand -base64 32`")
        return secret

    @field_validator("webhook_host")
    @classmethod
    def _bare_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[\w.:-]+", host) for host in hosts):
            raise ValueError("must be a host, or host:port, with no scheme or path")
        return hosts

    @field_validator("lora", "controlnet", mode="before")
    @classmethod
    def _table_as_pairs(cls, value: Any) -> Any:
        return [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value

    @field_validator("lora", "controlnet")
    @classmethod
    def _named_once(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[^=/]+=.+", pair) for pair in pairs):
            raise ValueError("must be NAME=PATH")
        if len({pair.partition("=")[0] for pair in pairs}) < len(pairs):
            raise ValueError("a name is given twice")
        return pairs

    @field_validator("ray_address")
    @classmethod
    def _a_heads_address(cls, address: str | None) -> str | None:
        if address is not None and not re.fullmatch(r"auto|([\w.-]+|\[[\w:]+\]):\d{1,5}", address):
            raise ValueError("must be auto, or the head's HOST:PORT, whose port is usually 6379")
        return address

    @field_validator("encoder_resources", "denoiser_resources", "decoder_resources")
    @classmethod
    def _one_gpu_at_most(cls, resources: dict[str, float]) -> dict[str, float]:
        resources = {
            k.upper() if k.lower() in ("cpu", "gpu") else k: v for k, v in resources.items()
        }
        if resources.get("GPU", 0) not in (0, 1):
            raise ValueError("the amount of GPU must be 1, or 0 to run on the CPU")
        return resources

    @field_validator("model", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("dispatch_policy", "encoder_policy", "denoiser_policy", "decoder_policy")
    @classmethod
    def _known_policy(cls, name: str | None) -> str | None:
        if name is not None:
            create_dispatch_policy(name, 1)
        return name

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, text: str) -> str:
        parse_dtype(text)
        return text

    @field_validator("quantize")
    @classmethod
    def _known_quantization(cls, name: str | None) -> str | None:
        if name is None or name.lower() == "none":
            return None
        check_quantization(name.lower())
        return name.lower()

    @field_validator("step_cache")
    @classmethod
    def _known_step_cache(cls, text: str | None) -> str | None:
        if text is None or text.lower() == "none":
            return None
        parse_step_cache(text)
        return text

    @property
    def named_model(self) -> tuple[str, str]:
        """The name that the model is served under, and where it is."""
        if self.model is None:
            return "demo", str(demo.CHECKPOINT)
        if named := re.fullmatch(r"([\w.-]+)=(.+)", self.model):
            return named[1], named[2]
        folder = Path(self.model).expanduser()
        return Path(os.path.abspath(folder)).name if folder.exists() else self.model, self.model

    def named(self, setting: Literal["lora", "controlnet"]) -> list[tuple[str, str]]:
        return [pair.partition("=")[::2] for pair in getattr(self, setting)]

    @property
    def pool_sizes(self) -> dict[Stage, int]:
        return dict(zip(Stage, (self.encoders, self.denoisers, self.decoders), strict=True))

    def resources(self, stage: Stage) -> dict[str, float]:
        wanted: dict[str, float] = getattr(self, f"{stage}_resources")
        return wanted

    @property
    def options(self) -> Options:
        return Options(
            device=self.device,
            dtype=self.dtype,
            max_batch_size=self.max_batch_size,
            batch_tokens=self.batch_tokens,
            prompt_cache_bytes=self.prompt_cache_mb * 2**20,
            lora_cache_bytes=self.lora_cache_mb * 2**20,
            controlnets=tuple((name, _anchored(at)) for name, at in self.named("controlnet")),
            compile=self.compile,
            compile_dir=self.compile_dir and self.compile_dir.expanduser().absolute(),
            attention_backend=self.attention_backend,
            quantize=self.quantize,
            step_cache=self.step_cache,
        )


class ServerConfig(Config):
    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free port")
    max_body_mb: int = Field(64, ge=1, description="the largest request body")
    max_lora_mb: int = Field(4096, ge=1, description="the largest LoRA that an admin can add")
    public_url: str | None = Field(None, description="where clients reach the server, for links")
    api_key: tuple[SecretStr, ...] = Field((), description="a bearer key, with jobs of its own")
    admin_api_key: tuple[SecretStr, ...] = Field((), description="a key for the admin routes")
    keys_file: Path | None = Field(None, description="a TOML file of tenants and their keys")
    cors_origin: tuple[str, ...] = Field((), description="an origin whose pages may call the API")
    allow_no_key: bool = Field(False, description="listen beyond loopback without any key")

    @field_validator("api_key", "admin_api_key")
    @classmethod
    def _fit_a_header(cls, keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        for key in keys:
            check_key(key.get_secret_value())
        return keys

    @field_validator("public_url")
    @classmethod
    def _absolute(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", url):
            raise ValueError("must be like https://images.example.com")
        return url and url.rstrip("/")

    @field_validator("cors_origin")
    @classmethod
    def _as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.rstrip("/").lower() for origin in origins)
        if not all(re.fullmatch(r"\*|[a-z-]+://[^\s/]+", origin) for origin in origins):
            raise ValueError("must be like https://app.example.com, or *")
        return origins


def _anchored(source: str) -> str:
    """A folder's whole path, for workers that start elsewhere. A hub id stays as it is."""
    folder = Path(source).expanduser()
    return str(folder.absolute()) if folder.exists() else source


def check_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key
