"""Every private name of torch and diffusers that Triptych relies on.

Any release of theirs may change these, so the linter allows them nowhere else, and each has a test
in `tests/stages/runtime/test_private.py`. Ray's are in `engine.executors.ray.private`.
"""

import sys
from operator import attrgetter
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

# These give a module's own tables. A write to them bypasses `Module.__setattr__` and its checks.
children_of, forward_hooks_of = attrgetter("_modules"), attrgetter("_forward_hooks")
parameters_of, buffers_of = attrgetter("_parameters"), attrgetter("_buffers")
MODULE_TABLES = ("_modules", "_parameters", "_buffers")

version_of = attrgetter("_version")
"""It counts the writes to a tensor."""

is_mutable = attrgetter("_schema.is_mutable")
"""It says whether an operator writes to its arguments."""

make_wrapper = torch.Tensor._make_wrapper_subclass
"""It makes a tensor of a subclass, with a shape and a dtype but no memory."""

OPERATORS = torch._ops.OpOverloadPacket | torch._ops.OpOverload
"""What `torch.ops` holds is of these classes."""

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
INDEX_PUT = torch.ops.aten._index_put_impl_.default
TO_COPY = torch.ops.aten._to_copy.default

# These are attributes of diffusers' pipelines, models, schedulers, guiders and step caches.
EXECUTION_DEVICE, GET_EXECUTION_DEVICE = "_execution_device", "_get_execution_device"
STEP_COUNT, AUTO_RESIZE, CONFIG = "_num_timesteps", "_auto_resize", "_internal_dict"
BLOCK_LISTS, INNER_ENCODE = ("_repeated_blocks", "_no_split_modules"), "_encode"
HOOK_REGISTRY, ATTENTION_BACKEND = "_diffusers_hook", "_attention_backend"
GUIDER_ENABLED, CACHE_STATES, CACHE_CONTEXT = "_enabled", "_state_cache", "_context"
KEPT_IN_FLOAT32 = "_keep_in_fp32_modules"
WRAPPERS = ("forward", HOOK_REGISTRY, "_forward_pre_hooks")
"""These attributes of a module can hold code that runs around it, as its forward hooks do."""
blocks_of, missing_packages_of = attrgetter("_blocks"), attrgetter("_backends")


def components_taken(pipeline_class: Any) -> Any:
    """Name the components that `from_pretrained` passes to this class."""
    return pipeline_class._get_signature_keys(pipeline_class)[0]


def compile_lock() -> Any:
    """Give the lock that `torch.compile` holds while it compiles, or None before it is imported."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)


def one_dnn_linear() -> Any:
    """Give the operator, which only a build of torch with oneDNN has."""
    return torch.ops.mkldnn._linear_pointwise.default


def gloo_options(device: Any, timeout: Any) -> Any:
    """Without these, gloo listens at the address that the machine's name resolves to."""
    options = torch.distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = [device], 1, timeout
    return options


def inductor() -> Any:
    """Import torch's compiler, which takes seconds, with the parts that lower an operator."""
    import torch._inductor.lowering
    import torch._inductor.mkldnn_ir

    return torch._inductor


def load_compiled(file: str, device_index: int) -> Any:
    """Load compiled code for use by one thread at a time.

    `aoti_load_package` would wrap it in Python that takes as long as a small block. A loader for
    several threads would also make the host wait for the device before each call.
    """
    return torch._C._aoti.AOTIModelPackageLoader(file, "model", True, 1, device_index).run
