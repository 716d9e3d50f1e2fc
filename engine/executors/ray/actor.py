"""A worker as a Ray actor."""

import gc
from dataclasses import replace

import ray

from engine.executors.ray.relay import Relay
from engine.worker.protocol import Identity, LoadSpec
from engine.worker.worker import Worker
from stages.runtime.process import die_with_parent


class ActorWorker(Relay, Worker):
    """A worker with a process of its own, in which the collector can leave the model alone."""

    def __init__(self) -> None:
        die_with_parent()
        gc.disable()  # Imports make many objects that stay, and hardly any garbage.
        super().__init__()

    async def identify(self, device_name: str) -> Identity:
        """Torch sees only the GPUs that Ray gave to this process, and numbers them from 0."""
        identity = await super().identify(device_name)
        if identity.device == "cpu" or not (gpus := ray.get_gpu_ids()):
            return identity
        kind, numbers = identity.device.partition(":")[0], ",".join(map(str, gpus))
        return replace(identity, device=f"{kind}:{numbers}")

    async def load(self, load_spec: LoadSpec) -> dict[str, int]:
        is_new, weights = load_spec.id not in self._thread.runners, await super().load(load_spec)
        if is_new:
            gc.freeze()
            gc.enable()
        return weights

    async def forget(self, model: str) -> None:
        gc.unfreeze()
        await super().forget(model)
        gc.freeze()
