"""What denoisers have learned about batch sizes, kept for other workers and the next start."""

import asyncio
import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from engine.runtime.deployment import Deployment
from engine.store.folder import write_durably
from engine.worker.protocol import Identity
from stages.checkpoint import DENOISER
from stages.options import BatchSize

_FORMAT = TypeAdapter(dict[str, BatchSize])
MOST_ENTRIES = 1000


class KeptBatchSizes:
    """Owns `batch-sizes.json` in the state folder. It runs on the engine's event loop.

    The file is only a cache. Whatever goes wrong with it, the sizes are learned again.
    """

    def __init__(self, folder: Path | None) -> None:
        self._file = folder and folder.expanduser() / "batch-sizes.json"
        self._sizes: dict[str, BatchSize] = {}
        self._writing = asyncio.Lock()
        with contextlib.suppress(OSError, ValueError):
            self._sizes = _FORMAT.validate_json(self._file.read_bytes()) if self._file else {}

    def get(self, model: Deployment, device: Identity) -> BatchSize | None:
        return self._sizes.get(_key(model, device))

    async def keep(self, model: Deployment, device: Identity, size: BatchSize) -> None:
        self._sizes.pop(key := _key(model, device), None)
        self._sizes = dict([*self._sizes.items(), (key, size)][-MOST_ENTRIES:])
        if self._file:
            async with self._writing:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(
                        write_durably, self._file, _FORMAT.dump_json(self._sizes)
                    )


def _key(model: Deployment, device: Identity) -> str:
    """Give a digest of all that the best size depends on. A device is known by its memory."""
    sizes = [model.checkpoint.components[n].parameters for n in model.checkpoint.weighted(DENOISER)]
    options = replace(model.config.options, prompt_cache_bytes=0, lora_cache_bytes=0)
    kind = device.device.partition(":")[0], round(device.memory / 2**30), bool(model.offloaded)
    return hashlib.sha256(repr((model.config.source, sizes, options, kind)).encode()).hexdigest()
