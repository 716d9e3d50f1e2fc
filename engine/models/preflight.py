"""Checks of the settings that need a look at the model."""

from dataclasses import replace
from pathlib import Path

from dispatch.messages import JobId
from engine.config.model import ModelConfig
from engine.errors import JobError, StartError
from engine.requests.request import Request
from engine.requests.spec import specify
from stages.checkpoint import Checkpoint
from stages.checkpoint.dtypes import parse_dtype
from stages.errors import CheckpointError, one_line
from stages.moderation.policy import Moderation
from stages.options import parse_quantization
from stages.probe.results import Interface


def find_checkpoint(
    config: ModelConfig, gpus: bool | None = None, configs_only: bool = False
) -> Checkpoint:
    """Find the model's files.

    `gpus` says whether the cluster has any GPU. Without it, this machine's GPUs decide.
    """
    files = replace(config.options.file_choice(gpus), configs_only=configs_only)
    how = config.revision, config.trust_remote_code, config.base_model, files, config.replaced
    try:
        checkpoint = Checkpoint.find(config.source, *how)
    except CheckpointError as error:
        raise StartError(str(error)) from error
    except Exception as error:
        problem = f"{type(error).__name__}: {one_line(error)}"
        raise StartError(f"model {config.source!r} cannot be read: {problem}") from error
    if unknown := parse_dtype(config.dtype).keys() - {"", "controlnet", *checkpoint.components}:
        raise StartError(f"--dtype: the model has no component {min(unknown)!r}")
    weighted = {name for name, part in checkpoint.components.items() if part.parameters}
    if unknown := parse_quantization(config.quantize or "none").keys() - {"", *weighted}:
        raise StartError(f"--quantize: the model has no component {min(unknown)!r} with weights")
    _check_ip_adapters(config, checkpoint)
    return checkpoint


def find_moderation(config: ModelConfig) -> Moderation | None:
    if not config.moderator:
        return None
    try:
        return Moderation.find(config.moderator, config.moderate, config.allow_pickle)
    except CheckpointError as error:
        raise StartError(str(error)) from None


def _check_ip_adapters(config: ModelConfig, checkpoint: Checkpoint) -> None:
    if unknown := dict(config.named("image_encoder")).keys() - dict(config.named("ip_adapter")):
        raise StartError(f"--image-encoder {min(unknown)}: there is no --ip-adapter of this name")
    for name, path, image_encoder in config.options.ip_adapters:
        if not Path(path).is_file():
            raise StartError(f"--ip-adapter {name}: {path} is not a file")
        if not (path.endswith(".safetensors") or config.allow_pickle):
            raise StartError(
                f"--ip-adapter {name}: must end in .safetensors, or needs --allow-pickle"
            )
        if not (image_encoder or "image_encoder" in checkpoint.components):
            advice = (
                f"put its image_encoder folder beside it, or give --image-encoder {name}=SOURCE"
            )
            raise StartError(f"--ip-adapter {name}: {advice}")


def check_adapters_run(config: ModelConfig, interface: Interface) -> None:
    if config.ip_adapter and not any(task.takes_image_prompts for task in interface.tasks.values()):
        raise StartError(f"--ip-adapter: {interface.pipeline} takes none")
    if config.controlnet and not any(task.needs_controlnet for task in interface.tasks.values()):
        reasons = (why for task, why in interface.why_not.items() if "control" in task)
        reason = next(reasons, "diffusers has no pipeline for that")
        name = config.named("controlnet")[0][0]
        raise StartError(f"--controlnet {name} does not run with {interface.pipeline}: {reason}")


def check_defaults(config: ModelConfig, interface: Interface | None = None) -> None:
    """Check the `--default` values. The check is complete only when `interface` is given."""
    try:
        request = Request.parse({}, config.default).settled()
        if interface:
            # They are checked as a request without pictures, even if the model needs one.
            plain = replace(interface, tasks={"text": replace(interface.own, keywords={})})
            specify(request.model_copy(update={"lora": None}), JobId("", ""), plain, config)
    except JobError as error:
        raise StartError(f"--default {error}") from None
