"""Reading GGUF and fp8 files without widening their weights, and keeping those in a folder.

Such a folder is laid out as diffusers' are. A quantized weight is saved as `NAME:stored` and
`NAME:scales`, which no stock loader would mistake for the weight, and `quantized.json` has its
shape and its GGML type.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from stages.checkpoint.weight_files import QUANTIZED
from stages.errors import CheckpointError, one_line
from stages.runtime.quantized import QuantizedWeight

Tensors = dict[str, torch.Tensor]

_SCALES = (".scale_weight", ".weight_scale")
_NOT_NEEDED = (".scale_input", ".input_scale", ".comfy_quant", "scaled_fp8")
"""ComfyUI saves these for multiplying in 8 bits, which is not done here."""


def read_safetensors(file: Path) -> Tensors:
    stored, tensors = load_file(file), dict[str, torch.Tensor]()
    names = [name for name in stored if name.endswith(_SCALES)]
    scales = {f"{name.rpartition('.')[0]}.weight": stored.pop(name) for name in names}
    for name, tensor in stored.items():
        if name.endswith(_NOT_NEEDED):
            continue
        scale, eight_bits = scales.get(name), tensor.is_floating_point() and tensor.itemsize == 1
        if scale is not None and not (eight_bits and _is_by_rows(scale, tensor)):
            raise CheckpointError(
                f"{file} is quantized in a way that is not served, such as NVFP4, MXFP8 or int8; "
                "use an fp8, GGUF or unquantized file"
            )
        if eight_bits and tensor.ndim:
            rows = -1, *[1] * (tensor.ndim - 1)
            by_row = None if scale is None else scale.float().flatten().expand(len(tensor))
            by_row = None if by_row is None else by_row.reshape(rows).contiguous()
            tensor = _kept_if_large(name, QuantizedWeight(tensor, by_row, None, tensor.shape))
        tensors[name] = tensor
    return tensors


def read_gguf(file: Path) -> tuple[Tensors, str | None]:
    """Also give the architecture that the file names."""
    import gguf
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    try:
        reader = gguf.GGUFReader(file, "c")
    except (OSError, ValueError, IndexError, KeyError) as error:
        problem = f"{file} is damaged or incomplete ({one_line(error)})"
        raise CheckpointError(f"{problem}; download it again") from None

    def field(name: str) -> Any:
        return found.contents() if (found := reader.get_field(name)) else None

    tensors, kinds = dict[str, torch.Tensor](), gguf.GGMLQuantizationType
    for tensor in reader.tensors:
        name, kind, stored = tensor.name, tensor.tensor_type, torch.from_numpy(tensor.data)
        shape = field(f"comfy.gguf.orig_shape.{name}") or tensor.shape[::-1].tolist()
        if kind in (kinds.F32, kinds.F16, kinds.BF16):
            plain = stored.view(torch.bfloat16) if kind == kinds.BF16 else stored
            tensors[name] = plain.reshape(shape)
        elif kind in SUPPORTED_GGUF_QUANT_TYPES:
            tensors[name] = _kept_if_large(name, QuantizedWeight(stored, None, int(kind), shape))
        else:
            served = ", ".join(sorted(kind.name for kind in SUPPORTED_GGUF_QUANT_TYPES))
            raise CheckpointError(f"{file} has {kind.name} weights; the served types are {served}")
    return tensors, field("general.architecture")


def from_llama_cpp(tensors: Tensors, architecture: str | None, module: torch.nn.Module) -> Tensors:
    """Give a text encoder's tensors the names that they have in `module`."""
    import gguf

    # For other architectures, llama.cpp also reorders or shifts some of the values.
    if architecture not in ("t5", "t5encoder"):
        raise CheckpointError(
            f"it is a GGUF file of {architecture}; of encoders, only T5 is served"
        )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, len(tensors))
    ours = {names.get_name(name, [".weight"]): name for name, _ in module.named_parameters()}
    return {ours.get(name, name): tensor for name, tensor in tensors.items()}


def is_quantized(tensors: Mapping[str, Any]) -> bool:
    return any(isinstance(tensor, QuantizedWeight) for tensor in tensors.values())


def save_quantized(module: Any, folder: Path) -> None:
    """The module must be in float32. Each plain tensor is narrowed as far as that is exact."""
    tensors, described = dict[str, torch.Tensor](), {}
    weights, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    for name, weight in module.state_dict().items():
        if isinstance(weight, QuantizedWeight) and name in weights:
            described[name] = {"ggml_type": weight.ggml_type, "shape": list(weight.shape)}
            parts = weight.__tensor_flatten__()[0]
            tensors |= {f"{name}:{part}": getattr(weight, part).contiguous() for part in parts}
        elif name in weights or name in buffers:
            tensors[name] = _narrowed(weight).contiguous()
    of_diffusers = hasattr(module, "save_config")
    (module.save_config if of_diffusers else module.config.save_pretrained)(folder)
    stem = "diffusion_pytorch_model" if of_diffusers else "model"
    save_file(tensors, folder / f"{stem}.safetensors")
    (folder / QUANTIZED).write_text(json.dumps(described))


def read_quantized(file: Path) -> Tensors:
    """Read what `save_quantized` wrote."""
    tensors = load_file(file)
    for name, about in json.loads(file.with_name(QUANTIZED).read_bytes()).items():
        stored, scales = tensors.pop(f"{name}:stored"), tensors.pop(f"{name}:scales", None)
        tensors[name] = QuantizedWeight(stored, scales, **about)
    return tensors


def _is_by_rows(scale: torch.Tensor, weight: torch.Tensor) -> bool:
    return scale.is_floating_point() and scale.itemsize > 1 and scale.numel() in (1, len(weight))


def _kept_if_large(name: str, weight: QuantizedWeight) -> torch.Tensor:
    """Biases, norms and tables are small, and are used in too many ways."""
    return weight if weight.ndim > 1 and name.endswith("weight") else weight.widened()


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, QuantizedWeight):
        tensor = tensor.widened()
    halves = (tensor.to(dtype) for dtype in (torch.float16, torch.bfloat16))
    exact = (half for half in halves if tensor.is_floating_point() and half.float().equal(tensor))
    return next(exact, tensor)
