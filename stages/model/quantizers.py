"""Loading one component whose weights are quantized, or are to be."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from diffusers.quantizers import bitsandbytes

from stages.checkpoint import Checkpoint
from stages.checkpoint.components import Component
from stages.checkpoint.converting.filling import filled
from stages.checkpoint.converting.quantized_files import read_quantized
from stages.checkpoint.weight_files import QUANTIZED
from stages.errors import CheckpointError
from stages.features.offloading.spreading import move_to
from stages.options import QUANTIZATIONS, Options

_PACKAGES = ("bitsandbytes", "torchao")
"""These quantizers have the names of their packages. For any other, its library says what lacks."""


def require_quantizers(checkpoint: Checkpoint, options: Options) -> None:
    """Every stage asks this of the whole model, so that none loads what another cannot use."""
    for name, part in checkpoint.components.items():
        if part.quantizer and options.quantization_of(name):
            raise CheckpointError(f"--quantize: the model's {name} is quantized already")
        if part.parameters and options.quantization_of(name):
            _torchao()
        if part.quantizer in _PACKAGES and not importlib.util.find_spec(str(part.quantizer)):
            raise CheckpointError(
                f"the model's {name} is quantized with {part.quantizer}, which is not installed; "
                f"run `pip install {part.quantizer}`"
            )


def load_component(
    cls: Any, component: Component, dtype: torch.dtype, device: torch.device, quantize: str | None
) -> Any:
    if component.quantizer == QUANTIZED:
        module = filled(cls, component.folder, read_quantized(*component.paths), dtype)
        move_to(module, device)
        return module
    keywords = {"dtype": dtype, **component.file_options}
    if quantize:
        library = diffusers if issubclass(cls, diffusers.ModelMixin) else transformers
        method = getattr(_torchao(), QUANTIZATIONS[quantize])()
        keywords["quantization_config"] = library.TorchAoConfig(method)
    if device.type != "cpu":
        return cls.from_pretrained(str(component.folder), device_map={"": device}, **keywords)
    if component.quantizer != "bitsandbytes":
        return cls.from_pretrained(str(component.folder), **keywords)
    with _no_gpu_needed():
        return cls.from_pretrained(str(component.folder), device_map={"": "cpu"}, **keywords)


def _torchao() -> Any:
    try:
        return importlib.import_module("torchao.quantization")
    except ImportError:
        raise CheckpointError("--quantize needs torchao; run `pip install torchao`") from None


@contextlib.contextmanager
def _no_gpu_needed() -> Iterator[None]:
    """Diffusers will not load these weights onto the host, though bitsandbytes works there."""
    with contextlib.ExitStack() as stack:
        for cls in (bitsandbytes.BnB4BitDiffusersQuantizer, bitsandbytes.BnB8BitDiffusersQuantizer):
            stack.enter_context(mock.patch.object(cls, "validate_environment"))
        yield
