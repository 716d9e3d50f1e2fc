"""The real scheduler among workers that die, freeze and hang, over a slow and repeating network.

A seed decides everything. `python -m tests.dispatch.simulation SEED` replays one, event by event.
"""

import heapq
import itertools
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import Cause, Stage, WorkerId
from dispatch.scheduling.health import PING_SECONDS
from dispatch.scheduling.queues import Order
from tests.dispatch.promises import Promises
from tests.dispatch.world import scheduler_for

STALL_TIMEOUT = 8
TROUBLE_SECONDS = 60


@dataclass(eq=False)
class Process:
    worker: WorkerId
    step_seconds: float
    ready: bool = False
    trouble: str | None = None
    """dead, frozen or hung"""
    heard_at: float = 0.0
    ever_troubled: bool = False
    steps: dict = field(default_factory=dict)
    leaving: dict = field(default_factory=dict)
    progress: int = 0
    stepping: bool = False
    unanswered: list = field(default_factory=list)
    loan: m.Lend | None = None


class Simulation:
    def __init__(self, seed, trace=lambda *_: None):
        self.rng = rng = random.Random(seed)
        self.trace = trace
        sizes = rng.randint(0, 2), rng.randint(1, 3), rng.randint(0, 2)
        self.sizes = {stage: size for stage, size in zip(Stage, sizes, strict=True) if size}
        self.slots, self.can_pause = rng.randint(1, 4), rng.random() < 0.9
        policy = rng.choice(["round_robin", "max_free_slots", "least_work"])
        dispatcher = PoolDispatcher(1, 1, 1, policy)
        order = rng.choice(list(Order))
        self.scheduler = scheduler_for(self.sizes, dispatcher, order, STALL_TIMEOUT)
        self.degrees = rng.choice([(1, 1), (1, 1), (1, 2), (1, 4), (2, 3)])
        self.promises = Promises(list(self.sizes), self.slots, self.degrees[1])
        self.now, self.agenda, self.serial = 0.0, [], itertools.count()
        self.processes = {}
        self.jobs = {}
        self.seen = Counter()

    def run(self):
        rng = self.rng
        for stage, size in self.sizes.items():
            for index in range(size):
                self.start(WorkerId(stage, index))
        self.after(PING_SECONDS, self.tick)
        mishaps = [self.kill, self.freeze, self.hang, self.drain, self.resize, self.cancel]
        for action in [self.submit] * 10 + rng.choices([*mishaps, self.lose_tensors], k=10):
            self.after(rng.uniform(0, TROUBLE_SECONDS), action)
        while self.now < TROUBLE_SECONDS or not self.settled():
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < 5000, "it never settles"
            action(*arguments)
        self.promises.check_the_end(self.jobs)
        assert self.scheduler.serving()
        assert not any(self.scheduler.active(worker) for worker in self.processes)
        return self.seen

    def settled(self):
        if len(self.promises.endings) < len(self.jobs):
            return False
        wanted = {WorkerId(stage, i) for stage, size in self.sizes.items() for i in range(size)}
        return self.processes.keys() == wanted and all(
            self.scheduler.state(w) == "ready" and not p.trouble and not self.scheduler.active(w)
            for w, p in self.processes.items()
        )

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.serial), action, arguments))

    # The coordinator

    def tell(self, event):
        decisions = self.scheduler.handle(event, self.now)
        self.trace(f"{self.now:8.3f}", event, *decisions)
        self.promises.note(event)
        for decision in decisions:
            self.promises.check(decision, event)
            self.carry_out(decision)
        self.promises.check_the_teams()

    def tick(self):
        self.tell(m.Tick())
        self.after(PING_SECONDS, self.tick)
        for process in self.processes.values():
            if process.ready:
                assert self.now - process.heard_at <= 4 * PING_SECONDS + 1e-6, (
                    "its silence went unnoticed"
                )

    def carry_out(self, decision):
        self.seen[type(decision).__name__] += 1
        match decision:
            case m.HandOut(worker=worker):
                self.ask(worker, self.begin, decision, self.promises.saved_step(decision))
            case m.Abort(hand_out) | m.Pause(hand_out):
                self.ask(hand_out.worker, self.leave, hand_out, type(decision))
            case m.Save(hand_out):
                self.ask(hand_out.worker, self.save, hand_out)
            case m.Lend(worker):
                self.ask(worker, self.borrow, decision)
            case m.Ping(worker):
                self.ask(worker, self.answer_ping)
            case m.End(ending=ending):
                self.seen[ending] += 1
            case m.Retire(loss, delay):
                self.seen[loss.cause] += 1
                process = self.processes.pop(loss.worker)
                assert process.ever_troubled or loss.cause is Cause.DRAINED, "it was healthy"
                assert delay == 0 if loss.cause is Cause.DRAINED else 1 <= delay <= 30
                # A retired process may well go on, unaware, and its results arrive late.
                self.after(self.rng.uniform(0, 20), self.afflict, process, "dead")
                self.after(delay, self.start, loss.worker)

    def ask(self, worker, action, *arguments):
        self.after(0.002, self.receive, self.processes[worker], action, arguments)

    def hear(self, process, event):
        """The engine stops listening for a retired process's heartbeats. Results still arrive."""
        if not isinstance(event, m.Shared | m.TeamFailed):
            process.heard_at = self.now
        if hasattr(event, "attempt") or self.processes.get(process.worker) is process:
            self.tell(event)

    # The workers

    def start(self, worker):
        if worker not in self.processes and worker.index < self.sizes[worker.stage]:
            process = self.processes[worker] = Process(worker, self.rng.uniform(0.1, 0.8))
            self.tell(m.WorkerStarted(worker))
            self.after(self.rng.uniform(0, 12), self.receive, process, self.become_ready, ())

    def become_ready(self, process):
        process.ready = True
        denoises = process.worker.stage is Stage.DENOISER
        capacity = (self.slots, 8, self.can_pause, self.degrees) if denoises else ()
        if process.worker.stage is Stage.DECODER:
            capacity = (1, None, False, (1, self.degrees[1]))
        self.hear(process, m.WorkerReady(process.worker, *capacity))

    def receive(self, process, action, arguments):
        if process.trouble == "frozen":
            process.unanswered.append((action, arguments))
        elif process.trouble != "dead":
            action(process, *arguments)

    def send(self, process, event):
        self.after(
            self.rng.choice([0.001, 0.01, self.rng.uniform(0, 1.4)]), self.hear, process, event
        )
        if hasattr(event, "attempt") and self.rng.random() < 0.05:
            self.after(self.rng.uniform(0, 40), self.hear, process, event)

    def answer_ping(self, process):
        self.send(process, m.Heartbeat(process.worker, process.progress, bool(process.steps)))

    def begin(self, process, hand_out, step):
        if step is None:
            return self.send(process, m.TensorsLost(hand_out.attempt))
        process.progress += not process.steps
        process.steps[hand_out] = step
        if not process.stepping:
            process.stepping = True
            self.after(process.step_seconds, self.receive, process, self.step, ())

    def leave(self, process, hand_out, how):
        process.leaving[hand_out] = how

    def borrow(self, process, loan):
        process.loan = loan

    def share(self, process):
        """A step with peers gains by chance. One in trouble ends the loan, but not the step."""
        loan, peers = process.loan, [self.processes.get(peer) for peer in process.loan.peers]
        if not all(peer and not peer.trouble for peer in peers):
            process.loan, self.seen["TeamFailed"] = None, self.seen["TeamFailed"] + 1
            self.send(process, m.TeamFailed(process.worker, "a member hung up"))
        elif (degree := 1 + sum(not peer.steps for peer in peers)) > 1 and loan.size is not None:
            seconds = self.rng.uniform(1 / degree, 1.1)
            self.send(process, m.Shared(process.worker, loan.size, degree, 1, seconds, 1))

    def save(self, process, hand_out):
        if hand_out in process.steps and not process.trouble:
            self.send(process, m.Saved(hand_out.attempt, process.steps[hand_out], 1000))

    def step(self, process):
        if process.trouble:
            return
        process.progress += 1
        if process.loan:
            self.share(process)
        crowd = len(process.steps)
        for hand_out in list(process.steps):
            job, attempt, stage = self.jobs[hand_out.job], hand_out.attempt, process.worker.stage
            step = process.steps[hand_out] = process.steps[hand_out] + 1
            if job["kills"] == stage and (stage is not Stage.DENOISER or step == job["steps"]):
                return self.afflict(process, job["how"])
            if process.leaving.get(hand_out) is m.Abort:
                event = m.Failed(attempt)
            elif stage is Stage.DENOISER and crowd > job["fits_with"]:
                event = m.OutOfMemory(attempt)
            elif stage is not Stage.DENOISER or step >= job["steps"]:
                event = m.Finished(attempt, job["tokens"])
            elif hand_out in process.leaving:
                event = m.Paused(attempt)
            else:
                self.send(process, m.Stepped(attempt, job["tokens"], step, job["steps"]))
                continue
            self.promises.results[attempt] = step
            del process.steps[hand_out]
            self.send(process, event)
        process.stepping = bool(process.steps)
        if process.stepping:
            self.after(process.step_seconds, self.receive, process, self.step, ())

    def afflict(self, process, trouble):
        if process.trouble:
            return
        process.trouble, process.ever_troubled = trouble, True
        # Sometimes a whole machine goes, and then nobody says so.
        if trouble == "dead" and self.rng.random() < 0.8:
            self.send(process, m.WorkerLost(process.worker))

    def thaw(self, process):
        if process.trouble == "frozen":
            process.trouble = None
            for action, arguments in process.unanswered:
                self.after(0, self.receive, process, action, arguments)
            process.unanswered = []

    # What happens to them

    def anyone(self):
        return self.rng.sample(list(self.processes.values()), min(1, len(self.processes)))

    def submit(self):
        rng = self.rng
        job = m.JobId(rng.choice("ab"), str(len(self.jobs)))
        self.jobs[job] = {
            "steps": rng.randint(1, 14),
            "tokens": rng.choice([1, 2, 10]),
            "kills": rng.choice(list(self.sizes)) if rng.random() < 0.04 else None,
            "how": rng.choice(["dead", "hung"]),
            "fits_with": rng.choices([0, 1, 99], [1, 2, 30])[0],
        }
        self.tell(m.Submitted(job, rng.choice([1, 1, 3]), rng.choice([0, 0, 0, 1])))

    def cancel(self):
        if self.jobs:
            self.tell(m.Cancelled(self.rng.choice(list(self.jobs))))

    def kill(self):
        for process in self.anyone():
            self.afflict(process, "dead")

    def freeze(self):
        for process in self.anyone():
            self.afflict(process, "frozen")
            self.after(self.rng.uniform(0, 25), self.thaw, process)

    def hang(self):
        for process in self.anyone():
            if process.steps:
                self.afflict(process, "hung")

    def drain(self):
        for process in self.anyone():
            self.tell(m.Drain(process.worker))

    def resize(self):
        stage = self.rng.choice(list(self.sizes))
        self.sizes[stage] = self.rng.randint(1, 4)
        for worker in (WorkerId(stage, index) for index in range(4)):
            if worker.index < self.sizes[stage]:
                self.start(worker)
            else:
                self.tell(m.Drain(worker))

    def lose_tensors(self):
        self.promises.lose_tensors(self.rng)


if __name__ == "__main__":
    Simulation(int(sys.argv[1]), lambda *parts: print(*parts, sep="\n    ")).run()
