"""What a check works with: the device, one model, and a place for its findings."""

import functools
import gc
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline

from benchmarks.gpu.checklist import Settings
from benchmarks.harness import full_size, models
from stages import Decoder, Denoiser, Encoder, Work, demo
from stages.checkpoint import Checkpoint
from stages.model.loading import choose_dtypes
from stages.options import Options
from stages.probe.results import DefaultSize
from stages.runtime.devices import choose_device, release_memory, runtime, synchronize

FLUX_BYTES = 34e9


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Case:
    build: Callable[[], Any]
    arguments: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    """What it is published in."""
    size: DefaultSize = field(default_factory=DefaultSize)


class Stages(NamedTuple):
    encoder: Encoder
    denoiser: Denoiser
    decoder: Decoder


class Bench:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.figures: dict[str, Any] = {}
        self.problems: list[str] = []
        self._model: str | None = None
        self._stages: Stages | None = None

    def begin(self, model: str | None) -> None:
        self.figures, self.problems = {}, []
        if model != self._model:
            self._model = model
            self.unload()

    def note(self, **figures: Any) -> None:
        self.figures |= figures

    def expect(self, holds: object, otherwise: str) -> None:
        if not holds:
            self.problems.append(otherwise)

    def require_accelerator(self) -> None:
        if self.device.type == "cpu":
            raise Skipped("it needs a GPU")

    def require(self, *devices: str) -> None:
        if self.settings.device not in devices:
            raise Skipped("it needs a GPU")

    @functools.cached_property
    def device(self) -> torch.device:
        return choose_device(self.settings.device)

    @property
    def case(self) -> Case:
        assert self._model
        return (_THIN | (_TINY if self.settings.tiny else self._full_size()))[self._model]

    @property
    def folder(self) -> Path:
        """The model's checkpoint, which takes the place of the one before."""
        models_folder = self.settings.scratch / "models"
        if not (folder := models_folder / str(self._model)).exists():
            shutil.rmtree(models_folder, ignore_errors=True)
            self._save(models_folder / "unfinished")
            (models_folder / "unfinished").rename(folder)
            self.unload()
        return folder

    def dtypes(self) -> dict[str, str]:
        """Those that a server would choose."""
        return choose_dtypes(Checkpoint.find(self.folder), Options(), self.device)

    def stock(self, folder: Path | None = None) -> Any:
        """It takes the place of the stages on the device."""
        dtypes = {name: getattr(torch, dtype) for name, dtype in self.dtypes().items()}
        self.unload()
        pipeline = DiffusionPipeline.from_pretrained(folder or self.folder, dtype=dtypes)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline.to(self.device)

    def stages(self) -> Stages:
        self._stages = self._stages or self.load(self.folder, compile=self.settings.compile)
        return self._stages

    def load(self, folder: Path, **options: Any) -> Stages:
        device, kernels = self.settings.device, self.settings.scratch / "kernels"
        denoiser = Denoiser(folder, device=device, compile_dir=kernels, **options)
        return Stages(Encoder(folder, device=device), denoiser, Decoder(folder, device=device))

    def unload(self) -> None:
        self._stages = None
        gc.collect()
        if "device" in vars(self):
            release_memory(self.device)

    def arguments(self, steps: int | None = None) -> dict[str, Any]:
        count = steps or self.settings.steps
        return {"prompt": "a photo of a cat", "num_inference_steps": count, **self.case.arguments}

    def denoised(self, stages: Stages, steps: int | None = None, samples: int = 1) -> list[Work]:
        works = [stages.encoder.encode(self.arguments(steps), seed) for seed in range(samples)]
        return stages.denoiser.denoise(works)

    def seconds(self, action: Callable[[], Any]) -> float:
        synchronize(self.device)
        began = time.perf_counter()
        action()
        synchronize(self.device)
        return time.perf_counter() - began

    def step_ms(self, run: Callable[[int], Any], steps: int | None = None, tries: int = 2) -> float:
        """From the difference between a long run and a short one, in which all else cancels."""
        steps = steps or self.settings.steps
        short, long = (
            min(self.seconds(functools.partial(run, count)) for _ in range(tries))
            for count in (steps, 2 * steps)
        )
        return round((long - short) / steps * 1000, 3)

    def _full_size(self) -> dict[str, Case]:
        """On a small card FLUX has fewer blocks, and Wan has on any. Their activations stay."""
        room = FLUX_BYTES / 0.7
        if self.device.type != "cpu":
            room = runtime(self.device).mem_get_info(self.device)[1]
        depth = min(1, 0.7 * room / FLUX_BYTES)
        return {
            "sd-1.5": Case(full_size.sd_15, dtype=torch.float16),
            "sdxl": Case(full_size.sdxl, dtype=torch.float16),
            "flux.1": Case(lambda: full_size.flux_1(depth)),
            "shallow-flux": Case(lambda: full_size.flux_1(0.1)),
            "wan-2.2": Case(lambda: full_size.wan_22(0.05), {"num_frames": 9}),
        }

    def _save(self, folder: Path) -> None:
        """Built on the device and in the dtype, since FLUX in float32 on the host takes minutes."""
        torch.manual_seed(0)
        if self.settings.tiny or self._model in _THIN:
            self.case.build().save_pretrained(folder)
            return
        torch.set_default_dtype(self.case.dtype)
        try:
            with self.device:
                pipeline = self.case.build()
        finally:
            torch.set_default_dtype(torch.float32)
        pipeline.save_pretrained(folder)


def levels(array: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, of 255."""
    return float(np.abs(array - expected).max() * 255)


_SMALL = {"width": 64, "height": 64}
_SMALL_FLUX = Case(models.flux_9m, _SMALL | {"max_sequence_length": 16}, size=DefaultSize(128, 128))
_TINY = {
    "sd-1.5": Case(lambda: DiffusionPipeline.from_pretrained(demo.CHECKPOINT)),
    "sdxl": Case(models.sdxl_23m, _SMALL),
    "flux.1": _SMALL_FLUX,
    "shallow-flux": _SMALL_FLUX,
    "wan-2.2": Case(models.small_wan, _SMALL | {"num_frames": 9}, size=DefaultSize(64, 64, 17)),
}
_THIN = {
    "thin-flux": Case(models.thin_flux, _SMALL | {"max_sequence_length": 16}),
    "thin-sdxl": Case(models.thin_sdxl, _SMALL),
}
