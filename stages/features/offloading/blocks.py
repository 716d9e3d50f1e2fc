"""A block of weights, and the two ways of bringing one onto the device."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import torch

from stages.features.offloading import pages
from stages.features.offloading.weights import forget_copies, plain_tensors, rebuilt
from stages.runtime.devices import runtime


class WeightTable(dict[str, Any]):
    """Takes the place of a layer's table of parameters, and reports each lookup by name.

    Going through all of its items is not reported, so a model can be asked for its dtype.
    """

    on_lookup: Callable[[], None]

    def __getitem__(self, name: str) -> Any:
        self.on_lookup()
        return super().__getitem__(name)

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class Block(ABC):
    """Some layers whose weights come and go together. Only for the thread that runs the model."""

    def __init__(
        self, component: str, tables: dict[torch.nn.Module, WeightTable], background: Executor
    ) -> None:
        self.component, self.tables = component, tables
        self.next: Block | None = None
        """This is the block that was used after it the last time."""
        self._background = background
        self._homes = [(t, n, w) for t in tables.values() for n, w in t.items() if w is not None]
        self._weights = {id(weight): weight for _, _, weight in self._homes}
        self.tensors = [t for weight in self._weights.values() for t in plain_tensors(weight)]
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)

    @abstractmethod
    def fetch(self) -> None:
        """Take the room on the device, and start to fill it."""

    @abstractmethod
    def arrive(self) -> None:
        """Make the fetched weights usable. This is called again for each use."""

    @abstractmethod
    def evict(self) -> None:
        """Give the room back. A tensor that the model still holds stays right."""


class MappedBlock(Block):
    """On a CPU the weights stay where they are, and only their pages come and go."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pages = pages.pages_of(self.tensors)
        size = mmap.PAGESIZE
        self._own_pages = [r for p in self._pages if (r := range(p.start + size, p.stop - size))]
        """The first and the last of each stretch may also hold a neighbour's weights."""
        self._arrival: Future[None] | None = None
        pages.advise(self._pages, mmap.MADV_DONTNEED)

    def fetch(self) -> None:
        # The kernel would map up to megabytes around each page. It stops at the edges of an area,
        # and any flag makes these pages an area of their own.
        self._advise(self._pages, mmap.MADV_DONTDUMP)
        self._arrival = self._advise(self._pages, pages.MADV_POPULATE_READ)

    def arrive(self) -> None:
        if arrival := self._arrival:
            self._arrival = None
            arrival.result()

    def evict(self) -> None:
        self._advise(self._own_pages, mmap.MADV_DONTNEED)
        self._advise(self._own_pages, mmap.MADV_DODUMP)

    def _advise(self, spans: list[range], advice: int) -> Future[None]:
        # The call holds the tensors, so that the pages are still theirs when its turn comes.
        return self._background.submit(lambda _: pages.advise(spans, advice), self.tensors)


class CopiedBlock(Block):
    """On a GPU the weights are copied on a stream of their own, and swapped into the tables.

    The memory belongs to the model's stream. So the allocator can use it again at once, however far
    the host has run ahead, and a copy only has to wait for the kernels that were launched before.
    """

    def __init__(self, *args: Any, device: torch.device, stream: Any, pinned: bool) -> None:
        super().__init__(*args)
        self._device, self._stream, self._pinned = device, stream, pinned
        self._copies: dict[int, Any] = {}
        self._arrival: Any = None

    def fetch(self) -> None:
        cuda, stream = runtime(self._device), self._stream
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

        def allocate(home: torch.Tensor) -> torch.Tensor:
            pairs.append((torch.empty_like(home, device=self._device), home))
            return pairs[-1][0]

        def copy() -> Any:
            with torch.inference_mode(False), cuda.stream(stream):
                stream.wait_event(free)
                while pairs:
                    torch.Tensor.copy_(*pairs.pop(), True)
                (done := cuda.Event()).record()
            return done

        with torch.inference_mode(False):
            self._copies = {key: rebuilt(weight, allocate) for key, weight in self._weights.items()}
        (free := cuda.Event()).record()
        # A copy from a mapped file holds up its thread, and ours has kernels to launch.
        self._arrival = copy() if self._pinned else self._background.submit(copy)

    def arrive(self) -> None:
        if self._wait():
            for table, name, home in self._homes:
                table[name] = _in_dtype_of(home, self._copies[id(home)])

    def evict(self) -> None:
        self._wait()
        for table, name, home in self._homes:
            table[name] = _in_dtype_of(table.get(name), home)
        for layer in self.tables:
            forget_copies(layer)
        self._copies = {}

    def _wait(self) -> bool:
        """Have the model's stream wait for the copy, unless it has done so already."""
        if (arrival := self._arrival) is not None:
            self._arrival, done = None, arrival if self._pinned else arrival.result()
            runtime(self._device).current_stream(self._device).wait_event(done)
        return arrival is not None


def _in_dtype_of(old: Any, new: Any) -> Any:
    """A pipeline that casts its VAE reaches only the weight that is in the table."""
    if new.dtype != old.dtype:
        with torch.inference_mode(False):
            new.data = new.data.to(old.dtype)
    return new
