"""Lending idle workers to busy ones, to share their steps.

A *leader* holds samples, and its *peers* hold none. A loan is normally only a permission: the peer
stays open for work, and leaves the team as soon as it gets some. So a lone sample has the whole
pool, and a long queue has one worker for each sample. Two kinds of loan *reserve* their peers:
those that `--parallel`'s minimum demands, and those to a sample that outranks all waiting work.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dispatch import messages as m
from dispatch.messages import PoolId, Stage
from dispatch.scheduling.capacity import CapacityIndex
from dispatch.scheduling.gains import CLEAR_GAIN, Gains, size_class
from dispatch.scheduling.queues import SECONDS_PER_PRIORITY
from dispatch.scheduling.slots import Slots
from dispatch.scheduling.work_items import WorkItem


@dataclass(eq=False)
class _Team:
    leader: int
    priority: int
    work: float
    size: int | None
    """This is the size class of the leader's passes, once that is known."""
    insists: bool = False
    peers: list[int] = field(default_factory=list)


def standing(item: WorkItem, now: float) -> float:
    """Give the priority that a leader must exceed to take the item's worker. It grows with age."""
    aged = item.priority + (now - item.job.time) // SECONDS_PER_PRIORITY
    return max(aged, item.effective_priority) if item.hand_out else aged


class Lending:
    """Owns one pool's loans, and what sharing has gained there. The scheduler calls it.

    The teams are arranged anew after every change, from the workers' slots alone.
    """

    def __init__(self, pool: PoolId, capacity: CapacityIndex) -> None:
        self.gains = Gains()
        self._pool, self._capacity = pool, capacity
        self._teams: dict[int, _Team] = {}
        self._told: dict[int, m.Lend] = {}
        self._in_doubt: set[int] = set()
        """These were in a team that failed, and have not answered a ping since."""

    @property
    def wanted_back(self) -> list[int]:
        """Give the attempts that keep a reserved peer from its team."""
        peers = (peer for team in self._teams.values() for peer in team.peers)
        return [attempt for peer in peers for attempt in self._capacity.slots[peer].taken]

    def note_failure(self, leader: int) -> None:
        """The leader has ended its loan by itself."""
        if lend := self._told.pop(leader, None):
            self._in_doubt.update(peer.index for peer in lend.peers)

    def note_heartbeat(self, worker: int) -> None:
        self._in_doubt.discard(worker)

    def forget(self, worker: int) -> None:
        self._told.pop(worker, None)
        self._in_doubt.discard(worker)

    def arrange(self, running: Mapping[int, WorkItem], waiting: float | None, now: float) -> None:
        """Choose the teams, and reserve workers. `waiting` is the queue's highest standing."""
        nodes: defaultdict[str, dict[int, Slots]] = defaultdict(dict)
        for index, slots in self._capacity.slots.items():
            if slots.degrees[1] > 1:
                nodes[slots.node][index] = slots
        before, self._teams, reserved = self._teams, {}, set[int]()
        for workers in nodes.values():
            reserved |= self._arrange(workers, running, waiting, before, now)
        for index, slots in self._capacity.slots.items():
            if slots.reserved != (index in reserved):
                with self._capacity.changing(index):
                    slots.reserved = not slots.reserved

    def changes(self) -> Iterator[m.Lend]:
        for leader in sorted(self._told.keys() | self._teams.keys()):
            team, name = self._teams.get(leader), self._name(leader)
            if team and team.peers:
                lend = m.Lend(name, tuple(map(self._name, team.peers)), team.size, team.insists)
                if lend != self._told.get(leader):
                    self._told[leader] = lend
                    yield lend
            elif self._told.pop(leader, None):
                yield m.Lend(name)

    def _name(self, index: int) -> m.WorkerId:
        return m.WorkerId(self._pool.stage, index, self._pool.name)

    def _arrange(
        self,
        workers: Mapping[int, Slots],
        running: Mapping[int, WorkItem],
        waiting: float | None,
        before: Mapping[int, _Team],
        now: float,
    ) -> set[int]:
        """Arrange the teams of one machine, and give the workers that are to get no new work."""
        usable = [i for i, slots in workers.items() if slots.open and i not in self._in_doubt]
        idle = [index for index in usable if not workers[index].taken]
        least, most = max(slots.degrees for slots in workers.values())
        least = least if least <= len(usable) else 1
        teams = [t for i, slots in workers.items() if (t := self._team_of(i, slots, running))]
        former = {leader: team.peers for leader, team in before.items()}
        teams.sort(key=lambda team: (-len(former.get(team.leader, ())), -team.priority))
        reserved: set[int] = set()

        if least > 1:
            _assign(dict.fromkeys(teams, least), idle, former)
            # A leader that lacks peers runs dry, and so becomes another's peer or gets its own.
            reserved = {team.leader for team in teams if len(team.peers) < least - 1}
            reserved |= {peer for team in teams for peer in team.peers}
            reserved |= set(idle if len(idle) < least else ())
            for team in teams:
                team.insists = True

        taken: set[int] = set()
        for priority in sorted({team.priority for team in teams}, reverse=True):
            level = [t for t in teams if t.priority == priority and t.leader not in taken]
            urgent = self._pool.stage is Stage.DENOISER and (waiting is None or priority > waiting)
            beaten = [
                index
                for index in (usable if urgent and least == 1 else ())
                if index not in taken and workers[index].can_pause and workers[index].taken
                if all(standing(running[a], now) < priority for a in workers[index].taken)
            ]
            offered = [*idle, *beaten]
            given = _assign(self._degrees(level, len(offered), most, now), offered, former)
            idle, taken = [index for index in idle if index not in given], taken | given
            if urgent:
                reserved |= {i for i in given if waiting is not None or workers[i].taken}
        self._teams |= {team.leader: team for team in teams if team.leader not in taken}
        return reserved

    def _team_of(self, index: int, slots: Slots, running: Mapping[int, WorkItem]) -> _Team | None:
        items = [item for attempt in slots.taken if not (item := running[attempt]).job.ended]
        # A sample that may be what kills workers is not given more of them.
        if not items or slots.suspect or any(item.isolated for item in items):
            return None
        size: int | None = 0
        if self._pool.stage is Stage.DENOISER:
            # A sample on its last step counts only while no other is there.
            staying = sum(tokens or 0 for tokens in slots.taken.values())
            tokens = staying or sum(item.tokens or 0 for item in items)
            size = size_class(tokens) if tokens else None
        work = sum(item.job.work_in(self._pool.stage) for item in items)
        return _Team(index, max(item.priority for item in items), work, size)

    def _degrees(
        self, teams: Sequence[_Team], free: int, most: int, now: float
    ) -> dict[_Team, int]:
        """Give workers to whichever team saves the most time for each. Try out those left over."""
        degrees = {team: 1 + len(team.peers) for team in teams}
        known = {team: self._speeds(team, most) for team in teams if free and team.size is not None}
        while options := [
            (team.work * (1 / present - 1 / speed) / (degree - degrees[team]), -team.leader, degree)
            for team, speeds in known.items()
            if (present := speeds.get(degrees[team]))
            for degree, speed in speeds.items()
            if degrees[team] < degree <= min(most, degrees[team] + free)
            if speed >= CLEAR_GAIN * present
        ]:
            _, leader, degree = max(options)
            team = next(team for team in teams if team.leader == -leader)
            free, degrees[team] = free - (degree - degrees[team]), degree
        for team in known if self._pool.stage is Stage.DENOISER else ():
            degree = min(2 * degrees[team], degrees[team] + free, most)
            measured = degrees[team] in known[team]
            if (
                measured
                and degree > degrees[team]
                and self.gains.is_due(team.size or 0, degree, now)
            ):
                free, degrees[team] = free - (degree - degrees[team]), degree
        return degrees

    def _speeds(self, team: _Team, most: int) -> dict[int, float]:
        if self._pool.stage is Stage.DENOISER:
            return self.gains.known(team.size or 0)
        # A decoder uses its peers only for tiles, which need nothing of each other.
        return {degree: degree for degree in range(1, most + 1)}


def _assign(
    degrees: Mapping[_Team, int], offered: list[int], former: Mapping[int, Sequence[int]]
) -> set[int]:
    """Move workers from `offered` into the teams, first those that each had before."""
    given = set()
    for keeping, (team, degree) in itertools.product((True, False), degrees.items()):
        suitable = [w for w in offered if not keeping or w in former.get(team.leader, ())]
        for worker in suitable[: max(degree - 1 - len(team.peers), 0)]:
            offered.remove(worker)
            team.peers = sorted([*team.peers, worker])
            given.add(worker)
    return given
