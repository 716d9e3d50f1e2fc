"""A worker. Every stage uses this one class, and each holds another set of weights."""

import asyncio
import importlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from dispatch.messages import Heartbeat, Lend, Report, WorkerId
from engine.errors import JobError, invalid
from engine.worker.protocol import (
    Assignment,
    Failure,
    Header,
    Identity,
    Lacking,
    LoadSpec,
    Receipt,
    Restart,
    WorkerStats,
    copy_of,
    file_of,
)
from stages.checkpoint import Checkpoint
from stages.errors import BadRequest, CheckpointError, one_line
from stages.media import rendering
from stages.media.files import PIECE_BYTES, LocalFile
from stages.media.inputs import holds_input, open_all
from stages.media.made import Made
from stages.options import BatchSize, Options
from stages.probe.results import Capabilities, DefaultSize, Footprint, ProbeResults, Ways
from stages.recipe import Lora, Recipe
from stages.runtime import packages
from stages.runtime.process import BUILDING_MODULES, keep_freed_memory, quieten_libraries
from stages.work import Cursor, Work

T = TypeVar("T")

FETCH_SECONDS = 10
SLOWEST_LINK = 5e6
"""In bytes a second. It limits a fetch, as Ray waits for minutes on a node that is cut off."""


class Worker:
    """Answers an executor's calls on an event loop, and leaves the models to a `ModelThread`.

    Torch is imported inside methods, because the serving process imports this class too.
    """

    def __init__(self, turn: AbstractContextManager[object] | None = None) -> None:
        keep_freed_memory()
        self._turn = turn or nullcontext()
        self._serving = False
        self._importing = asyncio.Lock()
        self._threads: int | None = None
        self._news: asyncio.Queue[list[Report] | Exception] = asyncio.Queue()
        # An abort or a pause can overtake its hand-out, or find it still fetching.
        self._aborted: deque[int] = deque(maxlen=1024)
        self._paused: deque[int] = deque(maxlen=1024)
        self._received: dict[int, dict[LocalFile, LocalFile]] = {}
        """By attempt, these are this worker's copies of the serving machine's files."""
        self._large: dict[int, rendering.Rendered] = {}

    async def pid(self) -> int:
        return os.getpid()

    async def ping(self, worker: WorkerId) -> tuple[Heartbeat, WorkerStats | None]:
        if not self._serving:
            return Heartbeat(worker), None
        return self._thread.heartbeat(worker), self._thread.stats()

    async def prepare(self, checkpoints: Collection[Checkpoint]) -> None:
        """Import what these models need, and leave the device alone."""

        def prepare() -> None:
            importlib.import_module("engine.worker.model_thread")
            importlib.import_module("stages.probe.warm_up")
            from stages.model.loading import import_classes

            for checkpoint in checkpoints:
                import_classes(checkpoint)

        async with self._importing:
            await asyncio.to_thread(prepare)

    async def identify(self, device_name: str) -> Identity:
        loop = asyncio.get_running_loop()

        def report(news: list[Report] | Exception) -> None:
            loop.call_soon_threadsafe(self._news.put_nowait, news)

        def look_around() -> Identity:
            from engine.worker.model_thread import ModelThread

            self._thread = ModelThread(report, self._turn)
            return _identify(device_name)

        # Importing takes long, and pings must be answered meanwhile.
        async with self._importing:
            return await asyncio.to_thread(look_around)

    async def load(self, load_spec: LoadSpec) -> dict[str, int]:
        """Load a model, unless it is here. Give the bytes of all weights, by component."""

        def load(checkpoint: Checkpoint) -> None:
            quieten_libraries()
            self._thread.load(replace(load_spec, checkpoint=checkpoint))

        if load_spec.id not in self._thread.runners:
            found = await asyncio.to_thread(load_spec.checkpoint.on_this_machine)
            await self._on_model_thread(lambda: load(found))
        return await self._on_model_thread(self._thread.weights)

    async def footprint(
        self, checkpoint: Checkpoint, options: Options, size: DefaultSize
    ) -> Footprint:
        def find(found: Checkpoint) -> Footprint:
            from stages.probe.footprint import find_footprint

            quieten_libraries()
            with BUILDING_MODULES:
                return find_footprint(found, options, size)

        found = await asyncio.to_thread(checkpoint.on_this_machine)
        return await self._on_model_thread(lambda: find(found))

    async def forget(self, model: str) -> None:
        await self._on_model_thread(lambda: self._thread.forget(model))

    async def warm_up(
        self,
        model: str,
        works: Mapping[str, Work],
        known: ProbeResults,
        first: bool,
        size: DefaultSize | None,
    ) -> tuple[Mapping[str, Work], ProbeResults]:
        from stages.probe.warm_up import FULL_SIZE, warm_up

        runner, explained = self._thread.runners[model], packages.explained()(warm_up)
        works, found = await self._on_model_thread(
            lambda: explained(runner, works, known, first, size)
        )
        self._smallest = next(iter(works.values()))
        self._typical = works.get(FULL_SIZE) or self._smallest
        return works, found

    async def try_lora(
        self, attempt: int, model: str, lora: Lora
    ) -> list[str] | JobError | Lacking:
        """Give the LoRA's warnings, or an error that says why it does not suit the model."""
        adapters, copies = (
            self._thread.runners[model].model.adapters,
            self._received.pop(attempt, {}),
        )
        if adapters.has_weights and not copies and (lacking := _lacking([file_of(lora)])):
            return lacking
        try:
            return await asyncio.to_thread(adapters.try_out, copy_of(lora, copies))
        except BadRequest as error:
            return invalid(None, f"the LoRA does not suit this model: {error.problem}")

    async def start_compiling(self, capabilities: Capabilities) -> None:
        from stages.probe.capabilities import start_compiling

        runner = self._thread.runner
        await self._on_model_thread(lambda: start_compiling(runner, self._typical, capabilities))

    async def find_ways(self) -> Ways:
        from stages.probe.ways import find_ways

        runner = self._thread.runner
        return await self._on_model_thread(lambda: find_ways(runner, self._smallest))

    async def open_to_peers(self) -> str:
        return await self._on_model_thread(self._thread.open_to_peers)

    async def borrow(self, lend: Lend, addresses: Sequence[str]) -> None:
        self._thread.borrow(lend, addresses)

    async def batch_size(self, learned: BatchSize | None) -> int | None:
        """Start from what another worker has learned. Give the most tokens in a pass."""
        batcher = self._thread.runner.batcher
        batcher.learned = learned
        return batcher.batch_tokens

    async def set_threads(self, count: int) -> None:
        if count != self._threads:
            self._threads = count
            self._thread.call(lambda: self._thread.set_share(count))

    async def receive(self, attempt: int, file: LocalFile, start: int, piece: bytes) -> None:
        """Take a piece of a file that `run` was lacking."""
        copies = self._received.setdefault(attempt, {})
        if file not in copies:
            copies[file] = LocalFile.anonymous()
        await asyncio.to_thread(copies[file].write, start, piece)

    async def read(self, attempt: int, output: int, start: int) -> bytes:
        """Give a piece of an output that `run` has left on this machine's disk."""
        file = self._large[attempt].outputs[output].file
        assert file
        return await asyncio.to_thread(file.read, start, PIECE_BYTES)

    async def release(self, attempt: int) -> None:
        self._received.pop(attempt, None)
        self._large.pop(attempt, None)

    async def run(self, assignment: Assignment, source: list[Any]) -> tuple[Any, Header | Lacking]:
        """Run one hand-out, and give its payload and its header.

        `source` has references to the work so far and to a later cursor. Either may be None. They
        are in a list, because Ray would fetch a bare reference with no time limit.
        """
        from engine.worker.model_thread import ABORTED

        try:
            if assignment.load_spec:
                await self.load(assignment.load_spec)
        except (CheckpointError, OSError) as error:
            self._received.pop(assignment.attempt, None)
            return None, Failure(
                JobError("unavailable", f"cannot load the model: {one_line(error)}")
            )
        adapters = self._thread.runners[assignment.model].model.adapters
        # While this is held, the LoRAs stay loaded, and so their files are not needed.
        loaded, files = adapters.loaded(assignment.recipe), assignment.files
        if assignment.recipe.loras and not loaded and adapters.has_weights:
            files += map(file_of, assignment.recipe.loras)
        copies = self._received.get(assignment.attempt, {})
        if lacking := _lacking([file for file in files if file not in copies]):
            return None, lacking
        if self._received.pop(assignment.attempt, None):
            assignment = assignment.with_copies(copies)
        if assignment.threads:
            await self.set_threads(assignment.threads)
        try:
            async with asyncio.timeout(FETCH_SECONDS + assignment.source_bytes / SLOWEST_LINK):
                work, cursor = [reference and await reference for reference in source]
        except Exception:  # Each executor has errors of its own for a lost payload.
            return None, Restart.TENSORS_LOST
        try:
            # The adapters are held here, so that they stay loaded until the sample has begun.
            arguments, _adapters = await self._prepare(assignment)
        except BadRequest as error:
            return None, Failure(invalid(error.field, error.problem))
        records, cursor = (work.records, cursor or work.cursor) if work else ((), cursor)
        # The samples of a job share one encoding, and differ only in their seeds.
        how = assignment.memory_kills, assignment.recipe, assignment.preview
        work = Work(arguments, assignment.seed, records, cursor, *how, in_pieces=True)
        if assignment.attempt in self._aborted:
            return None, ABORTED
        result = self._thread.begin(assignment, work)
        if assignment.attempt in self._paused:
            self._thread.pause(assignment.attempt)
        payload, header = await asyncio.wrap_future(result)
        await self._copies_are_done()
        if not isinstance(header, Receipt) or isinstance(payload, Work):
            return payload, header
        return await self._render(assignment, payload, header)

    async def _render(
        self, assignment: Assignment, made: Made, receipt: Receipt
    ) -> tuple[rendering.Rendered | None, Header]:
        spec, labels = assignment.output_spec, list[str | None]()
        if assignment.moderated:
            assert receipt.metered
            try:
                asked = assignment.model, made, spec, assignment.preview
                labels, seconds = await self._thread.screening.judge(*asked)
            except JobError as error:
                return None, Failure(error, metered=receipt.metered)
            [(attempt, spent)] = receipt.metered.spent
            receipt = replace(receipt, metered=self._thread.metered((attempt, spent + seconds)))
        withheld = [place for place, label in enumerate(labels) if label]
        rendered, told = await asyncio.to_thread(
            lambda: (rendering.render_all(made, spec, withheld), [*spec.warnings_about(made)])
        )
        told += (f"an output is black, as the moderator flagged it: {n}" for n in labels if n)
        if any(media.file for media in rendered.outputs):
            self._large[assignment.attempt] = rendered
        return rendered, replace(receipt, warnings=(*receipt.warnings, *told))

    async def _prepare(self, assignment: Assignment) -> tuple[Mapping[str, Any], object]:
        """Open the inputs and load what the recipe needs, while the model thread steps on."""
        model = self._thread.runners[assignment.model].model
        arguments, recipe = assignment.arguments, assignment.recipe

        def prepare() -> tuple[Mapping[str, Any], object]:
            if recipe.generator_device not in ("cpu", model.device.type):
                raise BadRequest("generator_device", "must be cpu, unless every worker has a GPU")
            return open_all(arguments), model.prepare(recipe)

        plain = recipe == Recipe() and not any(map(holds_input, arguments.values()))
        return (arguments, None) if plain else await asyncio.to_thread(prepare)

    async def abort(self, attempt: int, patience: float) -> bool:
        """Give False if one operation of a cancelled sample has gone on for `patience` seconds."""
        self._aborted.append(attempt)
        self._thread.abort(attempt)
        beat, since = None, time.monotonic()
        while self._thread.holds(attempt):
            if (now := self._thread.wasted_beat()) is None or now != beat:
                beat, since = now, time.monotonic()
            elif time.monotonic() - since > patience:
                return False
            await asyncio.sleep(0.1)
        return True

    async def pause(self, attempt: int) -> None:
        self._paused.append(attempt)
        self._thread.pause(attempt)

    async def save(self, attempt: int) -> tuple[Cursor | None, Receipt | None]:
        """Give the sample's cursor, or None if the sample has left this worker."""
        cursor = await self._on_model_thread(lambda: self._thread.cursor(attempt))
        await self._copies_are_done()
        return cursor, Receipt(step=cursor.step, size=cursor.nbytes) if cursor else None

    async def estimate(self, attempt: int) -> tuple[Work | None, Receipt | None]:
        """Give work that decodes to a preview, or None if the sample has left this worker."""
        return await self._on_model_thread(lambda: self._thread.estimate(attempt))

    async def progress(self) -> AsyncIterator[list[Report]]:
        """The engine always waits on this stream, and so learns at once when this process dies."""
        self._serving = True
        while True:
            if not isinstance(news := await self._news.get(), list):
                raise news
            yield news

    async def _copies_are_done(self) -> None:
        if copied := self._thread.copied:
            await asyncio.to_thread(copied.synchronize)

    async def _on_model_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.call(function))


def _lacking(files: Collection[LocalFile]) -> Lacking | None:
    missing = tuple(dict.fromkeys(file for file in files if not os.access(file, os.R_OK)))
    return Lacking(missing) if missing else None


def _identify(device_name: str) -> Identity:
    from stages.runtime.devices import best_dtype, choose_device, runtime

    device = choose_device(device_name)
    if device.type == "cpu":
        return Identity("cpu", psutil.virtual_memory().total, best_dtype(device))
    free, total = runtime(device).mem_get_info(device)
    return Identity(str(device), total, best_dtype(device), free)
