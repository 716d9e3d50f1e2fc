"""A worker's process groups: one of two ranks for each worker that it has computed with.

So any of a machine's workers can form a team without making a new group, and a worker that dies
or freezes spoils only its own links. They are NCCL's on CUDA, and otherwise gloo's on loopback.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from stages.runtime.private import gloo_options

LINKING = timedelta(seconds=10)
_LONGEST_TRANSFER = timedelta(hours=1)
"""A team gives up much sooner. This only ends what it has left behind."""
_GLANCE = timedelta(milliseconds=20)
_NCCL = {
    "NCCL_SOCKET_IFNAME": "lo",
    # Torch would otherwise end this process when another one has failed.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class TeamBroken(Exception):
    """Another member has failed, died or stopped answering."""


@dataclass
class _Link:
    name: str
    rank: int
    group: Any
    transfer: Any = None
    """This one is under way."""


class Links:
    """Only the thread that runs the model may use it, except for `names` and `abort`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._wire = device if device.type == "cuda" else torch.device("cpu")
        self._links: dict[str, _Link] = {}
        self._loopback: Any = None

    @property
    def names(self) -> dict[str, str]:
        """Give each link's name, by the other's address. Both ends of a sound link agree on it."""
        return {other: link.name for other, link in dict(self._links).items()}

    def make(self, other: str, rank: int, file: Path) -> None:
        """The other worker must do this at the same time, with the other rank and the same file."""
        self.drop([other])
        try:
            store = distributed.FileStore(str(file), 2)  # type: ignore[attr-defined]
            store.set_timeout(LINKING)
            self._links[other] = _Link(file.name, rank, self._new_group(store, rank))
        except RuntimeError as error:
            raise TeamBroken(f"no link could be made: {error}") from None

    def swap(
        self, sent: Mapping[str, torch.Tensor], sizes: Mapping[str, int], check: Callable[[], None]
    ) -> dict[str, torch.Tensor]:
        """Send these bytes to each of the others, and receive so many from each.

        All workers must name their others in one order. `check` raises to end the wait.
        """
        received, options = {}, distributed.AllToAllOptions()
        options.timeout = _LONGEST_TRANSFER
        try:
            for other, data in sent.items():
                link = self._links[other]
                received[other] = torch.empty(sizes[other], dtype=torch.uint8, device=self._wire)
                splits = ([n, 0] if link.rank else [0, n] for n in (sizes[other], len(data)))
                buffers = received[other], data.to(self._wire)
                link.transfer = link.group.alltoall_base(*buffers, *splits, options)
            for link in (self._links[other] for other in sent):
                while self._wire.type == "cpu" and not _ends_soon(link.transfer):
                    check()
                link.transfer.wait()  # On a GPU, only the stream waits.
                link.transfer = None
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise TeamBroken(f"a link broke: {error}") from None
        return {other: data.to(self._device) for other, data in received.items()}

    def abort(self, others: Iterable[str]) -> None:
        """End the kernels that wait for these workers, since the host may be waiting for those."""
        for other in others if self._wire.type == "cuda" else ():
            if link := self._links.get(other):
                link.group.abort()

    def drop(self, others: Iterable[str]) -> None:
        self.abort(others := list(others))
        for link in (self._links.pop(other) for other in others if other in self._links):
            threading.Thread(target=_close, args=[link], name="link", daemon=True).start()

    def _new_group(self, store: Any, rank: int) -> Any:
        if self._wire.type == "cuda":
            os.environ.update(_NCCL | dict(os.environ))
            nccl = distributed.ProcessGroupNCCL
            group = nccl(store, rank, 2, nccl.Options())
            group.eager_connect_single_device(self._device)
            return group
        gloo = distributed.ProcessGroupGloo
        self._loopback = self._loopback or gloo.create_device(hostname="127.0.0.1")
        return gloo(store, rank, 2, gloo_options(self._loopback, LINKING))


def _ends_soon(work: Any) -> bool:
    try:
        return bool(work.wait(_GLANCE))
    except RuntimeError:
        return bool(work.is_completed())


def _close(link: _Link) -> None:
    """A group's destructor waits for its transfer, which a frozen worker ends only by dying."""
    with contextlib.suppress(RuntimeError):
        if link.transfer:
            link.transfer.wait()
    link.group = link.transfer = None
