"""A discrete-event simulation of one server. Every decision is the real scheduler's or scaler's."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from dispatch import messages as m
from dispatch.cluster.placement import DeviceId, Needs, Node, Placement
from dispatch.cluster.scaler import SCALE_SECONDS, ScaleDown, Scaler
from dispatch.cluster.sizing import Rules, Size
from dispatch.dispatcher import PoolDispatcher
from dispatch.messages import PoolId, Stage, WorkerId
from dispatch.planning.hardware import Clock, Processor, SimulatedThread
from dispatch.planning.profiles import Profile
from dispatch.planning.traffic import Arrival
from dispatch.planning.workers import Overheads, SimulatedSample, SimulatedWorker
from dispatch.scheduling.health import PING_SECONDS
from dispatch.scheduling.scheduler import Scheduler

GPUS_ON_A_NODE = 8


class DoesNotFit(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    """A server to simulate. Its models are fine-tunes that share their encoders and decoders."""

    profile: Profile
    sizes: Mapping[Stage, Size]
    """A stage that is left out is fused."""
    gpus: int = 0
    gpu_bytes: float = math.inf
    budget: float | None = None
    """The value of `--memory-budget`, in bytes."""
    denoisers: Mapping[str, Size] = field(default_factory=dict)
    """The size of each model's denoiser pool, if there are several models."""
    slots: int = 8
    rules: Rules = field(default_factory=Rules)
    start_seconds: float = 30.0
    overheads: Overheads = field(default_factory=Overheads)
    degrees: tuple[int, int] = (1, 1)
    """The fewest and the most denoisers for one step."""
    other_sizes: Mapping[str, Profile] = field(default_factory=dict)
    """These are for requests that are larger than those of `profile`, by `Arrival.size`."""


@dataclass(frozen=True)
class SimulationResult:
    latencies: Sequence[float]
    """The latency of each request, in the order of arrival."""
    ends: Sequence[float]
    gpu_seconds: float
    """The total time in which GPUs had a worker, busy or not."""
    utilisation: float
    """The share of that time in which they computed."""
    coordinator: float
    """The share of the time in which the serving process was busy."""
    starts: int

    def percentile(self, percent: float) -> float:
        return sorted(self.latencies)[math.ceil(len(self.latencies) * percent / 100) - 1]

    def within(self, seconds: float) -> float:
        return sum(latency <= seconds for latency in self.latencies) / len(self.latencies)


class Simulator:
    """Owns a simulated clock and workers, and drives a real scheduler and scaler with them.

    It runs on the caller's thread, apart from any engine. Each pool's minimum of workers is ready
    from the start, and the constructor raises `DoesNotFit` unless they all get a device.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._profile = setup, setup.profile
        self._clock = clock = Clock()
        self._scheduler = Scheduler()
        self._placement = _placement(setup)
        self._scaler = Scaler(self._placement, setup.rules)
        self._cpu = Processor(clock, self._profile.cores or 1, self._profile.speedup)
        self._gpus: defaultdict[DeviceId, Processor] = defaultdict(lambda: Processor(clock))
        self._server = SimulatedThread(self._cpu)
        self._routes: dict[str, list[PoolId]] = {}
        self._workers: dict[WorkerId, SimulatedWorker] = {}
        self._starting: dict[WorkerId, object] = {}
        self._steps: dict[m.JobId, Counter[int]] = {}
        self._began: list[float] = []
        self._ends: dict[int, float] = {}
        self._arrivals: Sequence[Arrival] = ()
        self._closed_loop = False
        self._gpu_seconds = self._counted_at = 0.0
        self._starts = 0
        for model, size in (setup.denoisers or {"": setup.sizes[Stage.DENOISER]}).items():
            self._add(model, size)
        self._scale(0.0)
        for worker in self._scaler.unplaced:
            raise DoesNotFit(self._placement.explain_no_device(worker))

    def run(
        self, arrivals: Sequence[Arrival], clients: int = 0, until: float = 0
    ) -> SimulationResult:
        """Simulate until every request has ended, and at least until the time `until`.

        With `clients`, the arrival times are ignored, and each client sends its next request as
        soon as it has an answer.
        """
        self._arrivals, self._closed_loop = arrivals, bool(clients)
        for arrival in arrivals[: clients or None]:
            self._clock.after(0 if clients else arrival.time, self._arrive)
        if any(s.elastic for s in (*self._setup.sizes.values(), *self._setup.denoisers.values())):
            self._keep_scaling()
        self._keep_pinging()
        while len(self._ends) < len(arrivals) or self._clock.now < until:
            self._clock.advance()
        self._count_gpus()
        ends, seconds = [end for _, end in sorted(self._ends.items())], self._clock.now
        busy = sum(processor.busy_seconds for processor in self._gpus.values())
        return SimulationResult(
            latencies=[end - began for began, end in zip(self._began, ends, strict=True)],
            ends=ends,
            gpu_seconds=self._gpu_seconds,
            utilisation=busy / self._gpu_seconds if busy else self._cpu.busy_seconds / seconds,
            coordinator=self._server.seconds / seconds,
            starts=self._starts,
        )

    def _add(self, model: str, denoisers: Size) -> None:
        sizes = {**self._setup.sizes, Stage.DENOISER: denoisers}
        route = [PoolId(s, model if s is Stage.DENOISER else "") for s in Stage if s in sizes]
        self._routes[model] = route
        self._scheduler.add_model(model, route, PoolDispatcher(1, 1, 1, "max_free_slots"))
        for pool in route:
            weights = sum(self._profile.weights.get(s, 0) for s in self._stages(pool.stage))
            self._placement.needs[pool] = Needs(bool(self._setup.gpus), {}, weights)
            self._scaler.resize(pool, sizes[pool.stage])

    def _stages(self, stage: Stage) -> set[Stage]:
        return {stage, *(set(Stage) - set(self._setup.sizes) if stage is Stage.DENOISER else ())}

    # Jobs

    def _arrive(self) -> None:
        number, (_, model, samples, _) = len(self._began), self._arrivals[len(self._began)]
        self._began.append(self._clock.now)
        job = m.JobId("", str(number))
        self._steps[job] = Counter()
        steps, tokens = (profile := self._profile_of(job)).steps, profile.tokens
        submitted = m.Submitted(job, samples, 0, samples * steps * tokens, tokens, model=model)
        self._server.do(self._setup.overheads.job, partial(self._tell, submitted, model))

    def _profile_of(self, job: m.JobId) -> Profile:
        return self._setup.other_sizes.get(self._arrivals[int(job.name)].size, self._profile)

    def _hear(self, worker: SimulatedWorker, news: list[m.Event], cost: float, over: float) -> None:
        def tell() -> None:
            for event in news:
                self._tell(event, self._take_back(worker, event))

        # The cost of a long stretch of steps is spread out. In one piece it would delay hand-outs
        # more than any real report does.
        pieces = max(math.ceil(over / m.REPORT_SECONDS), 1)
        self._server.do(cost / pieces, tell)
        for number in range(1, pieces):
            self._clock.after(over * number / pieces, partial(self._server.do, cost / pieces))

    def _take_back(self, worker: SimulatedWorker, event: m.Event) -> str | None:
        """If the event ends an attempt, note the step that it reached and return its model."""
        hand_out = self._scheduler.hand_out(event.attempt) if isinstance(event, m.Outcome) else None
        if not hand_out:
            return None
        self._steps[hand_out.job][hand_out.samples[0]] = worker.samples.pop(hand_out.attempt).step
        return self._arrivals[int(hand_out.job.name)].model

    def _tell(self, event: m.Event, model: str | None = None) -> None:
        for decision in self._scheduler.handle(event, self._clock.now):
            self._carry_out(decision)
        if model is not None and any(map(self._scaler.asleep, self._routes[model])):
            self._scale(self._setup.start_seconds)

    def _carry_out(self, decision: m.Decision) -> None:
        call = self._setup.overheads.call
        match decision:
            case m.HandOut(attempt, worker, job, samples):
                sample = SimulatedSample(
                    attempt, self._profile_of(job), self._steps[job][samples[0]]
                )
                self._server.do(call / 2, partial(self._workers[worker].take, sample))
            case m.Pause(m.HandOut(attempt, worker)):
                self._server.do(call, partial(self._workers[worker].pause, attempt))
            case m.Lend(worker, peers):
                team = {peer: self._workers[peer] for peer in peers}
                self._server.do(call / 2, partial(self._workers[worker].borrow, decision, team))
            case m.Retire(loss):
                self._end_process(loss.worker)
            case m.End(job):
                self._ends[int(job.name)] = self._clock.now
                del self._steps[job]
                if self._closed_loop and len(self._began) < len(self._arrivals):
                    self._arrive()

    def _keep_pinging(self) -> None:
        """Simulate only the cost of pings, because simulated workers do not fail."""
        self._server.do(len(self._workers) * self._setup.overheads.call)
        if self._profile.cores:
            self._cpu.start(PING_SECONDS * self._setup.overheads.ray, lambda: None)
        idle = not self._steps and not self._closed_loop and len(self._began) < len(self._arrivals)
        quiet = self._arrivals[len(self._began)].time - self._clock.now if idle else 0
        self._clock.after(max(quiet, PING_SECONDS), self._keep_pinging)

    # Workers

    def _keep_scaling(self) -> None:
        self._scale(self._setup.start_seconds)
        self._clock.after(SCALE_SECONDS, self._keep_scaling)

    def _scale(self, start_seconds: float) -> None:
        self._count_gpus()
        decisions = self._scaler.decide(self._scheduler.loads(), self._clock.now)
        for worker in (change.worker for change in decisions if isinstance(change, ScaleDown)):
            if worker in self._workers:
                self._tell(m.Drain(worker))
            else:
                self._end_process(worker)
        for worker in self._placement.devices:
            if worker not in self._workers and worker not in self._starting:
                self._starting[worker] = process = object()
                self._clock.after(start_seconds, partial(self._become_ready, worker, process))

    def _become_ready(self, name: WorkerId, process: object) -> None:
        if self._starting.get(name) is not process:
            return
        del self._starting[name]
        setup, device = self._setup, self._placement.devices[name]
        self._starts += 1
        processor = self._cpu if device.gpu is None else self._gpus[device]
        stages = self._stages(name.stage)
        self._workers[name] = SimulatedWorker(stages, processor, self._hear, setup.overheads)
        self._scaler.note_ready(name, setup.start_seconds, self._clock.now)
        denoises = name.stage is Stage.DENOISER
        tokens = self._profile.batch * self._profile.tokens if denoises else None
        degrees = setup.degrees if denoises else (1, 1)
        self._tell(m.WorkerReady(name, setup.slots, tokens, denoises, degrees, device.node))

    def _end_process(self, worker: WorkerId) -> None:
        self._count_gpus()
        self._workers.pop(worker, None)
        self._starting.pop(worker, None)
        self._scaler.note_gone(worker)

    def _count_gpus(self) -> None:
        taken = {device for device in self._placement.devices.values() if device.gpu is not None}
        self._gpu_seconds += len(taken) * (self._clock.now - self._counted_at)
        self._counted_at = self._clock.now


def _placement(setup: Setup) -> Placement:
    placement = Placement({}, setup.budget)
    for first in range(0, setup.gpus or 1, GPUS_ON_A_NODE):
        name, gpus = str(first), min(setup.gpus - first, GPUS_ON_A_NODE)
        placement.nodes[name] = Node(name, name, cores=max(gpus, 1), room=10**6, gpus=gpus)
        placement.memory |= {(name, True): setup.gpu_bytes, (name, False): math.inf}
    return placement
