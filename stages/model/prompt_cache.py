"""Prompt encodings that were used recently."""

import copy
import hashlib
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch

from stages.runtime.packing import pack
from stages.work import Record


@dataclass
class _Store:
    records: OrderedDict[bytes, Record] = field(default_factory=OrderedDict)
    bytes: int = 0


class PromptCache:
    """Owns one model's recent prompt encodings, and evicts the least recently used first.

    It belongs to one loaded model, so its keys need not name the weights. Only the thread that runs
    the model may change it.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.hits = self.misses = 0
        self._salt = b""
        self._store = _Store()

    def sibling(self) -> "PromptCache":
        """Give a cache for another model. The two share one size limit, but no entries."""
        sibling = copy.copy(self)
        sibling.hits, sibling.misses, sibling._salt = 0, 0, secrets.token_bytes(16)
        return sibling

    def key(self, inputs: Any) -> bytes:
        """Give a digest of every value in `inputs`, tensors and images included."""
        packed = pack(inputs, torch.device("cpu"))
        digest = hashlib.sha256(self._salt + packed.pickled)
        for buffer in packed.buffers:
            digest.update(buffer.data)
        return digest.digest()

    def get(self, key: bytes) -> Record | None:
        record = self._store.records.get(key)
        if record:
            self.hits += 1
            self._store.records.move_to_end(key)
        else:
            self.misses += 1
        return record

    def put(self, key: bytes, record: Record) -> None:
        store = self._store
        if record.result.nbytes > self.max_bytes or key in store.records:
            return
        store.records[key] = record
        store.bytes += record.result.nbytes
        while store.bytes > self.max_bytes:
            store.bytes -= store.records.popitem(last=False)[1].result.nbytes

    @property
    def bytes(self) -> int:
        return self._store.bytes
