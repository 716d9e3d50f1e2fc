"""Checks what must hold of the scheduler's decisions, from its events and decisions alone."""

from collections import Counter

from dispatch import messages as m
from dispatch.messages import Ending, Stage


class Promises:
    def __init__(self, route, slots, most_sharing):
        self.route, self.slots, self.most_sharing = route, slots, most_sharing
        self.loans, self.pausing = {}, set()
        self.endings = {}
        self.cancelled = set()
        self.results = {}
        """The step that each attempt reached, according to its worker."""
        self.tensors = {}
        """For each sample, how many stages it has passed, and its saved step or None if lost."""
        self.held = {}
        """The attempts that take a slot."""
        self.wanted = {}
        """For each sample, the one attempt whose result may count."""
        self.attempts = set()
        self.accompanied = set()
        self.deaths, self.lone_deaths = Counter(), Counter()
        self.ready, self.suspect, self.draining = set(), set(), set()

    def saved_step(self, hand_out):
        return self.tensors[hand_out.job, hand_out.samples[0]][1]

    def lose_tensors(self, rng):
        for sample, (passed, step) in self.tensors.items():
            if (passed or step) and rng.random() < 0.5:
                self.tensors[sample] = passed, None

    def note(self, event):
        match event:
            case m.Submitted(job, samples):
                self.tensors.update({(job, index): (0, 0) for index in range(samples)})
            case m.Cancelled(job) if job not in self.endings:
                self.cancelled.add(job)
            case m.WorkerReady(worker):
                self.ready.add(worker)
            case m.Drain(worker) if worker in self.ready:
                self.draining.add(worker)
            case m.Heartbeat(worker):
                self.suspect.discard(worker)
            case m.TeamFailed(worker):
                self.loans.pop(worker, None)
        if hand_out := self.held.get(getattr(event, "attempt", None)):
            self.suspect.discard(hand_out.worker)
            if isinstance(event, m.Outcome):
                del self.held[event.attempt]

    def check(self, decision, event):
        match decision:
            case m.HandOut():
                self._check_hand_out(decision)
            case m.Keep(hand_out):
                [sample] = self._samples(hand_out)
                assert self.wanted[sample] == hand_out.attempt == event.attempt
                self.tensors[sample] = self.tensors[sample][0], event.step
            case m.Accept(hand_out):
                for sample in self._samples(hand_out):
                    assert self.wanted.pop(sample) == hand_out.attempt == event.attempt
                    passed = self.tensors[sample][0]
                    paused = isinstance(event, m.Paused)
                    step = self.results[event.attempt] if paused else 0
                    self.tensors[sample] = passed + (not paused), step
            case m.Supersede(hand_out, _, from_seed):
                for sample in self._samples(hand_out):
                    assert self.wanted.pop(sample) == hand_out.attempt
                    if from_seed:
                        self.tensors[sample] = 0, 0
            case m.Abort(hand_out) | m.Pause(hand_out) | m.Save(hand_out):
                assert hand_out.attempt in self.held
                if not isinstance(decision, m.Save):
                    self.pausing.add(hand_out.attempt)
            case m.Lend(worker, peers):
                assert worker in self.ready and len(peers) < self.most_sharing
                self.loans[worker] = peers
            case m.Suspect(worker):
                self.suspect.add(worker)
            case m.Retire(loss):
                self._check_retirement(loss)
            case m.End(job, ending):
                self._check_ending(job, ending, event)

    def check_the_teams(self):
        lent = [(leader, peer) for leader, peers in self.loans.items() for peer in peers]
        assert len({peer for _, peer in lent}) == len(lent), "a worker is in two teams"
        for leader, peer in lent:
            assert self._on(leader) and leader.pool == peer.pool and not self.loans.get(peer)
            assert peer in self.ready - self.suspect - self.draining
            assert {hand_out.attempt for hand_out in self._on(peer)} <= self.pausing

    def check_the_end(self, jobs):
        assert self.endings.keys() == jobs.keys()
        for name, ending in self.endings.items():
            job = jobs[name]
            assert (ending is Ending.CANCELLED) == (name in self.cancelled)
            assert ending is not Ending.FAILED or not job["fits_with"], "it fitted alone"
            assert ending is not Ending.SUCCEEDED or not job["kills"]
            assert ending is not Ending.KEPT_LOSING_TENSORS

    def _samples(self, hand_out):
        return [(hand_out.job, index) for index in hand_out.samples]

    def _on(self, worker):
        return [hand_out for hand_out in self.held.values() if hand_out.worker == worker]

    def _check_hand_out(self, hand_out):
        worker = hand_out.worker
        assert worker in self.ready - self.suspect - self.draining
        assert hand_out.attempt not in self.attempts and hand_out.job not in self.endings
        self.attempts.add(hand_out.attempt)
        self.held[hand_out.attempt] = hand_out
        for sample in self._samples(hand_out):
            assert sample not in self.wanted, "it was sent again without being superseded"
            assert self.route[self.tensors[sample][0]] is worker.stage
            self.wanted[sample] = hand_out.attempt
        batch = self._on(worker)
        assert len(batch) <= (self.slots if worker.stage is Stage.DENOISER else 1)
        if len(batch) > 1:
            self.accompanied.update(mate.attempt for mate in batch)
            assert all(self.deaths[worker.stage, self._samples(mate)[0]] < 2 for mate in batch)

    def _check_retirement(self, loss):
        batch = self._on(loss.worker)
        self.loans.pop(loss.worker, None)
        assert not batch or loss.cause is not m.Cause.DRAINED
        for hand_out in batch:
            del self.held[hand_out.attempt]
            self.deaths[loss.worker.stage, self._samples(hand_out)[0]] += 1
            self.lone_deaths[hand_out.job] += hand_out.attempt not in self.accompanied
        for workers in (self.ready, self.suspect, self.draining):
            workers.discard(loss.worker)

    def _check_ending(self, job, ending, event):
        assert job not in self.endings, "a job ended twice"
        self.endings[job] = ending
        passed = {self.tensors.pop(s)[0] for s in list(self.tensors) if s[0] == job}
        assert (ending is Ending.SUCCEEDED) == (passed == {len(self.route)})
        if ending is Ending.KEPT_KILLING_WORKERS:
            assert self.lone_deaths[job] >= 3, "it may only have been a batch mate"
        if ending is Ending.FAILED:
            assert event.attempt not in self.accompanied
