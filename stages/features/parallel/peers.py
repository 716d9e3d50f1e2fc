"""Forming a team for one call, and helping in the teams of others.

Workers of one machine find each other at Unix sockets. A leader first asks who is free, so a peer
that has got work of its own in the meantime is never waited for.
"""

import contextlib
import functools
import itertools
import os
import secrets
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from stages.features.parallel.links import LINKING, Links, TeamBroken
from stages.features.parallel.team import PeerRaised, Raised, Team
from stages.runtime.faults import poisons_device

ANSWER_SECONDS = 1
"""A peer that takes longer to say whether it is free is given up."""
SLACK_SECONDS = 2.0


class Use(NamedTuple):
    """One call that was made during a loan."""

    degree: int
    """So many workers were free for it, with the leader."""
    helpers: tuple[str, ...]
    seconds: float
    alone: float | None
    """The call would have taken this long alone. With None, its time says nothing of the gain."""


@dataclass
class Loan:
    """The peers that a worker may use, and what has come of that since it last reported."""

    peers: tuple[str, ...]
    insists: bool = False
    """They are to be used whether that gains anything or not."""
    uses: list[Use] = field(default_factory=list)
    failure: str | None = None
    in_use: bool = False
    """The last pass had helpers."""

    def note(self, use: Use) -> None:
        self.uses.append(use)
        self.in_use = bool(use.helpers)


class _Start(NamedTuple):
    model: str
    members: tuple[str, ...]
    new_links: dict[tuple[int, int], Path]
    seconds: float


class Peers:
    """Owns a worker's socket, its connections and its links.

    Only the thread that runs the model may use it. Each leader that connects gets a thread, which
    calls `is_free` with a model's id, and has `schedule` call a function with that model.
    """

    def __init__(
        self,
        device: torch.device,
        is_free: Callable[[str], bool],
        schedule: Callable[[str, Callable[[Any], None]], None],
    ) -> None:
        self.address = f"triptych-{secrets.token_hex(8)}-{os.getpid()}"
        self.loan: Loan | None = None
        self.made_links = False
        """The last team had to be linked first, which took time."""
        self.helped_seconds = 0.0
        """This is all the time that other workers have spent in this one's teams."""
        self._device, self._is_free, self._schedule = device, is_free, schedule
        self._links = Links(device)
        self._connections: dict[str, Connection] = {}
        self._their_links: dict[str, dict[str, str]] = {}
        self._helping = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen()
        threading.Thread(target=self._accept, name="peers", daemon=True).start()

    @property
    def live_loan(self) -> Loan | None:
        """Give the loan, unless it has failed."""
        return self.loan if self.loan and self.loan.peers else None

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._forget([*self._connections, *self._links.names])

    def ask(self, model: str) -> list[str]:
        """Give the lent peers that are free right now. If one does not answer, the loan ends."""
        assert self.loan
        try:
            for peer in self.loan.peers:
                self._connections[peer] = self._connections.get(peer) or _connect(peer)
                self._connections[peer].send(model)
            answers = {peer: self._connections[peer].recv() for peer in self.loan.peers}
            if any(isinstance(answer, Raised) for answer in answers.values()):
                raise EOFError
        except (OSError, EOFError):
            self._hang_up(self.loan.peers)
            self.fail("a peer did not answer")
            return []
        self._their_links = {peer: links for peer, links in answers.items() if links is not None}
        return list(self._their_links)

    def fail(self, reason: str) -> None:
        assert self.loan
        self.loan.peers, self.loan.failure = (), reason

    @contextlib.contextmanager
    def team(self, model: str, helpers: Sequence[str], seconds: float) -> Iterator[Team]:
        """Lead some of those that `ask` gave. Each must be sent a task that it can `perform`.

        It raises `TeamBroken` if they fail, or take much longer than `seconds`.
        """
        members = self.address, *helpers
        held = [self._links.names, *(self._their_links[helper] for helper in helpers)]
        missing = [
            (a, b)
            for a, b in itertools.combinations(range(len(members)), 2)
            if held[a].get(members[b], "") != held[b].get(members[a])
        ]
        connections = {rank: self._connections[h] for rank, h in enumerate(helpers, 1)}
        self.made_links = bool(missing)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if missing else ""
            files = {pair: Path(folder, secrets.token_hex(8)) for pair in missing}
            start, began = _Start(model, members, files, seconds), time.monotonic()
            try:
                for connection in connections.values():
                    with contextlib.suppress(OSError):  # The team notices that it has hung up.
                        connection.send(start)
                with self._joined(start, 0, connections) as team:
                    yield team
            except BaseException as error:
                raised = next(filter(None, map(_last_words, connections.values())), None)
                self._hang_up(helpers)
                if raised and isinstance(error, TeamBroken):
                    raise PeerRaised(raised) from None
                raise
            finally:
                self.helped_seconds += len(helpers) * (time.monotonic() - began)

    @contextlib.contextmanager
    def _joined(
        self, start: _Start, rank: int, connections: dict[int, Connection]
    ) -> Iterator[Team]:
        team = Team(start.members, rank, connections, self._links, self._device)
        if start.new_links:
            known = {*self._connections, *self._links.names}
            self._forget([a for a in known if not psutil.pid_exists(int(a.rpartition("-")[2]))])
        with team.watched():
            # All members go through the pairs in one order, so none waits for one that waits.
            for (first, second), file in start.new_links.items():
                if rank in (first, second):
                    other = start.members[first + second - rank]
                    self._links.make(other, int(rank == second), file)
            linking = LINKING.total_seconds() * bool(start.new_links)
            team.allow(start.seconds + SLACK_SECONDS + linking)
            yield team

    def _hang_up(self, peers: Sequence[str]) -> None:
        for peer in (peer for peer in peers if peer in self._connections):
            self._connections.pop(peer).close()

    def _forget(self, peers: Sequence[str]) -> None:
        self._hang_up(peers)
        self._links.drop(peers)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                threading.Thread(target=self._follow, args=[line], daemon=True).start()

    def _follow(self, line: socket.socket) -> None:
        """Answer one leader, until either side hangs up."""
        with contextlib.suppress(OSError, EOFError), _trusted(line) as leader:
            while leader.poll(None):
                if isinstance(message := leader.recv(), _Start):
                    done = threading.Event()
                    self._schedule(
                        message.model, functools.partial(self._help, message, leader, done)
                    )
                    done.wait()
                else:
                    free = not self._helping and self._is_free(message)
                    leader.send(self._links.names if free else None)

    def _help(self, start: _Start, leader: Connection, done: threading.Event, model: Any) -> None:
        self._helping = True
        try:
            with self._joined(start, start.members.index(self.address), {0: leader}) as team:
                try:
                    team.receive(0).perform(model, team)
                except Exception as error:
                    # It goes out before the links are dropped, so that the leader has it by then.
                    if not isinstance(error, TeamBroken):
                        leader.send(Raised.of(error))
                    raise
        except Exception as error:
            leader.close()
            if poisons_device(error):
                raise
        finally:
            self._helping = False
            done.set()


def _connect(address: str) -> Connection:
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(ANSWER_SECONDS)
        line.connect(f"\0{address}")
        line.settimeout(None)
        return _trusted(line)


def _trusted(line: socket.socket) -> Connection:
    """Messages are pickles, so only this user's processes may be at the other end."""
    with line:
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        if struct.unpack("3i", credentials)[1] != os.geteuid():
            raise PermissionError("the socket belongs to another user")
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            line.setsockopt(socket.SOL_SOCKET, option, struct.pack("2l", ANSWER_SECONDS, 0))
        return Connection(line.detach())


def _last_words(connection: Connection) -> Raised | None:
    with contextlib.suppress(OSError, EOFError):
        while connection.poll():
            if isinstance(message := connection.recv(), Raised):
                return message
    return None
