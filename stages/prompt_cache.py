"""Prompt encodings that were used recently."""

import hashlib
from collections import OrderedDict
from typing import Any

import torch

from stages.packing import pack
from stages.work import Record


class PromptCache:
    """Least recently used first out. It belongs to one loaded model, so weights need no key."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self.hits = 0
        self._records: OrderedDict[bytes, Record] = OrderedDict()

    @staticmethod
    def key(inputs: Any) -> bytes:
        """A digest of every value in `inputs`, tensors and images included."""
        packed = pack(inputs, torch.device("cpu"))
        digest = hashlib.sha256(packed.pickled)
        for buffer in packed.buffers:
            digest.update(buffer.data)
        return digest.digest()

    def get(self, key: bytes) -> Record | None:
        record = self._records.get(key)
        if record:
            self.hits += 1
            self._records.move_to_end(key)
        return record

    def put(self, key: bytes, record: Record) -> None:
        if record.result.nbytes > self.max_bytes or key in self._records:
            return
        self._records[key] = record
        self.bytes += record.result.nbytes
        while self.bytes > self.max_bytes:
            self.bytes -= self._records.popitem(last=False)[1].result.nbytes
