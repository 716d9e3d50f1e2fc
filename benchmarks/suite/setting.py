"""What every part of the suite is given."""

import functools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.harness import models
from benchmarks.harness.workloads import WORKLOADS, Workload
from stages.checkpoint import Checkpoint


@dataclass(frozen=True)
class Setting:
    scratch: Path
    rounds: int = 3
    scale: float = 1.0
    """Of the number of requests."""
    compile: bool = True
    sglang: Path | None = None
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))

    def count(self, requests: int) -> int:
        return max(2, round(requests * self.scale))

    def workload(self, name: str) -> Workload:
        return replace(WORKLOADS[name], turn=self.count(WORKLOADS[name].turn))

    def checkpoint(self, model: str) -> str:
        return _saved(model, self.scratch) if hasattr(models, model) else _downloaded(model)

    @property
    def best_flags(self) -> list[object]:
        """A denoiser for each core, beside one encoder and one decoder."""
        return ["--denoisers", self.cores, *["--compile"] * self.compile]


@functools.cache
def _saved(model: str, scratch: Path) -> str:
    getattr(models, model)().save_pretrained(scratch / model)
    return str(scratch / model)


@functools.cache
def _downloaded(hub_id: str) -> str:
    return str(Checkpoint.find(hub_id).folder)
