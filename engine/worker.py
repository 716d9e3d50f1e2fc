"""The Ray actor. Every stage uses this one class, and holds another set of weights."""

import asyncio
import gc
import os
import platform
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import psutil
import ray

from engine.errors import StartError
from engine.protocol import Assignment, Findings, Header, Identity, Progress
from stages import media
from stages.checkpoint import DECODER, DENOISER, ENCODER, Checkpoint
from stages.findings import Abilities
from stages.options import Options
from stages.work import Work

T = TypeVar("T")
FETCH_SECONDS = 60


class Worker:
    """Answers Ray on an event loop, and leaves the model to a `ModelThread`.

    Torch is imported inside methods, because the serving process imports this class too.
    A result is *returned*, as a payload and a header. The caller then owns both, so the payload
    outlives this actor, and it can read the header without loading the payload.
    """

    def __init__(self) -> None:
        # Until `load` is done. Imports make many objects that stay, and hardly any garbage.
        gc.disable()
        self._progress: asyncio.Queue[list[Progress]] = asyncio.Queue()
        # An abort or a pause can overtake its hand-out, or find it still fetching.
        self._aborted: deque[int] = deque(maxlen=1024)
        self._paused: deque[int] = deque(maxlen=1024)

    async def identify(self, device_name: str) -> Identity:
        import torch

        from engine.model_thread import ModelThread
        from stages.loading import automatic_dtype, choose_device

        loop = asyncio.get_running_loop()

        def report(news: list[Progress]) -> None:
            loop.call_soon_threadsafe(self._progress.put_nowait, news)

        self._thread = ModelThread(report)
        device = choose_device(device_name)
        name, memory = "cpu", psutil.virtual_memory().total
        if device.type == "cuda":
            name = f"cuda:{next(iter(ray.get_gpu_ids()), device.index)}"
            memory = torch.cuda.get_device_properties(device).total_memory
        return Identity(os.getpid(), platform.node(), name, memory, automatic_dtype(device))

    async def load(
        self, checkpoint: Checkpoint, stages: Collection[str], options: Options, whole: bool
    ) -> dict[str, int]:
        """Load the weights of these stages, and give their bytes by component."""
        from stages.model import Model
        from stages.runner import Runner

        _quieten_libraries()
        model = await self._on_model_thread(lambda: Model(checkpoint, stages, options))
        self._thread.runner = Runner(model, whole)
        gc.freeze()
        gc.enable()
        return model.weights

    @ray.method(num_returns=2)
    async def warm_up(self, source: list[Any]) -> tuple[Work, Findings]:
        """Take a small request through this worker's stages, continuing the work in `source`."""
        work = await source[0] if source else None
        return await self._on_model_thread(lambda: self._try_stages(work))

    async def measure(self) -> int:
        from stages.trial import measure_batch_tokens

        runner = self._thread.runner
        return await self._on_model_thread(lambda: measure_batch_tokens(runner, self._small))

    async def set_batch_tokens(self, tokens: int) -> None:
        self._thread.runner.batcher.batch_tokens = tokens

    async def set_threads(self, count: int) -> None:
        import torch

        self._thread.call(lambda: torch.set_num_threads(count))

    @ray.method(num_returns=2)
    async def run(self, assignment: Assignment, source: list[Any]) -> tuple[Any, Header]:
        """`source` holds the previous stage's work, in a list so that Ray does not fetch it."""
        from engine.model_thread import ABORTED

        work = Work(assignment.arguments, assignment.seed)
        if source:
            # The samples of a job share one encoding, and differ only in this.
            work = replace(await asyncio.wait_for(source[0], FETCH_SECONDS), seed=assignment.seed)
        if assignment.attempt in self._aborted:
            return None, ABORTED
        result = self._thread.begin(assignment.attempt, work)
        if assignment.attempt in self._paused:
            self._thread.pause(assignment.attempt)
        payload, header = await asyncio.wrap_future(result)
        if header.error or isinstance(payload, Work):
            return payload, header
        return await asyncio.to_thread(media.render, payload, assignment.rendition), header

    async def abort(self, attempt: int) -> None:
        self._aborted.append(attempt)
        self._thread.abort(attempt)

    async def pause(self, attempt: int) -> None:
        self._paused.append(attempt)
        self._thread.pause(attempt)

    async def progress(self) -> AsyncIterator[list[Progress]]:
        """Never ends, so its caller also learns at once when this process dies."""
        while True:
            yield await self._progress.get()

    async def _on_model_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.call(function))

    def _try_stages(self, work: Work | None) -> tuple[Work, Findings]:
        from stages import trial

        runner = self._thread.runner
        stages = runner.model.stages
        interface = abilities = None
        if ENCODER in stages:
            work = trial.first_work(runner)
            interface = trial.find_interface(runner, work)
        assert work
        if runner.whole:
            work, run = trial.shrink(runner, work)
            abilities = Abilities("it runs whole", "it runs whole")
        elif DENOISER in stages:
            abilities, work = trial.find_abilities(runner, work)
        if DECODER in stages:
            run = run if runner.whole else runner.complete([work])[0]
            if media.pixels(run.result).ndim != 4:
                raise StartError("it does not make still images, which are all that is served")
        self._small = work
        return work, Findings(interface, abilities)


def _quieten_libraries() -> None:
    """Their warnings quote prompts, and their progress bars would overwrite ours."""
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="diffusers")
