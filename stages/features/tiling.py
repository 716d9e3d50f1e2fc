"""Decoding in tiles, for an image that the VAE cannot take in one piece."""

import re
from collections.abc import Callable
from typing import Any

from stages.runtime.faults import is_out_of_memory

WARNING = "memory ran out, so the image was decoded in tiles, which can change it slightly"

_TILE_SIDE = re.compile(r"tile_\w+_(size|height|width)")


def decode_within_memory(vae: Any, decode: Callable[[], Any], skip: int) -> tuple[Any, bool]:
    """Decode whole, else in the VAE's own tiles, else in smaller ones. Also say if it was tiled.

    The first `skip` of these ways are left out, because they are known to need too much memory.
    """
    if getattr(vae, "use_tiling", None) is not False:
        return decode(), False
    sides = {k: v for k, v in vars(vae).items() if _TILE_SIDE.fullmatch(k) and isinstance(v, int)}
    # Tiles overlap by a quarter, which must stay a whole number of latents.
    divisors = [1, *(n for n in (2, 4) if all(side % (4 * n) == 0 for side in sides.values()))]
    whole = {**sides, "use_tiling": False}
    tiled = [{k: side // n for k, side in sides.items()} | {"use_tiling": True} for n in divisors]
    *ways, last = whole, *tiled
    try:
        for way in ways[skip:]:
            vars(vae).update(way)
            try:
                return decode(), way is not whole
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        vars(vae).update(last)
        return decode(), True
    finally:
        vars(vae).update(whole)
