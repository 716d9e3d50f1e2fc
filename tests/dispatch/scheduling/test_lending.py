"""Which workers share whose steps."""

from dispatch import PoolDispatcher
from dispatch import messages as m
from dispatch.messages import Stage, WorkerId
from dispatch.scheduling.gains import FIRST_RETRY_SECONDS
from dispatch.scheduling.queues import SECONDS_PER_PRIORITY
from tests.dispatch.world import scheduler_for

LARGE, SMALL = 4096, 256


class Pool:
    """Fused denoisers of one slot. Sharing gains much for `LARGE` samples, and for no others."""

    def __init__(self, size=4, degrees=(1, 4), nodes="a"):
        self.scheduler = scheduler_for([Stage.DENOISER], PoolDispatcher(1, 1, 1))
        self.now, self.loans, self.held, self.tokens, self.paused = 0.0, {}, {}, {}, []
        for index in range(size):
            node = nodes[index % len(nodes)]
            self.tell(m.WorkerReady(WorkerId(Stage.DENOISER, index), 1, None, True, degrees, node))

    def tell(self, event):
        for decision in self.scheduler.handle(event, self.now):
            match decision:
                case m.HandOut(job=job):
                    self.held[job.name] = decision
                case m.Lend(worker):
                    self.loans[worker] = decision
                case m.Pause(hand_out):
                    self.paused.append(hand_out.job.name)

    def submit(self, *names, tokens=LARGE, priority=0):
        for name in names:
            self.tokens[name] = tokens
            self.tell(m.Submitted(m.JobId("", name), priority=priority, work=tokens))

    def step(self, count=10):
        for _ in range(count):
            while self.paused:
                self.tell(m.Paused(self.held.pop(self.paused.pop()).attempt))
            for name, hand_out in list(self.held.items()):
                if peers := self.peers(name):
                    degree, size = 1 + len(peers), self.loans[hand_out.worker].size
                    seconds = 1.1 / degree if self.tokens[name] == LARGE else 1.05
                    self.tell(m.Shared(hand_out.worker, size or 0, degree, 1, seconds, 1))
                self.tell(m.Stepped(hand_out.attempt, self.tokens[name], 1, 1000))

    def finish(self, name):
        self.tell(m.Finished(self.held.pop(name).attempt))

    def peers(self, name):
        loan = self.loans.get(self.held[name].worker)
        return loan.peers if loan else ()

    @property
    def degrees(self):
        return {name: 1 + len(self.peers(name)) for name in self.held}


def test_a_lone_sample_has_the_pool_and_a_long_queue_one_worker_each():
    pool = Pool()
    pool.submit("a")
    pool.step()
    assert pool.degrees == {"a": 4}

    pool.submit("b")
    pool.step(1)
    assert pool.degrees == {"a": 2, "b": 2}

    pool.submit(*"cdef")
    assert pool.degrees == dict.fromkeys("abcd", 1)

    for name in "bcdef":
        pool.finish(name)
    assert pool.degrees == {"a": 4}


def test_a_size_that_gains_nothing_is_tried_briefly_and_ever_more_seldom():
    pool = Pool()
    pool.submit("small", tokens=SMALL)
    pool.step(1)
    assert pool.degrees == {"small": 2}

    pool.step(3)
    pool.submit("large")
    pool.step()
    assert pool.degrees == {"small": 1, "large": 3}

    pool.finish("large")
    pool.now += FIRST_RETRY_SECONDS + 1
    pool.step(1)
    assert pool.degrees == {"small": 2}

    pool.step(3)
    pool.now += FIRST_RETRY_SECONDS + 1
    pool.step(1)
    assert pool.degrees == {"small": 1}


def test_an_urgent_sample_takes_the_workers_of_others_until_those_have_waited_long():
    pool = Pool()
    pool.submit(*"abcde")
    pool.submit("urgent", priority=1)
    pool.step(20)
    assert pool.degrees == {"urgent": 4}

    pool.now += SECONDS_PER_PRIORITY
    pool.step(1)
    assert len(pool.held) == 4 and set(pool.degrees.values()) == {1}


def test_the_minimum_holds_without_any_gain_while_enough_workers_are_ready():
    pool = Pool(5, (2, 2))
    pool.submit(*"abc", tokens=SMALL)
    assert pool.degrees == {"a": 2, "b": 2} and all(loan.insists for loan in pool.loans.values())
    pool.step()
    assert pool.degrees == {"a": 2, "b": 2}

    pool = Pool(2, (3, 3))
    pool.submit(*"ab", tokens=SMALL)
    assert pool.degrees == {"a": 1, "b": 1}


def test_a_team_stays_on_one_machine():
    pool = Pool(nodes="ab")
    pool.submit("a")
    pool.step()

    [peer] = pool.peers("a")
    assert abs(peer.index - pool.held["a"].worker.index) == 2


def test_the_peers_of_a_failed_team_are_lent_again_once_each_has_answered():
    pool = Pool()
    pool.submit("a")
    pool.step()
    leader, (first, *_) = pool.held["a"].worker, pool.peers("a")

    del pool.loans[leader]
    pool.tell(m.TeamFailed(leader, "a member hung up"))
    assert pool.peers("a") == ()

    pool.tell(m.Heartbeat(first))
    assert pool.peers("a") == (first,)
