"""The workers that compute one call, as one of them sees the others."""

import contextlib
import io
import math
import pickle
import select
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import torch

from stages.errors import BadRequest, one_line
from stages.features.parallel.groups import Group, Shape
from stages.features.parallel.links import Links, TeamBroken
from stages.runtime.devices import synchronize
from stages.runtime.faults import is_out_of_memory

WATCH_SECONDS = 0.02


class Raised(NamedTuple):
    """A peer says this before it hangs up, if its own part of the call has raised."""

    problem: str
    recurs: bool

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        return cls(f"{type(error).__name__}: {one_line(error)}", would_recur(error))


class Team:
    """Rank 0 is the leader. It has a connection to each peer, and each peer has one to it.

    A member that fails closes its connections, which ends the others' waiting at once. One that
    freezes is noticed at the deadline. Only the thread that runs the model may use it.
    """

    def __init__(
        self,
        members: Sequence[str],
        rank: int,
        connections: Mapping[int, Connection],
        links: Links,
        device: torch.device,
    ) -> None:
        self.rank, self.size = rank, len(members)
        self.others = [member for place, member in enumerate(members) if place != rank]
        self._members, self._connections = members, connections
        self._links, self._device = links, device
        self._deadline = math.inf
        self._failure: str | None = None

    def allow(self, seconds: float) -> None:
        """Give up if the call has not ended by then, counted from now."""
        self._deadline = time.monotonic() + seconds

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Compute within this. After any error the links are gone, as transfers may be pending."""
        over = threading.Event()
        (watcher := threading.Thread(target=self._watch, args=[over], daemon=True)).start()
        try:
            yield
            synchronize(self._device)
        except BaseException:
            self._failure = self._failure or "it raised"
            raise
        finally:
            over.set()
            watcher.join()
            if self._failure:
                self._links.drop(self.others)
        # On a GPU, a transfer that was aborted has left any bytes in its buffer.
        self._check()

    def group(self, ranks: Sequence[int]) -> Group:
        return _Linked(self, ranks)

    def send(self, rank: int, value: Any) -> None:
        """The tensors on the device take the link, and the rest of the value the connection."""
        found: list[torch.Tensor] = []

        def set_aside(item: Any) -> Any:
            if not isinstance(item, torch.Tensor) or item.device != self._device:
                return None
            found.append(item)
            return len(found) - 1

        pickler = cloudpickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = set_aside
        pickler.dump(value)
        with _as_broken():
            self._connections[rank].send((file.getvalue(), [(t.shape, t.dtype) for t in found]))
        self.swap({rank: torch.cat([self._nothing(), *map(_bytes, found)])}, {rank: 0})

    def receive(self, rank: int) -> Any:
        with _as_broken():
            while not self._connections[rank].poll(WATCH_SECONDS):
                self._check()
            message = self._connections[rank].recv()
        if isinstance(message, Raised):
            raise PeerRaised(message)
        pickled, outlines = message
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in outlines]
        parts = self.swap({rank: self._nothing()}, {rank: sum(sizes)})[rank].split(sizes)
        # Each gets its own memory. Torch crashes on a generator's state that is part of a buffer.
        found = [
            part.clone().view(dtype).view(shape)
            for part, (shape, dtype) in zip(parts, outlines, strict=False)
        ]
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        unpickler.persistent_load = found.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def swap(
        self, sent: Mapping[int, torch.Tensor], sizes: Mapping[int, int]
    ) -> dict[int, torch.Tensor]:
        self._check()
        names = {rank: self._members[rank] for rank in sorted(sent)}
        data, expected = ({name: of[r] for r, name in names.items()} for of in (sent, sizes))
        received = self._links.swap(data, expected, self._check)  # type: ignore[arg-type]
        return {rank: received[name] for rank, name in names.items()}

    def _nothing(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device)

    def _check(self) -> None:
        if self._failure:
            raise TeamBroken(self._failure)

    def _watch(self, over: threading.Event) -> None:
        hang_ups = select.poll()
        for connection in self._connections.values():
            hang_ups.register(connection, select.POLLRDHUP)
        while not (self._failure or over.wait(WATCH_SECONDS)):
            if hang_ups.poll(0):
                self._failure = "a member hung up"
            elif time.monotonic() > self._deadline:
                self._failure = "a member did not answer in time"
        if self._failure:
            self._links.abort(self.others)


class PeerRaised(TeamBroken):
    """A peer is alive, but could not compute its part."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.problem)
        self.recurs = raised.recurs


def would_recur(error: Exception) -> bool:
    """Say whether it comes from how the call was divided, and not from a worker or a LoRA."""
    if isinstance(error, PeerRaised):
        return error.recurs
    return not (isinstance(error, TeamBroken | BadRequest) or is_out_of_memory(error))


class _Linked:
    def __init__(self, team: Team, ranks: Sequence[int]) -> None:
        self.rank, self.size = ranks.index(team.rank), len(ranks)
        self._team, self._ranks = team, ranks

    def exchange(
        self, parts: Sequence[torch.Tensor], shapes: Sequence[Shape]
    ) -> list[torch.Tensor]:
        own, others = parts[self.rank], [p for p in enumerate(self._ranks) if p[0] != self.rank]
        sent = {rank: _bytes(parts[place]) for place, rank in others}
        sizes = {rank: math.prod(shapes[place]) * own.itemsize for place, rank in others}
        received = self._team.swap(sent, sizes)
        return [
            received[rank].view(own.dtype).view(*shape) if rank in received else own
            for rank, shape in zip(self._ranks, shapes, strict=True)
        ]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A lone value that was cut out of a larger tensor keeps that one's stride.
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@contextlib.contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        raise TeamBroken(f"a member hung up: {error!r}") from None
