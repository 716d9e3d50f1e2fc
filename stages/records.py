"""Recording what a sample's encoders return, and replaying it where they are absent."""

import inspect
from typing import Any

import torch

from stages.errors import CannotSplit
from stages.model import Model
from stages.packing import pack, unpack
from stages.seams import Crossing, Seams
from stages.work import Record


class Recorder:
    """Answers one sample's encoding calls, in the order in which the pipeline makes them."""

    def __init__(
        self,
        model: Model,
        seams: Seams,
        records: tuple[Record, ...],
        pipeline: Any,
        generator: torch.Generator,
    ) -> None:
        self.records = list(records)
        self.recording = False
        self._model = model
        self._seams = seams
        self._pipeline = pipeline
        self._generator = generator
        self._position = 0
        self._warnings: list[str] = []

    @property
    def warnings(self) -> list[str]:
        replayed = (warning for record in self.records for warning in record.warnings)
        return list(dict.fromkeys((*replayed, *self._warnings)))

    def answer(self, crossing: Crossing, may_encode: bool) -> Any:
        if self._position == len(self.records):
            if not may_encode:
                raise CannotSplit(f"it calls {crossing.source} after denoising has begun")
            self.records.append(self._record(crossing))
        record = self.records[self._position]
        if record.source != crossing.source:
            raise CannotSplit(f"it called {record.source} at first, and now {crossing.source}")
        self._position += 1
        result, settings = unpack(record.result, self._model.device)
        vars(self._pipeline).update(settings)
        return result

    def tokenize(self, crossing: Crossing) -> Any:
        """Tokenize as asked, and note if that drops the end of the text."""
        text = crossing.args[0] if crossing.args else crossing.kwargs.get("text")
        if text and crossing.kwargs.get("truncation"):
            limit = crossing.kwargs.get("max_length") or crossing.owner.model_max_length
            if _longest(crossing.owner, text) > limit:
                self._note_cut(crossing.source, limit)
        return crossing.proceed()

    def _record(self, crossing: Crossing) -> Record:
        cache, seams = self._model.prompt_cache, self._seams
        # Settings are inputs too: an encoder may ask the pipeline whether guidance is on.
        before = seams.settings(self._pipeline)
        worn = self._model.states.read().adapters
        adapters = (worn.stack.key, worn.scales) if worn and worn.stack.changes_prompts else None
        owner = type(crossing.owner).__name__
        key = cache.key((owner, crossing.source, crossing.args, crossing.kwargs, before, adapters))
        if record := cache.get(key):
            return record

        randomness = self._generator.get_state()
        self.recording, earlier = True, len(self._warnings)
        try:
            result = crossing.proceed()
        finally:
            self.recording = False
        if not torch.equal(randomness, self._generator.get_state()):
            raise CannotSplit(f"{crossing.source} draws random numbers")
        if len(self._warnings) == earlier:
            self._check_sequence_length(crossing)
        changed = {
            name: value
            for name, value in seams.settings(self._pipeline).items()
            if name not in before or before[name] is not value
        }
        packed = pack((result, changed), self._model.device)
        record = Record(crossing.source, packed, tuple(self._warnings[earlier:]))
        cache.put(key, record)
        return record

    def _check_sequence_length(self, crossing: Crossing) -> None:
        """Some pipelines tokenize the whole prompt, and cut its encoding afterwards."""
        bound = inspect.signature(crossing.method).bind(None, *crossing.args, **crossing.kwargs)
        text, limit = bound.arguments.get("prompt"), bound.arguments.get("max_sequence_length")
        tokenizers = self._model.seams.tokenizers.values()
        if text and limit and min((_longest(t, text) for t in tokenizers), default=0) > limit:
            self._note_cut("max_sequence_length", limit)

    def _note_cut(self, cause: str, limit: int) -> None:
        self._warnings.append(f"the prompt was cut short: {cause} allows {limit} tokens")


def _longest(tokenizer: Any, text: str | list[str]) -> int:
    texts = [text] if isinstance(text, str) else text
    return max(len(tokenizer.encode(one, verbose=False)) for one in texts)
