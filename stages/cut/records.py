"""Recording what a sample's encoders return, and replaying it where they are absent."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from stages.checkpoint import DECODER, stage_of
from stages.errors import CannotSplit
from stages.model.interceptors import InterceptedCall, Interceptors
from stages.model.model import Model
from stages.runtime.notices import Notices
from stages.runtime.packing import pack, unpack
from stages.runtime.private import pytree
from stages.runtime.randomness import Randomness
from stages.runtime.tensors import agree, tensors
from stages.work import Record, Work

CUT_SHORT = "the prompt was cut short"
EXCERPT_VALUES = 4096
"""This many values of an input are compared to tell whether the seed has affected it."""


class StaleRecord(CannotSplit):
    """The work was encoded for another size or seed, and has to be encoded again."""


class Recorder:
    """Owns one sample's records, and answers its encoding calls in the order in which they come.

    It runs in that sample's greenlet, on the thread that runs the model.
    """

    def __init__(
        self,
        model: Model,
        interceptors: Interceptors,
        work: Work,
        pipeline: Any,
        randomness: Randomness,
    ) -> None:
        self.records = list(work.records)
        self.recording = False
        self._model = model
        self._interceptors = interceptors
        self._seed, self._recipe = work.seed, work.recipe
        self._pipeline = pipeline
        self._randomness = randomness
        self._position = 0
        self._warnings: list[str] = []

    @property
    def warnings(self) -> list[str]:
        replayed = (warning for record in self.records for warning in record.warnings)
        return list(dict.fromkeys((*replayed, *self._warnings)))

    def answer(self, call: InterceptedCall, may_encode: bool) -> Any:
        leaves = pytree.tree_leaves(call.inputs)
        pending = self._position < len(self.records)
        # A method that draws noise is not recorded whole. Its calls of modules are recorded
        # instead, because their results are the same for every seed.
        samples = any(leaf is self._randomness.generator for leaf in leaves)
        if not isinstance(call.owner, torch.nn.Module) and (samples or not (pending or may_encode)):
            return call.proceed()
        if pending and (misfit := self._misfit(self.records[self._position], call, leaves)):
            if not may_encode:
                raise StaleRecord(misfit)
            del self.records[self._position :]
        if self._position == len(self.records):
            if not may_encode:
                raise CannotSplit(f"it calls {call.source} after denoising has begun")
            self.records.append(self._record(call, leaves))
        record = self.records[self._position]
        self._position += 1
        result, settings, randomness = unpack(
            record.result, self._model.device, pinned=self._model.pins_copies
        )
        vars(self._pipeline).update(settings)
        if randomness is not None:
            self._randomness.restore(randomness)
        return result

    def tokenize(self, call: InterceptedCall) -> Any:
        """Tokenize as asked, and note if that drops the end of the text."""
        text = call.args[0] if call.args else call.kwargs.get("text")
        if text and call.kwargs.get("truncation"):
            limit = call.kwargs.get("max_length") or call.owner.model_max_length
            if _longest(call.owner, text) > limit:
                self.note_cut(call.source, limit)
        return call.proceed()

    def note(self, warning: str) -> None:
        self._warnings.append(warning)

    def note_cut(self, cause: str, limit: int) -> None:
        self.note(f"{CUT_SHORT}: {cause} allows {limit} tokens")

    def _misfit(self, record: Record, call: InterceptedCall, leaves: list[Any]) -> str | None:
        if record.source != call.source:
            return f"it called {record.source} at first, and now {call.source}"
        if record.outline != _outline(leaves):
            return f"{record.source} was recorded for inputs of another size"
        if record.seed not in (None, self._seed):
            seen = record.glimpse and unpack(record.glimpse, self._model.device)
            if seen is None or not agree(_excerpt(leaves), seen, 1e-3):
                return f"what {record.source} gives depends on the seed"
        return None

    def _record(self, call: InterceptedCall, leaves: list[Any]) -> Record:
        # Noise that was drawn earlier may have affected this call's inputs.
        drawn = self._randomness.has_drawn()
        excerpt = pack(_excerpt(leaves), self._model.device) if drawn else None
        # Pictures are not cached: they seldom repeat, are slow to digest, and would evict prompts.
        if isinstance(call.owner, torch.nn.Module) and stage_of(call.source) == DECODER:
            record = self._encode(call, leaves)
        else:
            cache, key = self._model.prompt_cache, self._key(call)
            record = cache.get(key) or self._encode(call, leaves)
            if record.seed is None:
                cache.put(key, record)
        if drawn and record.seed is None:
            return replace(record, seed=self._seed, glimpse=excerpt)
        return record

    def _key(self, call: InterceptedCall) -> bytes:
        # Settings are inputs too: an encoder may ask the pipeline whether guidance is on.
        settings = self._interceptors.settings(self._pipeline)
        worn = self._model.states.read().adapters
        adapters = (
            (worn.stack.key, worn.encoder_scales) if worn and worn.stack.changes_prompts else None
        )
        recipe = self._recipe
        chosen = recipe.prompts, recipe.embeddings, [name for name, _ in recipe.ip_adapters[:1]]
        # Some methods are handed the components to use.
        names = {id(part): name for name, part in self._interceptors.parts.items()}
        inputs = pytree.tree_map(lambda v: names.get(id(v), v), call.inputs)
        owner = type(call.owner).__name__
        return self._model.prompt_cache.key(
            (owner, call.source, inputs, settings, adapters, chosen)
        )

    def _encode(self, call: InterceptedCall, leaves: list[Any]) -> Record:
        before, outline = self._interceptors.settings(self._pipeline), _outline(leaves)
        randomness = self._randomness.state()
        self.recording, earlier = True, len(self._warnings)
        try:
            with Notices() as notices:
                result = call.proceed()
        finally:
            self.recording = False
        drew, randomness = self._randomness.has_drawn(randomness), self._randomness.state()
        if len(self._warnings) == earlier:
            self._check_sequence_length(call)
        changed = {
            name: value
            for name, value in self._interceptors.settings(self._pipeline).items()
            if name not in before or before[name] is not value
        }
        packed = pack((result, changed, randomness if drew else None), self._model.device)
        warnings = (*self._warnings[earlier:], *notices)
        return Record(call.source, packed, warnings, outline, self._seed if drew else None)

    def _check_sequence_length(self, call: InterceptedCall) -> None:
        """Some pipelines tokenize the whole prompt, and cut its encoding afterwards."""
        given = call.kwargs | call.by_name()
        text, limit = given.get("prompt"), given.get("max_sequence_length")
        tokenizers = self._model.interceptors.tokenizers.values()
        if text and limit and min((_longest(t, text) for t in tokenizers), default=0) > limit:
            self.note_cut("max_sequence_length", limit)


def _outline(leaves: list[Any]) -> tuple[Any, ...]:
    """Give the sizes among a call's inputs. Integers are included, as they may be sizes too."""
    return tuple(
        leaf.size if isinstance(leaf, Image) else tuple(getattr(leaf, "shape", (leaf,)))
        for leaf in leaves
        if isinstance(leaf, torch.Tensor | np.ndarray | Image | int)
    )


def _excerpt(leaves: list[Any]) -> list[torch.Tensor]:
    def some(tensor: torch.Tensor) -> torch.Tensor:
        places = torch.arange(EXCERPT_VALUES) * (tensor.numel() - 1) // (EXCERPT_VALUES - 1)
        return tensor.take(places.to(tensor.device)) if tensor.numel() > EXCERPT_VALUES else tensor

    return [some(tensor) for tensor in tensors(leaves)]


def _longest(tokenizer: Any, text: Any) -> int:
    texts = (one for one in pytree.tree_leaves(text) if isinstance(one, str))
    return max((len(tokenizer.encode(one, verbose=False)) for one in texts), default=0)
