"""Decoding in tiles, for an image that the VAE cannot take in one piece."""

import contextlib
import re
from collections.abc import Callable, Iterator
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
    sides = _sides_of(vae)
    # Tiles overlap by a quarter, which must stay a whole number of latents.
    divisors = [1, *(n for n in (2, 4) if all(side % (4 * n) == 0 for side in sides.values()))]
    whole = settings_of(vae)
    tiled = [{k: side // n for k, side in sides.items()} | {"use_tiling": True} for n in divisors]
    *ways, last = whole, *tiled
    for way in ways[skip:]:
        try:
            with configured(vae, way):
                return decode(), way is not whole
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    with configured(vae, last):
        return decode(), True


def settings_of(vae: Any) -> dict[str, Any]:
    return {**_sides_of(vae), "use_tiling": vae.use_tiling}


@contextlib.contextmanager
def configured(vae: Any, settings: dict[str, Any]) -> Iterator[None]:
    before = settings_of(vae)
    vars(vae).update(settings)
    try:
        yield
    finally:
        vars(vae).update(before)


def _sides_of(vae: Any) -> dict[str, int]:
    return {k: v for k, v in vars(vae).items() if _TILE_SIDE.fullmatch(k) and isinstance(v, int)}
