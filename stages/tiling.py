"""Decoding in tiles, for an image that the VAE cannot take in one piece."""

import re
from collections.abc import Callable
from typing import Any

from stages.faults import is_out_of_memory

WARNING = "memory ran out, so the image was decoded in tiles, which changes it slightly"

_TILE_SIDE = re.compile(r"tile_\w+_(size|height|width)")


def decode_within_memory(vae: Any, decode: Callable[[], Any]) -> tuple[Any, bool]:
    """Decode whole, else in the VAE's own tiles, else in smaller ones. Also say if it was tiled."""
    if getattr(vae, "use_tiling", None) is not False:
        return decode(), False
    sides = {k: v for k, v in vars(vae).items() if _TILE_SIDE.fullmatch(k) and isinstance(v, int)}
    # Tiles overlap by a quarter, which must stay a whole number of latents.
    divisors = [n for n in (1, 2, 4) if n == 1 or all(v % (4 * n) == 0 for v in sides.values())]
    try:
        for divisor in divisors:
            try:
                return decode(), vae.use_tiling
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            vars(vae).update({k: v // divisor for k, v in sides.items()}, use_tiling=True)
        return decode(), True
    finally:
        vars(vae).update(sides, use_tiling=False)
