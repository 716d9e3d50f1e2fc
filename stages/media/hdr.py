"""Mapping HDR video, as phones record it, to the range that models were trained on.

Shown as it is, it looks grey. HDR's reference white (ITU-R BT.2408) becomes nearly white here, and
highlights are compressed into what is left above it.
"""

import functools

import numpy as np

PQ, HLG = TRANSFERS = 16, 18
"""These are their codes in ITU-T H.273."""
_KNEE = 0.75
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_mapped(levels: np.ndarray, transfer: int) -> np.ndarray:
    """Take 16-bit RGB in the primaries of BT.2020, and give 8-bit RGB in those of BT.709."""
    light = (_light(transfer)[levels] @ _FROM_BT2020.T).clip(0)
    above = (light - _KNEE).clip(0)
    light += (1 - _KNEE) * np.tanh(above / (1 - _KNEE)) - above
    mapped: np.ndarray = (light.clip(0, 1) ** (1 / 2.2) * 255).round().astype(np.uint8)
    return mapped


@functools.cache
def _light(transfer: int) -> np.ndarray:
    """Give the light of every level by the curves of ITU-R BT.2100, with 1 for reference white."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = signal ** (32 / 2523)
        ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
        nits = 10_000 * ratio ** (8192 / 1305)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    light: np.ndarray = (nits / 203).astype(np.float32)
    return light
