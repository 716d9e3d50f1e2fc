"""Fake workers around the real scheduler, which check its promises at every event."""

from collections import Counter

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import JobId, Stage, WorkerId
from dispatch.scheduling.queues import Order
from dispatch.scheduling.scheduler import Scheduler


def scheduler_for(stages, dispatcher, *settings, **keywords):
    scheduler = Scheduler(*settings, **keywords)
    scheduler.add_model("", [m.PoolId(stage) for stage in stages], dispatcher)
    return scheduler


class World:
    def __init__(
        self,
        sizes=(1, 1, 1),
        slots=2,
        budget=None,
        policy="max_free_slots",
        order=Order.OLDEST,
        can_pause=True,
    ):
        self.route = [stage for stage, size in zip(Stage, sizes, strict=True) if size]
        dispatcher = PoolDispatcher(*(max(1, size) for size in sizes), policy)
        self.scheduler = scheduler_for(self.route, dispatcher, order)
        self.slots, self.budget, self.can_pause = slots, budget, can_pause
        self.workers = [WorkerId(s, i) for s, n in zip(Stage, sizes, strict=True) for i in range(n)]
        self.now = 0.0
        self.alive = set()
        self.held = {}
        self.told = {}
        self.jobs = {}
        self.reached = {}
        self.steps_done = Counter()
        self.nearly_done = set()
        self.attempts = set()
        self.started = []
        self.endings = {}
        self.retired = []
        self.pauses = 0
        self.calm = order is Order.OLDEST
        """Whether a higher priority has so far been the only possible reason to pause a sample."""
        for worker in self.workers:
            self.revive(worker)

    def submit(self, name, tenant="", samples=1, priority=0, steps=3, tokens=1):
        job = JobId(tenant, name)
        self.jobs[job] = {
            "samples": samples,
            "priority": priority,
            "steps": steps,
            "tokens": tokens,
        }
        self.reached.update({(job, index): 0 for index in range(samples)})
        self.tell(m.Submitted(job, samples, priority, work=samples * steps * tokens))
        return job

    def revive(self, worker):
        self.alive.add(worker)
        denoises = worker.stage is Stage.DENOISER
        self.tell(
            m.WorkerReady(worker, *((self.slots, self.budget, self.can_pause) if denoises else ()))
        )

    def kill(self, worker, cause=m.Cause.DIED):
        self.alive.discard(worker)
        self.held = {a: h for a, h in self.held.items() if h.worker != worker}
        self.tell(m.WorkerLost(worker, cause))

    def work(self, attempt, fail=False):
        """Have a worker do the next thing for one of its hand-outs."""
        hand_out = self.held[attempt]
        job, sample = self.jobs[hand_out.job], (hand_out.job, hand_out.samples[0])
        if fail or self.told.get(attempt) is m.Abort:
            event = m.Failed(attempt)
        elif hand_out.worker.stage is not Stage.DENOISER:
            event = m.Finished(attempt, job["tokens"])
        else:
            self.steps_done[sample] += 1
            left = job["steps"] - self.steps_done[sample]
            if left <= 0:
                event = m.Finished(attempt, job["tokens"])
            elif self.told.get(attempt) is m.Pause:
                event = m.Paused(attempt)
            else:
                if left == 1:
                    self.nearly_done.add(attempt)
                return self.tell(
                    m.Stepped(attempt, job["tokens"], self.steps_done[sample], job["steps"])
                )
        del self.held[attempt]
        self.tell(event)

    def tick(self, seconds=1.0):
        """Every worker does one thing for each of its hand-outs."""
        self.now += seconds
        for attempt in list(self.held):
            self.work(attempt)

    def settle(self):
        for _ in range(10_000):
            if not self.held:
                return
            self.tick()
        raise AssertionError("the work never ends")

    def on(self, stage):
        return [hand_out for hand_out in self.held.values() if hand_out.worker.stage is stage]

    def waiting_for(self, stage):
        if stage not in self.route:
            return []
        place = self.route.index(stage)
        running = {(h.job, index) for h in self.held.values() for index in h.samples}
        return [s for s, reached in self.reached.items() if reached == place and s not in running]

    def tell(self, event):
        self.calm &= not isinstance(event, m.WorkerLost | m.Drain | m.OutOfMemory)
        decisions = self.scheduler.handle(event, self.now)
        for decision in decisions:
            self._carry_out(decision, event)
        self._check_that_nobody_idles()
        return decisions

    def _carry_out(self, decision, event):
        match decision:
            case m.HandOut(attempt, worker, job, samples):
                assert worker in self.alive
                assert attempt not in self.attempts
                assert all((job, i) in self.waiting_for(worker.stage) for i in samples)
                self.attempts.add(attempt)
                self.held[attempt] = decision
                self._check_booking(worker)
            case m.Accept(hand_out):
                assert hand_out.attempt == event.attempt
                for index in hand_out.samples:
                    assert self.route[self.reached[hand_out.job, index]] is hand_out.worker.stage
                    self.reached[hand_out.job, index] += isinstance(event, m.Finished)
            case m.Abort(hand_out) | m.Pause(hand_out):
                assert hand_out.attempt in self.held
                self.told[hand_out.attempt] = type(decision)
                if isinstance(decision, m.Pause):
                    self.pauses += 1
                    rivals = [self.jobs[j]["priority"] for j, _ in self.waiting_for(Stage.DENOISER)]
                    if self.calm:
                        assert max(rivals) > self.jobs[hand_out.job]["priority"]
            case m.Retire(loss):
                self.retired.append(loss.worker)
            case m.Start(job):
                assert job not in self.started
                self.started.append(job)
            case m.End(job, ending):
                assert job not in self.endings, "a job ended twice"
                self.endings[job] = ending
                reached = [self.reached.pop((job, i)) for i in range(self.jobs[job]["samples"])]
                assert (ending is m.Ending.SUCCEEDED) == (set(reached) == {len(self.route)})

    def _check_booking(self, worker):
        held = [hand_out for hand_out in self.held.values() if hand_out.worker == worker]
        assert len(held) <= (self.slots if worker.stage is Stage.DENOISER else 1)
        sizes = [self.jobs[h.job]["tokens"] for h in held if h.attempt not in self.nearly_done]
        # Without encoders of their own, a sample's size is not known until its first step.
        if self.budget and len(sizes) > 1 and Stage.ENCODER in self.route:
            assert sum(sizes) <= self.budget

    def _check_that_nobody_idles(self):
        look_ahead = max(1, self.slots * sum(w.stage is Stage.DENOISER for w in self.alive))
        idle = self.alive - {hand_out.worker for hand_out in self.held.values()}
        for stage in {worker.stage for worker in idle}:
            waiting = [job for job, _ in self.waiting_for(stage)]
            if waiting and stage is Stage.ENCODER:
                ahead = [job for job, _ in self.waiting_for(Stage.DENOISER)]
                ahead += [hand_out.job for hand_out in self.on(Stage.ENCODER)]
                counts = Counter(self.jobs[job]["priority"] for job in ahead)
                fewest = min(counts[self.jobs[job]["priority"]] for job in waiting)
                assert fewest >= look_ahead, f"an encoder idles while {waiting} wait"
            elif waiting:
                ahead = self.waiting_for(Stage.DECODER) if stage is Stage.DENOISER else []
                assert len(ahead) >= look_ahead, f"a {stage} idles while {waiting} wait"
