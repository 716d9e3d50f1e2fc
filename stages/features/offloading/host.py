"""The home of the weights that are not always on the device."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from platformdirs import user_cache_path
from torch.overrides import TorchFunctionMode

from stages.errors import CheckpointError
from stages.features.offloading import pages

LARGEST_CHUNK = 2**30
"""Tensors are packed into chunks, because torch rounds pinned memory up to a power of two."""
SMALLEST_CHUNK = 2**22
ALIGNMENT = 256
HOST_RESERVE = 0.25
"""Nothing is pinned that would leave less than this share of the host's memory available."""


class HostStore:
    """Owns the host's copies of one model's weights. Only for the thread that loads the model.

    For a GPU they are pinned while the host has room. Any other weight stays in its checkpoint's
    mapped file or, if loading has changed it, goes into a temporary file that is mapped likewise.
    """

    def __init__(self, device: torch.device) -> None:
        self._pins = device.type != "cpu"
        self._pinned: list[range] = []
        self._spilled: list[range] = []
        self._mapped: list[range] = []
        self._chunks: list[torch.Tensor] = []
        """They are held, so that no other memory ever gets their addresses."""
        self._rest = {pinned: torch.empty(0, dtype=torch.uint8) for pinned in (False, True)}
        """This is the unused end of the last chunk of each kind."""
        self._file: Any = None

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return _lies_in(tensor, self._pinned)

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give the tensor itself, or a copy, in a place where it can stay."""
        if not tensor.nbytes or _lies_in(tensor, (*self._pinned, *self._spilled)):
            return tensor
        if self._pins and (kept := self._pin(tensor)) is not None:
            return kept
        is_mapped = _lies_in(tensor, self._mapped) and tensor.is_contiguous()
        return tensor if is_mapped else self._spill(tensor)

    @contextlib.contextmanager
    def loading(self, keep_casts: bool) -> Iterator[None]:
        """Load a component within this, before its weights are kept.

        With `keep_casts`, each weight that the loader casts is kept at once. Otherwise the host
        would need room for the whole component.
        """
        # A mode holds for one thread, and transformers would load on others.
        one_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        with one_thread, _KeepingCasts(self) if keep_casts else contextlib.nullcontext():
            yield
        self._mapped = pages.mapped_files()

    def _pin(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.nbytes > len(self._rest[True]):
            size, (available, total) = _next_size(tensor, self._pinned), pages.host_memory()
            self._pins = available - size >= HOST_RESERVE * total
            if not self._pins:
                return None
            self._rest[True] = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            self._chunks.append(self._rest[True])
            self._pinned.append(pages.span_of(self._rest[True]))
        return self._take(tensor, pinned=True).copy_(tensor)

    def _spill(self, tensor: torch.Tensor) -> torch.Tensor:
        folder = user_cache_path("triptych")
        try:
            if tensor.nbytes > len(self._rest[False]):
                folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                self._file.truncate(size := _next_size(tensor, self._spilled))
                mapping = mmap.mmap(self._file.fileno(), size)
                self._rest[False] = torch.frombuffer(mapping, dtype=torch.uint8)
                self._chunks.append(self._rest[False])
                self._spilled.append(pages.span_of(self._rest[False]))
            kept = self._take(tensor, pinned=False)
            # Through the mapping, a full disk would kill the process, and the pages would stay.
            self._file.seek(kept.data_ptr() - self._spilled[-1].start)
            self._file.write(tensor.detach().contiguous().flatten().view(torch.uint8).numpy())
            self._file.flush()
        except OSError as error:
            raise CheckpointError(
                f"cannot keep weights in {folder}: {error}; set XDG_CACHE_HOME to another place"
            ) from None
        return kept

    def _take(self, like: torch.Tensor, pinned: bool) -> torch.Tensor:
        rest = self._rest[pinned]
        self._rest[pinned] = rest[like.nbytes + -like.nbytes % ALIGNMENT :]
        return rest[: like.nbytes].view(like.dtype).view(like.shape)


class _KeepingCasts(TorchFunctionMode):
    def __init__(self, store: HostStore) -> None:
        super().__init__()
        self._store = store

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_cast = func is torch.Tensor.to and type(result) is torch.Tensor and result is not args[0]
        if not (is_cast and result.is_cpu and result.ndim > 1 and not result.requires_grad):
            return result
        # The file's own pages are not needed again.
        pages.advise(pages.pages_of([args[0]]), pages.MADV_PAGEOUT)
        return self._store.keep(result)


def _next_size(tensor: torch.Tensor, chunks: list[range]) -> int:
    wanted = min(max(SMALLEST_CHUNK, sum(map(len, chunks))), LARGEST_CHUNK)
    return 1 << (max(wanted, tensor.nbytes) - 1).bit_length()


def _lies_in(tensor: torch.Tensor, spans: Sequence[range]) -> bool:
    own = pages.span_of(tensor)
    return any(span.start <= own.start and own.stop <= span.stop for span in spans)
