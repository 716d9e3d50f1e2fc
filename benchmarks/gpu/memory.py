"""What placement assumes of a card's memory, beside what the card shows."""

import gc
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from benchmarks.gpu.bench import Bench, levels
from dispatch.cluster.placement import CONTEXT_BYTES, HEADROOM
from stages import Work
from stages.checkpoint import DECODER, DENOISER, ENCODER, Checkpoint
from stages.media import made
from stages.options import Options
from stages.probe.examples import default_request
from stages.probe.footprint import find_footprint
from stages.runtime.devices import best_dtype, is_shared, release_memory, runtime

T = TypeVar("T")

COUNTING = ("cuda", "sim")
"""The devices that count their memory."""
LEFT_FREE = 2**27
_NEIGHBOUR = f"""
import time, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - {LEFT_FREE}, dtype=torch.uint8, device="cuda")
print(flush=True)
input()
time.sleep(1)
"""


def footprint(bench: Bench) -> None:
    """Each stage at the default size must fit in the room that placement would leave it."""
    bench.require(*COUNTING)
    options, size = Options(best_dtype=best_dtype(bench.device)), bench.case.size
    expected = find_footprint(Checkpoint.find(bench.folder), options, size)
    bench.expect(not expected.why_unknown, f"it could not be sized: {expected.why_unknown}")
    encoder, denoiser, decoder = bench.stages()
    request = default_request(encoder.runner.model.interceptors, "text", size, steps=2)

    taken = {}
    work, taken[ENCODER] = _peak(bench, lambda: encoder.encode(request, 0))
    [run], taken[DENOISER] = _peak(bench, lambda: denoiser.runner.complete([work]))
    _, taken[DECODER] = _peak(bench, lambda: decoder.decode(run.work()))

    card = runtime(bench.device)
    free, total = card.mem_get_info(bench.device)
    context = total - free - card.memory_reserved(bench.device)
    bench.note(context_bytes=context, expected_bytes=expected.activations, taken_bytes=taken)
    bench.expect(not is_shared(bench.device), "this process takes its own context for a neighbour")
    for stage, bytes_ in taken.items():
        room = CONTEXT_BYTES + HEADROOM * expected.activations.get(stage, 0)
        bench.expect(context + bytes_ <= room, f"the {stage} takes more than placement leaves it")


def sharing(bench: Bench) -> None:
    """Cached memory goes back, and a decode outlasts another process's peak without tiles."""
    bench.require("cuda")
    stages, card = bench.stages(), runtime(bench.device)
    [work] = bench.denoised(stages)
    expected = stages.decoder.decode(work)
    cached = card.memory_reserved() - card.memory_allocated()
    release_memory(bench.device)
    kept = card.memory_reserved() - card.memory_allocated()
    bench.note(cached_bytes=cached, kept_bytes=kept)
    bench.expect(kept < max(cached / 4, LEFT_FREE), "cached memory is not given back")

    command = [sys.executable, "-c", _NEIGHBOUR]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
        assert neighbour.stdin and neighbour.stdout
        bench.expect(neighbour.stdout.readline(), "the neighbour did not start")
        bench.expect(is_shared(bench.device), "the neighbour goes unnoticed")
        neighbour.stdin.write(b"\n")
        neighbour.stdin.flush()
        [run] = stages.decoder.runner.complete([work])
    bench.note(warnings=run.warnings)
    bench.expect(levels(made.pixels(run.result), expected) <= 1, "the picture changed")


def preview(bench: Bench) -> None:
    """It should cost a small part of what the whole video does."""
    encoder, denoiser, decoder = bench.stages()
    request = default_request(encoder.runner.model.interceptors, "text", bench.case.size, steps=2)
    [run] = denoiser.runner.complete([encoder.encode(request, 0)], steps=1)
    whole = replace(run.work(), cursor=run.estimate())
    frames = {}

    def decode(name: str, work: Work) -> float:
        return bench.seconds(lambda: frames.update({name: decoder.decode(work).shape[1]}))

    seconds = {"whole": decode("whole", whole)}
    seconds["preview"] = min(decode("preview", replace(whole, preview=True)) for _ in range(2))
    bench.note(frames=frames, decode_seconds=seconds)
    bench.expect(frames["preview"] == 1 < frames["whole"], "a preview decodes several frames")


def _peak(bench: Bench, action: Callable[[], T]) -> tuple[T, int]:
    """What it gives, and the most memory that it took from the card's other users."""
    card: Any = runtime(bench.device)
    gc.collect()
    release_memory(bench.device)
    card.reset_peak_memory_stats(bench.device)
    before = card.memory_reserved(bench.device)
    return action(), card.max_memory_reserved(bench.device) - before
