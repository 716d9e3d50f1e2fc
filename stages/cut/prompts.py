"""Weights, long prompts and textual inversions, within the pipeline's own `encode_prompt`.

The pipeline is given the prompt's plain text. When it tokenizes that, the tokens that the prompt
really stands for are noted. When it then calls the text encoder, the call is made with those tokens
instead, in as many chunks as they need, and the answer is weighted. Which layer's states are used,
and how the encoders' results are combined, is left to the pipeline.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stages.cut.chunks import Chunk, Token, common_count, emphasised, in_chunks
from stages.cut.records import Recorder
from stages.errors import BadRequest
from stages.features.embeddings import vectors_of
from stages.model.interceptors import InterceptedCall, Interceptors
from stages.recipe import Recipe, WeightedPrompt, whole_words
from stages.runtime.private import pytree
from stages.runtime.subclassing import forwards_replaced

MOST_CHUNKS = 150
_CLIP, _T5 = ("clip_text_model",), ("t5", "umt5", "mt5")

Finish = Callable[[torch.Tensor], torch.Tensor]
"""Such a function turns the encoder's states into those that the pipeline is given."""


class _Tokenized(NamedTuple):
    encoder: str
    stock: torch.Tensor
    """The pipeline has these ids, by which its call of the encoder is known."""
    ids: torch.Tensor | None
    """These take their place, with a row for each chunk."""
    weights: torch.Tensor
    rows: list[list[int]]
    """Each of the pipeline's rows is these chunks, one after another."""


class Prompts:
    """Owns one sample's tokenized prompts. It runs in that sample's greenlet."""

    def __init__(self, interceptors: Interceptors, recipe: Recipe, recorder: Recorder) -> None:
        self._recipe, self._recorder = recipe, recorder
        self._modules: dict[str, Any] = interceptors.modules
        tokenizers = {n: t for n, t in interceptors.tokenizers.items() if n in interceptors.parts}
        self._tokenizers = {_encoder_of(name): tokenizer for name, tokenizer in tokenizers.items()}
        self._clips = [name for name in self._tokenizers if self._kind(name) in _CLIP]
        # A denoiser that is also given another encoder's states has a place for one chunk only.
        self._in_chunks = bool(recipe.prompts) and 0 < len(self._clips) == len(self._tokenizers)
        self._tokenized: list[_Tokenized] = []
        self._unweighted: list[tuple[torch.Tensor, torch.Tensor, Finish]] = []

    @property
    def warnings(self) -> list[str]:
        prompts, told = self._recipe.prompts, []
        weighable = any(self._kind(name) in _CLIP + _T5 for name in self._tokenizers)
        if not weighable and any(prompt.has_weights for prompt in prompts):
            told.append("prompt: weights were left out, as the text encoder is not CLIP or T5")
        if not self._in_chunks and any(len(prompt.sections) > 1 for prompt in prompts):
            told.append("prompt: BREAK was left out, as this model reads a prompt in one piece")
        if self._recipe.embeddings and not self._clips:
            told.append("prompt: embeddings were read as words, as no text encoder is CLIP")
        return told

    def note_tokens(self, call: InterceptedCall) -> bool:
        """Note what a tokenizer's call stands for. Say whether its length is seen to as well."""
        given = call.args[0] if call.args else call.kwargs.get("text")
        texts, encoder = [given] if isinstance(given, str) else given, _encoder_of(call.source)
        if not (texts and call.kwargs.get("truncation") and call.kwargs.get("return_tensors")):
            return False
        if encoder in self._clips:
            self._note_chunks(call, encoder, texts)
        elif self._kind(encoder) in _T5 and any(p.has_weights for p in self._recipe.prompts):
            self._note_weights(call, encoder, texts)
        return encoder in self._clips

    def weighted(self, call: InterceptedCall) -> InterceptedCall | None:
        """Give the call to make in place of an encoder's, or None if that is right as it is."""
        given = call.args[0] if call.args else call.kwargs.get("input_ids")
        if not isinstance(given, torch.Tensor):
            return None
        # With `clip_skip`, the pipeline itself normalises some states. That must come first.
        for weighted, plain, finish in self._unweighted:
            if given is weighted:
                return replace(call, method=functools.partial(_before, call.method, plain, finish))
        for tokenized in reversed(self._tokenized):
            if tokenized.encoder == call.source and torch.equal(tokenized.stock, given.cpu()):
                is_stock = tokenized.ids is None and bool((tokenized.weights == 1).all())
                encode = functools.partial(self._encode, call.method, tokenized, given.device)
                return None if is_stock else replace(call, method=encode)
        return None

    def _kind(self, encoder: str) -> str | None:
        config = getattr(self._modules.get(encoder), "config", None)
        return getattr(config, "model_type", None)

    def _note_chunks(self, call: InterceptedCall, encoder: str, texts: list[str]) -> None:
        tokenizer, stock = call.owner, call.proceed()["input_ids"]
        known = {prompt.text: prompt for prompt in self._recipe.prompts}
        chunks: list[Chunk] = []
        rows = []
        for prompt in (known.get(text) or WeightedPrompt.of(text) for text in texts):
            own, count = self._chunks(prompt, encoder), self._common_count
            if len(own) > count:
                self._recorder.note_cut(call.source, count * tokenizer.model_max_length)
            length = min(self._count(prompt), count)
            if count % length:
                self._recorder.note("prompt: the shorter prompt was padded to the longer's length")
                length = count
            rows.append([len(chunks) + place % length for place in range(count)])
            chunks += [*own, *[[]] * length][:length]
        padded = [_padded(chunk, tokenizer) for chunk in chunks]
        ids, weights = (torch.tensor([[t[i] for t in chunk] for chunk in padded]) for i in (0, 1))
        is_stock = self._common_count == 1 and torch.equal(ids, stock)
        self._tokenized.append(_Tokenized(encoder, stock, None if is_stock else ids, weights, rows))

    @functools.cached_property
    def _common_count(self) -> int:
        counts = [self._count(prompt) for prompt in self._recipe.prompts]
        if max(counts, default=1) > MOST_CHUNKS:
            field = "prompt" if counts[0] > MOST_CHUNKS else "negative_prompt"
            raise BadRequest(field, f"has {max(counts)} chunks, and can have {MOST_CHUNKS}")
        return common_count(counts or [1])

    def _count(self, prompt: WeightedPrompt) -> int:
        return (
            max(len(self._chunks(prompt, clip)) for clip in self._clips) if self._in_chunks else 1
        )

    def _chunks(self, prompt: WeightedPrompt, encoder: str) -> list[Chunk]:
        tokenizer = self._tokenizers[encoder]
        size = tokenizer.model_max_length - 2
        sections = [
            [group for text, weight in section for group in self._groups(text, weight, encoder)]
            for section in prompt.sections
        ]
        if self._in_chunks:
            return in_chunks(sections, size, tokenizer.convert_tokens_to_ids(",</w>"))
        singly = [[token] for section in sections for group in section for token in group]
        return in_chunks([singly], size, None)

    def _groups(self, text: str, weight: float, encoder: str) -> list[list[Token]]:
        tokenizer, (words, _) = self._tokenizers[encoder], self._vocabularies[encoder]
        groups = []
        # The names of embeddings are at the odd places.
        for place, piece in enumerate(whole_words(words).split(text) if words else [text]):
            if place % 2:
                groups.append([Token(id, weight) for id in words[piece.lower()]])
            else:
                ids = tokenizer.encode(piece, add_special_tokens=False, verbose=False)
                groups += ([Token(id, weight)] for id in ids)
        return groups

    @functools.cached_property
    def _vocabularies(self) -> dict[str, tuple[dict[str, range], list[torch.Tensor]]]:
        """Give each encoder's added words with their ids, which follow its own, and the vectors."""
        widths = {name: self._modules[name].config.hidden_size for name in self._clips}
        added: dict[str, tuple[dict[str, range], list[torch.Tensor]]] = {
            n: ({}, []) for n in widths
        }
        for embedding in self._recipe.embeddings:
            found = vectors_of(embedding, widths)
            if lacking := [name for name in widths if name not in found]:
                problem = f"has no vectors for {' or '.join(lacking)}, which read it as a word"
                self._recorder.note(f"prompt: the embedding {embedding.name!r} {problem}")
            for name, vectors in found.items():
                words, table = added[name]
                first = len(self._tokenizers[name]) + len(table)
                words[embedding.name.lower()] = range(first, first + len(vectors))
                table += vectors
        return added

    def _note_weights(self, call: InterceptedCall, encoder: str, texts: list[str]) -> None:
        tokens = call.method(call.owner, *call.args, **call.kwargs, return_offsets_mapping=True)
        weights = torch.ones(tokens["input_ids"].shape)
        for row, (text, spans) in enumerate(zip(texts, tokens["offset_mapping"], strict=True)):
            by_place = self._weights_by_place(text)
            for column, (start, end) in enumerate(spans.tolist() if by_place else ()):
                own = (by_place[place] for place in range(start, end) if place in by_place)
                weights[row, column] = next(own, 1.0)
        rows = [[row] for row in range(len(texts))]
        self._tokenized.append(_Tokenized(encoder, tokens["input_ids"], None, weights, rows))

    def _weights_by_place(self, text: str) -> dict[int, float]:
        """Pipelines tidy a prompt's spaces and letter case before they tokenize it."""
        places = [place for place, letter in enumerate(text) if not letter.isspace()]
        prompts = sorted(self._recipe.prompts, key=lambda prompt: prompt.text != text)
        for prompt in prompts:
            if "".join(prompt.text.lower().split()) == "".join(text.lower().split()):
                parts = (part for section in prompt.sections for part in section)
                weights = (weight for words, weight in parts for _ in re.sub(r"\s", "", words))
                return dict(zip(places, weights, strict=False))
        if places:
            self._recorder.note("prompt: weights were left out where the pipeline rewrote the text")
        return {}

    def _encode(
        self,
        method: Callable[..., Any],
        tokenized: _Tokenized,
        device: torch.device,
        encoder: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def finish(states: torch.Tensor) -> torch.Tensor:
            if states.ndim == 2:
                return states[[row[0] for row in tokenized.rows]]
            weighted = emphasised(states, tokenized.weights)
            weighted = torch.stack([weighted[row].flatten(0, 1) for row in tokenized.rows])
            self._unweighted.append((weighted, states, finish))
            return weighted

        forwards = {}
        if tokenized.ids is not None:
            args, ids = (), tokenized.ids.to(device)
            kwargs |= {"input_ids": ids, "attention_mask": None}
            if table := self._vocabularies[tokenized.encoder][1]:
                layer, first = (
                    encoder.get_input_embeddings(),
                    len(self._tokenizers[tokenized.encoder]),
                )
                forwards[layer] = functools.partial(_look_up, layer.forward, first, table)
        with forwards_replaced(forwards):
            return pytree.tree_map_only(torch.Tensor, finish, method(encoder, *args, **kwargs))


def _encoder_of(tokenizer: str) -> str:
    return tokenizer.replace("tokenizer", "text_encoder")


def _padded(chunk: Chunk, tokenizer: Any) -> Chunk:
    padding = [Token(tokenizer.pad_token_id)] * (tokenizer.model_max_length - 2 - len(chunk))
    return [Token(tokenizer.bos_token_id), *chunk, Token(tokenizer.eos_token_id), *padding]


def _look_up(
    own: Callable[..., torch.Tensor], first: int, table: list[torch.Tensor], ids: torch.Tensor
) -> torch.Tensor:
    """Embed the tokens. Those from `first` on are rows of the `table`."""
    vectors = own(ids.clamp(max=first - 1))
    added = torch.stack(table).to(vectors)[(ids - first).clamp(min=0)]
    return torch.where((ids >= first)[..., None], added, vectors)


def _before(
    method: Callable[..., Any], plain: torch.Tensor, finish: Finish, owner: Any, _: torch.Tensor
) -> torch.Tensor:
    return finish(method(owner, plain))
