"""Decoding a long video a piece at a time, with the pixels that decoding it whole would give.

A causal VAE such as Wan's calls its decoder for a few frames at a time, and joins the results. Each
result is taken from it as it comes. Any other VAE is given overlapping windows of the latents, if a
frame depends only on latents near it. Both ways are first tried on small latents.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from stages.runtime.faults import is_out_of_memory, poisons_device
from stages.runtime.randomness import global_states, restore_global_states
from stages.runtime.subclassing import forwards_replaced
from stages.runtime.tensors import agree, rounds_coarsely, tensors

TIME = 2
"""Latents and pixels have the shape (batch, channels, frames, height, width)."""
TRIAL_SIDE, TRIAL_FRAMES = 4, 64
FEWEST_FOR_WINDOWS = 20
"""No window is shorter than this many latent frames."""

Decode = Callable[[Any, torch.Tensor], Any]
"""It makes the pipeline's call of `decode`, but on this VAE and with these latents."""
Take = Callable[[torch.Tensor], None]
Way = Callable[[Any, Decode, torch.Tensor, Take], None]

_known: "weakref.WeakKeyDictionary[Any, dict[bool, Way | None]]" = weakref.WeakKeyDictionary()


def find_way(vae: Any, decode: Decode, latents: torch.Tensor) -> Way | None:
    """Give the VAE's best way, or None if it draws noise, and so must decode when it is called."""
    known, is_long = _known.setdefault(vae, {}), latents.shape[TIME] > FEWEST_FOR_WINDOWS
    if is_long not in known:
        states = global_states(latents.device)
        try:
            known[is_long] = _try_ways(vae, decode, latents, is_long)
        except Exception as error:
            if poisons_device(error) or is_out_of_memory(error):
                raise
            known[is_long] = None
        finally:
            restore_global_states(states, latents.device)
    return known[is_long]


def at_once(vae: Any, decode: Decode, latents: torch.Tensor, take: Take) -> None:
    take(tensors(decode(vae, latents))[0])


def in_chunks(vae: Any, decode: Decode, latents: torch.Tensor, take: Take) -> None:
    def answer(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        # A copy of the VAE does to this result what the VAE would do to the joined ones.
        with forwards_replaced({vae.decoder: lambda *_, **__: output}):
            at_once(copy.copy(vae), decode, latents[:, :, :1], take)
        pixels, *cache = output if isinstance(output, tuple) else (output,)
        nothing = pixels[:, :, :0].clone()
        return (nothing, *cache) if cache else nothing

    forward = vae.decoder.forward
    with forwards_replaced({vae.decoder: answer}):
        decode(vae, latents)


def in_windows(
    reach: tuple[int, int], factor: int, vae: Any, decode: Decode, latents: torch.Tensor, take: Take
) -> None:
    """A frame depends on `reach` latent frames before and after its own, which has `factor`."""
    (before, after), total, start = reach, latents.shape[TIME], 0
    while start < total:
        first = max(start - before, 0)
        last = min(first + _window(reach), total)
        end = last if last == total else last - after
        pixels = tensors(decode(vae, latents[:, :, first:last]))[0]
        stop = pixels.shape[TIME] - (last - end) * factor
        take(pixels[:, :, stop - (end - start) * factor if start else 0 : stop])
        start = end
        del pixels


def _window(reach: tuple[int, int]) -> int:
    """At least half of a window's frames are kept."""
    return max(2 * sum(reach), FEWEST_FOR_WINDOWS)


def _try_ways(vae: Any, decode: Decode, like: torch.Tensor, is_long: bool) -> Way | None:
    def noise(frames: int) -> torch.Tensor:
        shape = *like.shape[:TIME], frames, *(min(n, TRIAL_SIDE) for n in like.shape[TIME + 1 :])
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)

    def pieces(way: Way, latents: torch.Tensor) -> list[torch.Tensor]:
        way(vae, decode, latents, (found := list[torch.Tensor]()).append)
        return found

    def is_exact(way: Way, latents: torch.Tensor) -> bool:
        [whole], tolerance = pieces(at_once, latents), 1e-2 if rounds_coarsely(like) else 1e-4
        with contextlib.suppress(AttributeError, IndexError, RuntimeError, ValueError):
            found = pieces(way, latents)
            return len(found) > 1 and agree(torch.cat(found, TIME), whole, tolerance)
        return False

    states = global_states(like.device)
    chunked = is_exact(in_chunks, noise(5))
    if not all(map(torch.equal, states, global_states(like.device))):
        return None
    if chunked or not is_long:
        return in_chunks if chunked else at_once

    latents, middle = noise(TRIAL_FRAMES), TRIAL_FRAMES // 2
    [plain], other = pieces(at_once, latents), latents.clone()
    other[:, :, middle] *= -1
    differs = (pieces(at_once, other)[0] != plain).movedim(TIME, 0).flatten(1).any(1)
    factor = -(-len(differs) // TRIAL_FRAMES)
    changed = (differs.nonzero() + TRIAL_FRAMES * factor - len(differs)) // factor
    if not changed.numel() or changed.min() == 0 or changed.max() == TRIAL_FRAMES - 1:
        return at_once
    # A window's first latent frame is decoded as a video's first is, and so is of no use.
    reach = int(changed.max()) - middle + 1, max(middle - int(changed.min()), 0)
    way = functools.partial(in_windows, reach, factor)
    return way if is_exact(way, noise(_window(reach) + 2)) else at_once
