"""Recording what a sample's encoders return, and replaying it where they are absent."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils import _pytree as pytree

from stages.checkpoint import DECODER, stage_of
from stages.cut.calls import agree, tensors
from stages.errors import CannotSplit
from stages.model.interceptors import Crossing, Seams
from stages.model.model import Model
from stages.runtime.notices import Notices
from stages.runtime.packing import pack, unpack
from stages.runtime.randomness import Randomness
from stages.work import Record, Work

CUT_SHORT = "the prompt was cut short"
GLIMPSE = 4096
"""So many values of an input tell whether another seed's noise has got into it."""


class StaleRecord(CannotSplit):
    """The work was encoded for another size or seed, and has to be encoded again."""


class Recorder:
    """Answers one sample's encoding calls, in the order in which the pipeline makes them."""

    def __init__(
        self, model: Model, seams: Seams, work: Work, pipeline: Any, randomness: Randomness
    ) -> None:
        self.records = list(work.records)
        self.recording = False
        self._model = model
        self._seams = seams
        self._seed = work.seed
        self._pipeline = pipeline
        self._randomness = randomness
        self._position = 0
        self._warnings: list[str] = []

    @property
    def warnings(self) -> list[str]:
        replayed = (warning for record in self.records for warning in record.warnings)
        return list(dict.fromkeys((*replayed, *self._warnings)))

    def answer(self, crossing: Crossing, may_encode: bool) -> Any:
        leaves = pytree.tree_leaves((crossing.args, crossing.kwargs))
        pending = self._position < len(self.records)
        # Inside a method that samples, the modules' results are still the same for every seed.
        if not isinstance(crossing.owner, torch.nn.Module) and (
            any(leaf is self._randomness.generator for leaf in leaves)
            or not (pending or may_encode)
        ):
            return crossing.proceed()
        if pending and (misfit := self._misfit(self.records[self._position], crossing, leaves)):
            if not may_encode:
                raise StaleRecord(misfit)
            del self.records[self._position :]
        if self._position == len(self.records):
            if not may_encode:
                raise CannotSplit(f"it calls {crossing.source} after denoising has begun")
            self.records.append(self._record(crossing, leaves))
        record = self.records[self._position]
        self._position += 1
        result, settings, randomness = unpack(record.result, self._model.device)
        vars(self._pipeline).update(settings)
        if randomness is not None:
            self._randomness.restore(randomness)
        return result

    def tokenize(self, crossing: Crossing) -> Any:
        """Tokenize as asked, and note if that drops the end of the text."""
        text = crossing.args[0] if crossing.args else crossing.kwargs.get("text")
        if text and crossing.kwargs.get("truncation"):
            limit = crossing.kwargs.get("max_length") or crossing.owner.model_max_length
            if _longest(crossing.owner, text) > limit:
                self._note_cut(crossing.source, limit)
        return crossing.proceed()

    def _misfit(self, record: Record, crossing: Crossing, leaves: list[Any]) -> str | None:
        if record.source != crossing.source:
            return f"it called {record.source} at first, and now {crossing.source}"
        if record.outline != _outline(leaves):
            return f"{record.source} was recorded for inputs of another size"
        if record.seed not in (None, self._seed):
            seen = record.glimpse and unpack(record.glimpse, self._model.device)
            if seen is None or not agree(_glimpse(leaves), seen, 1e-3):
                return f"what {record.source} gives depends on the seed"
        return None

    def _record(self, crossing: Crossing, leaves: list[Any]) -> Record:
        # Numbers that were drawn earlier may or may not have found their way into this call.
        drawn = self._randomness.has_drawn()
        glimpse = pack(_glimpse(leaves), self._model.device) if drawn else None
        # Pictures seldom come twice, are slow to digest, and would crowd the prompts out.
        if isinstance(crossing.owner, torch.nn.Module) and stage_of(crossing.source) == DECODER:
            record = self._encode(crossing, leaves)
        else:
            cache, key = self._model.prompt_cache, self._key(crossing)
            record = cache.get(key) or self._encode(crossing, leaves)
            if record.seed is None:
                cache.put(key, record)
        if drawn and record.seed is None:
            return replace(record, seed=self._seed, glimpse=glimpse)
        return record

    def _key(self, crossing: Crossing) -> bytes:
        # Settings are inputs too: an encoder may ask the pipeline whether guidance is on.
        settings = self._seams.settings(self._pipeline)
        worn = self._model.states.read().adapters
        adapters = (worn.stack.key, worn.scales) if worn and worn.stack.changes_prompts else None
        # Some methods are handed the components to use.
        names = {id(part): name for name, part in self._seams.parts.items()}
        inputs = pytree.tree_map(lambda v: names.get(id(v), v), (crossing.args, crossing.kwargs))
        owner = type(crossing.owner).__name__
        return self._model.prompt_cache.key((owner, crossing.source, inputs, settings, adapters))

    def _encode(self, crossing: Crossing, leaves: list[Any]) -> Record:
        before, outline = self._seams.settings(self._pipeline), _outline(leaves)
        randomness = self._randomness.state()
        self.recording, earlier = True, len(self._warnings)
        try:
            with Notices() as notices:
                result = crossing.proceed()
        finally:
            self.recording = False
        drew, randomness = self._randomness.has_drawn(randomness), self._randomness.state()
        if len(self._warnings) == earlier:
            self._check_sequence_length(crossing)
        changed = {
            name: value
            for name, value in self._seams.settings(self._pipeline).items()
            if name not in before or before[name] is not value
        }
        packed = pack((result, changed, randomness if drew else None), self._model.device)
        warnings = (*self._warnings[earlier:], *notices)
        return Record(crossing.source, packed, warnings, outline, self._seed if drew else None)

    def _check_sequence_length(self, crossing: Crossing) -> None:
        """Some pipelines tokenize the whole prompt, and cut its encoding afterwards."""
        bound = inspect.signature(crossing.method).bind(None, *crossing.args, **crossing.kwargs)
        given = {**crossing.kwargs, **bound.arguments}
        text, limit = given.get("prompt"), given.get("max_sequence_length")
        tokenizers = self._model.seams.tokenizers.values()
        if text and limit and min((_longest(t, text) for t in tokenizers), default=0) > limit:
            self._note_cut("max_sequence_length", limit)

    def _note_cut(self, cause: str, limit: int) -> None:
        self._warnings.append(f"{CUT_SHORT}: {cause} allows {limit} tokens")


def _outline(leaves: list[Any]) -> tuple[Any, ...]:
    """The sizes among a call's inputs, which may also be given as numbers."""
    return tuple(
        leaf.size if isinstance(leaf, Image) else tuple(getattr(leaf, "shape", (leaf,)))
        for leaf in leaves
        if isinstance(leaf, torch.Tensor | np.ndarray | Image | int)
    )


def _glimpse(leaves: list[Any]) -> list[torch.Tensor]:
    def some(tensor: torch.Tensor) -> torch.Tensor:
        places = torch.arange(GLIMPSE) * (tensor.numel() - 1) // (GLIMPSE - 1)
        return tensor.take(places.to(tensor.device)) if tensor.numel() > GLIMPSE else tensor

    return [some(tensor) for tensor in tensors(leaves)]


def _longest(tokenizer: Any, text: Any) -> int:
    texts = (one for one in pytree.tree_leaves(text) if isinstance(one, str))
    return max((len(tokenizer.encode(one, verbose=False)) for one in texts), default=0)
