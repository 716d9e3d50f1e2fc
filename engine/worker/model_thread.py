"""The one thread of a worker that touches the model."""

import gc
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import psutil
import torch

from dispatch.messages import (
    REPORT_SECONDS,
    Heartbeat,
    Lend,
    Metered,
    Report,
    Stage,
    Stepped,
    WorkerId,
)
from dispatch.scheduling.previews import previews_due
from engine.errors import cancelled
from engine.worker.failures import explain
from engine.worker.free_cores import FreeCores
from engine.worker.inbox import Inbox
from engine.worker.loans import Loans
from engine.worker.protocol import (
    Assignment,
    DevicePoisoned,
    Failure,
    Header,
    LoadSpec,
    Receipt,
    Restart,
    WorkerStats,
)
from engine.worker.screening import Screening
from stages.batching.runner import Runner
from stages.checkpoint import DECODER, DENOISER
from stages.cut.records import StaleRecord
from stages.cut.run import Run
from stages.errors import BadRequest, one_line
from stages.features.parallel.peers import Peers
from stages.media import made
from stages.model.component_cache import ComponentCache
from stages.model.model import Model, weights_of
from stages.runtime import packages
from stages.runtime.devices import is_shared, release_memory, runtime
from stages.runtime.faults import is_out_of_memory, poisons_device
from stages.runtime.progress import ProgressCounter, is_compiling
from stages.runtime.stacks import under_root
from stages.runtime.stopwatch import Stopwatch
from stages.work import Cursor, Work

T = TypeVar("T")
Result = tuple[Any, Header]

ABORTED = Failure(cancelled())


@dataclass
class _Sample:
    assignment: Assignment
    work: Work
    runner: Runner
    result: Future[Result] = field(default_factory=Future)
    began: float = 0.0
    spent: float = 0.0
    """This is its share of the time that this worker and its helpers have computed."""
    reported: int = 0
    pausing: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)

    def has_urgent_news(self, run: Run) -> bool:
        """The scheduler acts on the first step, on the last, and when a preview falls due."""
        if self.reported == self.work.step or run.step >= run.steps - 1:
            return True
        wanted = self.assignment.previews
        due = (previews_due(step, run.steps, wanted) for step in (self.reported, run.step))
        return next(due) < next(due)


class ModelThread:
    """Owns a worker's models and samples, and the one thread that touches them.

    Between any two forward passes it makes the calls in its inbox. Other threads may use its
    methods, except those that say "only on this thread", which go through `call`.
    """

    def __init__(
        self,
        report: Callable[[list[Report] | Exception], None],
        turn: AbstractContextManager[object],
    ) -> None:
        """It computes only within `turn`, which keeps apart the workers of one process."""
        self._turn = turn
        self._stopped = False
        self.runners: dict[str, Runner] = {}
        self.copied: Any = None
        """With pinned copies, no work from this thread may be read before this device event."""
        self._component_cache = ComponentCache()
        self._loans: Loans | None = None
        self._loading = False
        self._report = report
        self._reported_at = 0.0
        self._inbox = Inbox()
        self.screening = Screening(self._inbox.put, self._timed)
        self._samples: dict[Run, _Sample] = {}
        self._unanswered: dict[int, _Sample] = {}
        self._progress = ProgressCounter()
        self._free_cores = FreeCores()
        self._share = 0
        self._busy = Stopwatch()
        self._slowest_step = 0.0
        self._last_stats = time.monotonic(), 0.0
        threading.Thread(target=under_root, args=[self._serve], name="model", daemon=True).start()

    @property
    def runner(self) -> Runner:
        """The runner of a denoiser, which always has exactly one model."""
        [runner] = self.runners.values()
        return runner

    def load(self, load_spec: LoadSpec) -> None:
        """Only on this thread, as other models' modules must be at rest."""
        if load_spec.id in self.runners:
            return
        self._loading = True
        try:
            with packages.explained():
                parts = load_spec.checkpoint, load_spec.stages, load_spec.options
                model = Model(*parts, self._component_cache, load_spec.keys, self._progress)
                if load_spec.moderation:
                    self.screening.load(load_spec.id, load_spec.moderation, model.device)
        finally:
            self._loading = False
        model.id, model.peers = load_spec.id, self._loans.peers if self._loans else None
        # The table is replaced and not changed, since heartbeats read it from another thread.
        self.runners = {**self.runners, load_spec.id: Runner(model, load_spec.whole)}

    def forget(self, model: str) -> None:
        self.runners = {name: runner for name, runner in self.runners.items() if name != model}
        self.screening.forget(model)
        gc.collect()  # A pipeline is full of cycles.

    def open_to_peers(self) -> str:
        """Only on this thread. Give the address at which other workers can ask this one to help."""

        def is_free(model: str) -> bool:
            return model in self.runners and not (self._unanswered or self._loading)

        def schedule(model: str, part: Callable[[Model | None], None]) -> None:
            found = self.runners[model].model if model in self.runners else None

            def help() -> None:
                self._timed(lambda: part(found))

            self._inbox.put(help)

        models = [runner.model for runner in self.runners.values()]
        self._loans = Loans(Peers(models[0].device, is_free, schedule))
        for model in models:
            model.peers = self._loans.peers
        return self._loans.peers.address

    def borrow(self, lend: Lend, addresses: Sequence[str]) -> None:
        def borrow() -> None:
            assert self._loans
            self._report_on_loan()
            self._loans.begin(lend, addresses)

        self._inbox.put(borrow)

    def set_share(self, cores: int) -> None:
        """Only on this thread. It uses fewer while other programs keep them busy."""
        self._share = cores
        torch.set_num_threads(cores)

    def metered(self, *spent: tuple[int, float]) -> Metered:
        return Metered(self._busy.seconds, spent)

    def weights(self) -> dict[str, int]:
        return weights_of(runner.model for runner in self.runners.values())

    def heartbeat(self, worker: WorkerId) -> Heartbeat:
        busy = bool(self._unanswered) or self.screening.busy
        busy = busy and not (self._loading or is_compiling())
        tokens = self.runner.batcher.batch_tokens if worker.stage is Stage.DENOISER else None
        adapters = frozenset(self._adapters())
        return Heartbeat(worker, self._progress.count, busy, self._slowest_step, tokens, adapters)

    def stats(self) -> WorkerStats:
        runners = self.runners.values()
        now, in_model = time.monotonic(), sum(r.batcher.in_model.seconds for r in runners)
        (then, before), self._last_stats = self._last_stats, (now, in_model)
        share = round((in_model - before) / (now - then), 3)
        held, compilers = self._adapters(), [r.model.compiler for r in runners if r.model.compiler]
        # Each counter is copied in one operation, since the model's thread adds to it.
        batches = sum((Counter(dict(r.batcher.batch_sizes)) for r in runners), Counter[int]())
        return WorkerStats(
            model_share=share,
            compiling=any(compiler.busy for compiler in compilers),
            compiled_calls=sum(compiler.compiled_calls for compiler in compilers),
            compile_error=next((compiler.error for compiler in compilers if compiler.error), None),
            batch_size=next(
                (r.batcher.learned for r in runners if DENOISER in r.model.stages), None
            ),
            why_alone=next((r.batcher.parallel.why_alone for r in runners), None),
            loras=len(held),
            lora_bytes=sum(held.values()),
            busy_seconds=round(self._busy.seconds, 3),
            batches=dict(batches),
            cache_hits=sum(runner.model.prompt_cache.hits for runner in runners),
            cache_misses=sum(runner.model.prompt_cache.misses for runner in runners),
            resident_bytes=next((r.model.placer.resident_bytes for r in runners), None),
            memory_bytes=_memory_bytes(next((r.model.device for r in runners), None)),
        )

    def _adapters(self) -> dict[str, int]:
        return {k: n for r in self.runners.values() for k, n in r.model.adapters.held.items()}

    def call(self, function: Callable[[], T]) -> Future[T]:
        return self._inbox.call(function)

    def begin(self, assignment: Assignment, work: Work) -> Future[Result]:
        """The result is work for the next stage, or what was made, after the last."""
        sample = _Sample(assignment, work, self.runners[assignment.model], reported=work.step)
        if not self._unanswered:
            self._progress.beat()
        self._unanswered[assignment.attempt] = sample
        sample.result.add_done_callback(lambda _: self._unanswered.pop(assignment.attempt, None))
        self._inbox.put(lambda: self._begin(sample))
        return sample.result

    def cursor(self, attempt: int) -> Cursor | None:
        """Only on this thread."""
        return next(
            (self._work_of(run, self._samples[run]).cursor for run in self._runs_of(attempt)), None
        )

    def estimate(self, attempt: int) -> tuple[Work | None, Receipt | None]:
        """Only on this thread."""
        for run in self._runs_of(attempt):
            if cursor := run.estimate():
                work = replace(run.work(), arguments={}, cursor=cursor)
                return work, Receipt(step=run.step, steps=run.steps, size=work.nbytes)
        return None, None

    def abort(self, attempt: int) -> None:
        """Drop the sample. A pass that serves no other sample ends at its next block."""
        if sample := self._unanswered.get(attempt):
            sample.cancelled.set()
            self._progress.between_blocks = self._leave_if_unwanted
        self._inbox.put(lambda: self._abort(attempt))

    def holds(self, attempt: int) -> bool:
        return attempt in self._unanswered

    def wasted_beat(self) -> int | None:
        """Give the progress count, but only if every sample in the running pass is cancelled."""
        runs = [run for r in self.runners.values() for run in r.current or list(r.waiting)]
        return self._progress.count if _all_cancelled(runs) and not self._loading else None

    def pause(self, attempt: int) -> None:
        """Hand the sample back with a cursor, but not before it has gained a step here."""
        self._inbox.put(lambda: self._pause(attempt))

    def stop(self) -> Future[None]:
        """Abort every sample, drop every model, and end the thread."""

        def stop() -> None:
            self.runners, self._stopped = {}, True

        for attempt in list(self._unanswered):
            self.abort(attempt)
        return self.call(stop)

    def _serve(self) -> None:
        try:
            while not self._stopped:
                if self._inbox.empty() and not self._samples:
                    self._free_cores.note_rest()
                    self._make_way()
                action = (
                    self._advance if self._samples and self._inbox.empty() else self._inbox.get()
                )
                with self._turn:
                    action()
                # It may hold a sample's tensors, and the next action may be long in coming.
                del action
        except BaseException as error:
            # The worker is then replaced. Without this thread it would never finish its work.
            if poisons_device(error):
                return self._report(DevicePoisoned(one_line(error)))
            traceback.print_exc()
            self._report(RuntimeError(f"its model thread failed: {one_line(error)}"))

    def _advance(self) -> None:
        """The samples of a pass pay for it by their tokens."""
        runner = next(iter(self._samples.values())).runner
        calls = {run: run.call for run in runner.waiting}
        moved, seconds = self._timed(runner.advance)
        tokens = [call.tokens if moved[1:] and (call := calls[run]) else 1 for run in moved]
        for run, own in zip(moved, tokens, strict=True):
            self._samples[run].spent += seconds * own / sum(tokens)
        self._settle(moved)

    def _leave_if_unwanted(self) -> None:
        if _all_cancelled([run for runner in self.runners.values() for run in runner.current]):
            raise cancelled()

    def _make_way(self) -> None:
        """An idle worker's cached memory is of no use to it, and may be what a neighbour lacks."""
        for device in {runner.model.device for runner in self.runners.values()}:
            if is_shared(device):
                release_memory(device)

    def _fit_threads(self) -> None:
        if self._loans and self._loans.is_sharing:
            # The cores that its own peers keep busy would look taken.
            self._free_cores.note_rest()
        elif self._share > 1:
            self._free_cores.note_work(time.monotonic())
            count = min(self._share, self._free_cores.count or self._share)
            if count != torch.get_num_threads():
                torch.set_num_threads(count)
        else:
            self._free_cores.note_rest()

    def _timed(self, step: Callable[[], T]) -> tuple[T, float]:
        """Also give the seconds that it cost, with those of the workers that helped."""
        self._fit_threads()
        began, helped = time.perf_counter(), self._helped_seconds
        with self._busy:
            result = step()
        seconds = time.perf_counter() - began
        self._slowest_step = max(self._slowest_step, seconds)
        self._progress.beat()
        return result, seconds + self._helped_seconds - helped

    @property
    def _helped_seconds(self) -> float:
        return self._loans.peers.helped_seconds if self._loans else 0

    def _begin(self, sample: _Sample) -> None:
        sample.began = time.perf_counter()
        pass_order, sharing = sample.assignment.pass_order, sample.assignment.sharing
        start = sample.runner.start
        run, sample.spent = self._timed(
            lambda: start(sample.work, None, pass_order, sharing, sample.cancelled)
        )
        self._samples[run] = sample
        self._settle([run])

    def _abort(self, attempt: int) -> None:
        for run in self._runs_of(attempt):
            self._samples[run].runner.drop(run)
            self._samples.pop(run).result.set_result((None, ABORTED))
        if not any(sample.cancelled.is_set() for sample in list(self._unanswered.values())):
            self._progress.between_blocks = None

    def _pause(self, attempt: int) -> None:
        for run in self._runs_of(attempt):
            self._samples[run].pausing = True
            self._settle([run])

    def _runs_of(self, attempt: int) -> list[Run]:
        return [run for run, s in self._samples.items() if s.assignment.attempt == attempt]

    def _settle(self, moved: list[Run]) -> None:
        results = []
        for run in moved:
            sample = self._samples[run]
            paused = sample.pausing and not run.ended and run.step > sample.work.step
            if paused or run.ended:
                sample.runner.drop(run)
                results.append((self._samples.pop(run), self._conclude(run, sample, paused)))
        if self._loans and (results or self._loans.has_urgent_news):
            self._report_on_loan()
        # They leave together, so that they travel together and reach the next stage as a batch.
        for sample, result in results:
            sample.result.set_result(result)
        news = {run: s for run, s in self._samples.items() if run.step > s.reported}
        urgent = any(sample.has_urgent_news(run) for run, sample in news.items())
        if urgent or (news and time.monotonic() - self._reported_at > REPORT_SECONDS):
            attempts = ((sample.assignment.attempt, run) for run, sample in news.items())
            steps = [Stepped(a, r.tokens or 1, r.step, r.steps) for a, r in attempts]
            spent = ((s.assignment.attempt, s.spent) for s in self._samples.values())
            self._report([self.metered(*spent), *steps])
            self._reported_at = time.monotonic()
            self._report_on_loan()
            for run, sample in news.items():
                sample.reported = run.step

    def _report_on_loan(self) -> None:
        if self._loans and (news := self._loans.take_news()):
            self._report(news)

    def _work_of(self, run: Run, sample: _Sample) -> Work:
        model = sample.runner.model
        work = run.work(model.pins_copies)
        if model.pins_copies:
            (copied := runtime(model.device).Event()).record()
            self.copied = copied
        return work

    def _conclude(self, run: Run, sample: _Sample, paused: bool) -> Result:
        metered = self.metered((sample.assignment.attempt, sample.spent))
        try:
            if run.error:
                raise run.error
            payload: Any
            if DECODER in sample.runner.model.stages and not paused:
                take = made.latents if sample.work.recipe.gives_latents else made.Made.of
                payload = take(run.result)
                if payload.pictures[1:] and isinstance(sample.work.arguments.get("image"), list):
                    raise BadRequest("image", "this model takes only one")
            else:
                # Every hand-out brings the arguments along, with the inputs still as files.
                payload = replace(self._work_of(run, sample), arguments={})
        except StaleRecord:
            return None, Restart.STALE_ENCODING
        except Exception as error:
            if poisons_device(error):
                raise
            shared = is_out_of_memory(error) and is_shared(sample.runner.model.device)
            return None, Failure(explain(error, run, sample.work), shared, metered)
        receipt = Receipt(step=run.step, steps=run.steps, size=payload.nbytes, tokens=run.tokens)
        seconds, notes = time.perf_counter() - sample.began, tuple(run.warnings)
        receipt = replace(receipt, seconds=seconds, warnings=notes, parallel=run.parallel)
        return payload, replace(receipt, paused=paused, metered=metered)


def _all_cancelled(runs: list[Run]) -> bool:
    return bool(runs) and all(run.cancelled and run.cancelled.is_set() for run in runs)


def _memory_bytes(device: torch.device | None) -> int:
    if device and device.type != "cpu":
        return int(runtime(device).memory_reserved(device))
    return psutil.Process().memory_info().rss
