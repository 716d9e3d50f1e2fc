"""A denoiser that is streamed or spread, against a resident one: its picture, memory and time."""

import functools
from typing import Any

from benchmarks.gpu.bench import Bench, Skipped, levels
from stages.checkpoint import DENOISER
from stages.runtime.devices import runtime

RESIDENT_SHARE = 0.4


def offload(bench: Bench) -> None:
    bench.require_accelerator()
    size = sum(bench.stages().denoiser.weights.values())
    saved = _compare(bench, memory_limits={DENOISER: RESIDENT_SHARE * size})
    bench.expect(saved > 0.9 * (1 - RESIDENT_SHARE) * size, "it takes more than its limit")


def spread(bench: Bench) -> None:
    """With `--gpus-per-denoiser 2`."""
    bench.require_accelerator()
    if runtime(bench.device).device_count() < 2:
        raise Skipped("it needs two GPUs")
    size = sum(bench.stages().denoiser.weights.values())
    bench.expect(_compare(bench, gpus_per_denoiser=2) > 0.3 * size, "the first GPU has too much")


def _compare(bench: Bench, **option: Any) -> int:
    """Give the bytes by which the option lowers what stays on the first GPU."""
    pictures, held, times, cuda = [], [], {}, runtime(bench.device)
    for name, options in (("resident", {}), ("with_it", option)):
        stages = None
        bench.unload()
        stages = bench.load(bench.folder, **options)
        pictures.append(stages.decoder.decode(bench.denoised(stages)[0]))
        held.append(cuda.memory_allocated(bench.device))
        times[name] = bench.step_ms(functools.partial(bench.denoised, stages), tries=1)
    bench.note(step_ms=times, held_bytes=held, error_of_255=(error := levels(*pictures)))
    bench.expect(error == 0, "it changes the picture")
    return int(held[0] - held[1])
