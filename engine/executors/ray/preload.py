"""What the fork server imports for the workers."""

import importlib
import os
from collections.abc import Callable

from engine.executors.ray.fork_server import works_in_a_fork
from stages.runtime.process import has_gpu, set_library_defaults


def preload() -> Callable[[], None]:
    # Libraries ask on import whether there is a GPU. Torch's usual way of finding out starts the
    # driver, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for module in ("engine.worker.worker", "engine.worker.model_thread", "stages.probe.warm_up"):
        importlib.import_module(module)
    import torch

    if has_gpu() and not works_in_a_fork(lambda: torch.zeros(1, device="cuda")):
        raise RuntimeError("an import has started the GPU's driver")
    # A fork gets the environment that Ray gave to its stand-in, which may lack our defaults.
    return set_library_defaults
