"""Deciding which blocks are on the device."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stages.checkpoint import DENOISER, stage_of
from stages.checkpoint.blocks import WINDOW_BLOCKS, find_blocks
from stages.features.offloading.blocks import Block, CopiedBlock, MappedBlock, WeightTable
from stages.features.offloading.host import HostStore
from stages.features.offloading.weights import bytes_of, plain_tensors, rebuilt
from stages.runtime.devices import runtime
from stages.runtime.private import MODULE_TABLES, buffers_of, parameters_of
from stages.runtime.subclassing import subclass

IDLE_PASSES = 2
"""A component is idle once the others have had this many passes without it."""
FIRST_CONCESSION = 1 / 16
"""When memory runs out, a stage's limit falls by this share, and by twice as much each time."""


class Offloader:
    """Owns the blocks of one model, and keeps those on the device within the running stage's limit.

    The *busy* components keep a fixed set of their blocks there, since their passes repeat. Their
    other blocks are evenly spaced among those, so that each copy has the most time to hide behind.
    Beside a denoiser, an encoder or a VAE runs once for a sample, and only takes a turn in the
    window. No block is evicted until its room is needed.

    Only the thread that runs the model may use it. Any thread may read `resident_bytes`.
    """

    def __init__(self, device: torch.device, limits: Mapping[str, float]) -> None:
        self.host = HostStore(device)
        self.resident_bytes = 0
        self.fetched_bytes = 0
        self._device, self._limits = device, limits
        self._background = ThreadPoolExecutor(1, "weights")
        self._stream = None if device.type == "cpu" else runtime(device).Stream(device)
        self._blocks: dict[str, list[Block]] = {}
        self._sizes: Counter[str] = Counter()
        self._windows: dict[str, int] = {}
        self._block_of: dict[torch.nn.Module, Block] = {}
        self._present: dict[Block, None] = {}
        """These are on the device, or on their way. The last one was used last."""
        self._kept: set[Block] = set()
        self._kept_for: object = None
        self._current: Block | None = None
        self._usable: Block | None = None
        """This is the current block, unless memory ran out before it had arrived."""
        self._clock = 0
        """This counts the bytes of the blocks that were used, but not of those that take turns."""
        self._used_at: dict[str, int] = {}
        self._conceded: dict[str, float] = {}

    def adopt(self, name: str, module: torch.nn.Module) -> None:
        """Take over those of the component's layers whose weights are on the host."""
        owners: dict[int, tuple[str, Any]] = {}
        groups: dict[str, dict[torch.nn.Module, WeightTable]] = {}
        for path, layer in module.named_modules():
            own = {
                key: weight for key, weight in parameters_of(layer).items() if weight is not None
            }
            for key, buffer in buffers_of(layer).items():
                if buffer is not None and buffer.is_cpu:
                    buffers_of(layer)[key] = buffer.to(self._device)
            if own and all(weight.is_cpu for weight in own.values()):
                # Layers that share a weight come and go together.
                path = next((owners[id(w)][0] for w in own.values() if id(w) in owners), path)
                table = vars(layer)[MODULE_TABLES[1]] = WeightTable(parameters_of(layer))
                for key, weight in own.items():
                    if id(weight) not in owners:
                        owners[id(weight)] = path, rebuilt(weight, self.host.keep)
                    table[key] = owners[id(weight)][1]
                groups.setdefault(path, {})[layer] = table
        sizes: Counter[str] = Counter()
        for path, weight in owners.values():
            sizes[path] += bytes_of(weight)
        joined = (
            {k: v for p in paths for k, v in groups[p].items()} for paths in find_blocks(sizes)
        )
        if blocks := [self._new_block(name, tables) for tables in joined]:
            for block, following in itertools.pairwise(blocks):
                block.next = following
            self._blocks[name], self._sizes[name] = blocks, sizes.total()
            self._windows[name] = WINDOW_BLOCKS * max(block.nbytes for block in blocks)
            subclass(module, to=_only_casting(type(module).to))

    @property
    def streams(self) -> bool:
        """Say whether the passes that are running copy some weights each time."""
        busy = self._busy()
        return bool(busy) and sum(self._sizes[name] for name in busy) > self._limit(busy[0])

    def resident_bytes_of(self, component: str) -> int:
        return sum(block.nbytes for block in self._present if block.component == component)

    def holds_together(self, module: torch.nn.Module) -> bool:
        """Say whether all the module's weights are on the device whenever one of them is."""
        return len({self._block_of[m] for m in module.modules() if m in self._block_of}) <= 1

    def give_way(self) -> bool:
        """Leave more of the device to activations, until `rest`. Give False if nothing is left."""
        if not (block := self._current) or self._device.type == "cpu":
            return False
        stage, before = stage_of(block.component), self.resident_bytes
        while self.resident_bytes == before and self._conceded.get(stage, 0) < 1:
            self._conceded[stage] = 2 * self._conceded.get(stage, FIRST_CONCESSION / 2)
            self._make_room(0, self._limit(block.component), {block})
        return self.resident_bytes < before

    def rest(self) -> None:
        self._conceded = {}

    def _new_block(self, name: str, tables: dict[torch.nn.Module, WeightTable]) -> Block:
        block: Block
        if self._stream is None:
            block = MappedBlock(name, tables, self._background)
        else:
            weights = (w for table in tables.values() for w in table.values() if w is not None)
            pinned = all(self.host.is_pinned(t) for w in weights for t in plain_tensors(w))
            where = {"device": self._device, "stream": self._stream, "pinned": pinned}
            block = CopiedBlock(name, tables, self._background, **where)
        for layer, table in tables.items():
            table.on_lookup, self._block_of[layer] = functools.partial(self._use, block), block
        return block

    def _use(self, block: Block) -> None:
        if block is self._usable:
            return
        self._usable = None
        self._note_use(block)
        limit, wanted = self._limit(block.component), [block, *self._upcoming(block)]
        for each in wanted:
            absent = each.nbytes * (each not in self._present)
            if not self._make_room(absent, limit, wanted) and each is not block:
                break
            if absent:
                each.fetch()
                self._present[each] = None
                self.resident_bytes += absent
                self.fetched_bytes += absent
        block.arrive()
        self._present[block], self._usable = self._present.pop(block, None), block

    def _note_use(self, block: Block) -> None:
        before, self._current, name = self._current, block, block.component
        if before and before is not block and self._may_follow(before.component, name):
            before.next = block
        if self._repeats(name):
            self._clock += block.nbytes
            self._used_at[name] = self._clock
            busy, limit = self._busy(), self._limit(name)
            if self._kept_for != (busy, limit):
                blocks = [each for other in busy for each in self._blocks[other]]
                window = max(self._windows[other] for other in busy)
                self._kept, self._kept_for = _evenly_kept(blocks, limit, window), (busy, limit)

    def _may_follow(self, first: str, second: str) -> bool:
        """A ControlNet follows a denoiser at every step, but a VAE only once."""
        return first == second or (self._repeats(first) and self._repeats(second))

    def _repeats(self, component: str) -> bool:
        return DENOISER not in self._limits or stage_of(component) == DENOISER

    def _busy(self) -> list[str]:
        total = sum(self._sizes[name] for name in self._used_at)
        return [
            name
            for name, used_at in self._used_at.items()
            if self._clock - used_at <= IDLE_PASSES * (total - self._sizes[name])
        ]

    def _limit(self, component: str) -> float:
        """An encoder's worker also has a half of the VAE, for which it has no limit of its own."""
        stage = stage_of(component)
        limit = self._limits.get(stage, min(self._limits.values()))
        return max(limit * (1 - self._conceded.get(stage, 0)), self._windows[component])

    def _upcoming(self, block: Block) -> Iterator[Block]:
        """Yield the blocks that should be on their way, as far as the window reaches."""
        room = self._windows[block.component] - block.nbytes * (block not in self._kept)
        seen, ahead = {block}, block.next
        while ahead and ahead not in seen:
            if not (ahead in self._kept and ahead in self._present):
                if (room := room - ahead.nbytes) < 0:
                    return
                yield ahead
            seen.add(ahead)
            ahead = ahead.next

    def _make_room(self, size: int, limit: float, spared: Collection[Block]) -> bool:
        if self.resident_bytes + size <= limit:
            return True
        # In a loop, the block that was used last is the one that is needed last.
        others = [block for block in reversed(self._present) if block not in spared]
        for block in sorted(others, key=self._kept.__contains__):
            block.evict()
            del self._present[block]
            self.resident_bytes -= block.nbytes
            if self.resident_bytes + size <= limit:
                return True
        return False


def _evenly_kept(blocks: list[Block], limit: float, window: int) -> set[Block]:
    total = sum(block.nbytes for block in blocks)
    streamed_share = 0 if total <= limit else 1 - (limit - window) / total
    kept, owed = set(), 0.0
    # Going backwards spares a pass's first block, whose copy has nothing to hide behind.
    for block in reversed(blocks):
        if (owed := owed + streamed_share * block.nbytes) > 0:
            owed -= block.nbytes
        else:
            kept.add(block)
    return kept


def _only_casting(to: Callable[..., Any]) -> Callable[..., Any]:
    """Pipelines and LoRA loaders move whole components to the device, where there is no room."""

    def cast(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        dtypes = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype))
        return to(module, dtype=dtype) if (dtype := next(dtypes, None)) else module

    return cast
