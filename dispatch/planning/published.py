"""Profiles from timings that others have published. None was measured with Triptych."""

from dispatch.messages import Stage
from dispatch.planning.profiles import Profile

_BASELINES = "SGLang's CI baselines for the H100, of June 2026"
_DECODE = 0.098
_STAND_IN = "the decode is that of FLUX.2's VAE at 1024² on an H200, from SGLang's PR 33451"


def _gigabytes(encoder: float, denoiser: float, decoder: float) -> dict[Stage, float]:
    return {s: 1e9 * size for s, size in zip(Stage, (encoder, denoiser, decoder), strict=True)}


PUBLISHED = {
    "flux.1-dev-h100": Profile(
        f"published: {_BASELINES}, at 1024²; {_STAND_IN}; the gains of several GPUs are those of "
        "xDiT's compiled Ulysses",
        encode=0.022,
        step={1: 0.139},
        decode=_DECODE,
        steps=50,
        weights=_gigabytes(9.8, 23.8, 0.17),
        parallel={2: 4.30 / 2.68, 4: 4.30 / 1.63},
    ),
    "qwen-image-h100": Profile(
        f"published: {_BASELINES}, at 1024²; {_STAND_IN}",
        encode=0.232,
        step={1: 0.249},
        decode=_DECODE,
        steps=50,
    ),
    "qwen-image-512-h200": Profile(
        f"published: the steps at 512² from SGLang's PR 22183, the encoding from {_BASELINES}; "
        f"{_STAND_IN}, divided by 4",
        encode=0.232,
        step={1: 0.167, 2: 0.183, 3: 0.186, 4: 0.240, 8: 0.425},
        decode=_DECODE / 4,
        steps=50,
    ),
    "z-image-turbo-h100": Profile(
        f"published: {_BASELINES}; {_STAND_IN}",
        encode=0.130,
        step={1: 0.087},
        decode=_DECODE,
        steps=9,
        weights=_gigabytes(8.0, 12.3, 0.34),
    ),
    "wan2.1-1.3b-h100": Profile(
        f"published: {_BASELINES}", encode=0.625, step={1: 0.146}, decode=0.503, steps=50
    ),
}
