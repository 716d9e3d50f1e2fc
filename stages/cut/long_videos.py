"""Keeping a long video's pixels out of memory, while the stock pipeline seems to have them.

`vae.decode` and `postprocess_video` answer with stand-ins, and the video is decoded in pieces once
the pipeline has returned. If the pipeline does anything else with a stand-in, that makes the call
which it stands for, and so any pipeline gets what it would have got.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DecoderOutput

from stages.cut import pieces
from stages.cut.pieces import TIME
from stages.media.inputs import BlankFrames
from stages.media.made import Frames
from stages.model.interceptors import InterceptedCall
from stages.runtime.private import pytree
from stages.runtime.tensors import tensors

FRAMES_AT_ONCE = 8

Attempt = Callable[[Callable[[], Any]], Any]
"""It calls a function that decodes, and calls it again in other ways if memory runs out."""


class _Undecoded(torch.Tensor):
    decode: Callable[[], torch.Tensor]
    used: bool = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def real(stand_in: _Undecoded) -> torch.Tensor:
            stand_in.used = True
            return stand_in.decode()

        args, kwargs = pytree.tree_map_only(_Undecoded, real, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Unprocessed(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, process: Callable[[], np.ndarray]) -> None:
        self._process = functools.cache(process)
        self.spooled: Frames | None = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._process(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        arrays = (self._process() if value is self else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._process()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._process())

    def __len__(self) -> int:
        return len(self._process())

    @property
    def used(self) -> bool:
        return bool(self._process.cache_info().currsize)


class DeferredDecode:
    """One call of `vae.decode`, of one sample's copy of a pipeline."""

    def __init__(
        self, call: InterceptedCall, way: pieces.Way, pipeline: Any, attempt: Attempt
    ) -> None:
        self._call, self._way, self._attempt = call, way, attempt
        self._pixels = torch.empty(0).as_subclass(_Undecoded)
        self._pixels.decode = functools.cache(lambda: tensors(attempt(call.proceed))[0])
        self._postprocess = pipeline.video_processor.postprocess_video
        self._frames: _Unprocessed | None = None
        pipeline.video_processor = copy.copy(pipeline.video_processor)
        pipeline.video_processor.postprocess_video = self._postprocess_later

    @classmethod
    def of(cls, call: InterceptedCall, pipeline: Any, attempt: Attempt) -> "DeferredDecode | None":
        latents = next(iter(call.args), None)
        if not (isinstance(latents, torch.Tensor) and latents.ndim == 5 and len(latents) == 1):
            return None
        # Autocast would be over by the time of the decoding.
        plain = not torch.is_autocast_enabled(latents.device.type)
        if not (plain and latents.shape[TIME] > 1 and hasattr(pipeline, "video_processor")):
            return None
        if any(isinstance(leaf, torch.Generator) for leaf in pytree.tree_leaves(call.inputs)):
            return None
        way = pieces.find_way(call.owner, functools.partial(_with, call), latents)
        return way and cls(call, way, pipeline, attempt)

    @property
    def answer(self) -> Any:
        as_tuple = self._call.by_name().get("return_dict") is False
        return (self._pixels,) if as_tuple else DecoderOutput(self._pixels)

    def finish(self) -> None:
        """Decode in pieces, unless the pipeline has had the whole video decoded."""
        if self._frames is not None and not (self._frames.used or self._pixels.used):
            self._frames.spooled = self._attempt(self._spool)
            del self._pixels.decode
        # The pipeline's output must not keep the sample's tensors for a garbage collection.
        vars(self).clear()

    def _postprocess_later(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("video", "output_type"), args, strict=False)) | kwargs
        now = functools.partial(self._postprocess, *args, **kwargs)
        plain = given.keys() <= {"video", "output_type"} and given.get("output_type", "np") == "np"
        if not plain or given["video"] is not self._pixels or self._frames is not None:
            return now()
        self._frames = _Unprocessed(now)
        return self._frames

    def _spool(self) -> Frames:
        frames, vae = Frames(), self._call.owner

        def take(pixels: torch.Tensor) -> None:
            for some in pixels.split(FRAMES_AT_ONCE, TIME):
                frames.extend(self._postprocess(some, output_type="np")[0])

        way = pieces.at_once if getattr(vae, "use_tiling", False) else self._way
        way(vae, functools.partial(_with, self._call), self._call.args[0], take)
        return frames


def shorten_blanks(pipeline: Any, device: torch.device) -> None:
    """Have this copy of a pipeline prepare only one frame of a blank video, and repeat that."""
    if not (stock := getattr(pipeline, "video_processor", None)):
        return

    def preprocess(video: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(video, BlankFrames):
            return stock.preprocess_video(video, *args, **kwargs)
        one = stock.preprocess_video(video[:1], *args, **kwargs).to(device)
        return one.expand(-1, -1, len(video), -1, -1)

    pipeline.video_processor = copy.copy(stock)
    pipeline.video_processor.preprocess_video = preprocess


def _with(call: InterceptedCall, vae: Any, latents: torch.Tensor) -> Any:
    return replace(call, owner=vae, args=(latents, *call.args[1:])).proceed()
