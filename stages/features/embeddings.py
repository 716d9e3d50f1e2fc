"""Reading textual inversions, which give a word some vectors of its own in a CLIP text encoder."""

import functools
import hashlib
import io
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load

from stages.errors import BadRequest, one_line
from stages.recipe import Embedding

_ENCODERS = {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}


def vectors_of(embedding: Embedding, widths: Mapping[str, int]) -> dict[str, torch.Tensor]:
    """Give its vectors for each of the encoders, whose `widths` are given, that they fit."""
    try:
        tensors = _read(embedding)
    except Exception as error:
        problem = f"the embedding {embedding.name!r} cannot be read: {one_line(error)}"
        raise BadRequest("prompt", problem) from None
    found = {}
    for key, vectors in tensors.items():
        fitting = [name for name, width in widths.items() if width == vectors.shape[-1]]
        meant = _ENCODERS.get(key) or (next(iter(fitting), "") if len(tensors) == 1 else "")
        if meant in fitting:
            found[meant] = vectors
    return found


@functools.lru_cache(256)
def _read(embedding: Embedding) -> dict[str, torch.Tensor]:
    data = embedding.path.read_bytes()
    if hashlib.sha256(data).hexdigest() != embedding.digest:
        raise ValueError("its file has changed since the job was accepted")
    stored: Any
    if embedding.path.suffix.lower() == ".safetensors":
        stored = load(data)
    else:
        stored = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    # AUTOMATIC1111 keeps the vectors one level down, beside notes on the training.
    tensors = stored.get("string_to_param", stored).items()
    return {key: t.detach().reshape(-1, t.shape[-1]) for key, t in tensors if torch.is_tensor(t)}
