"""Model work: a stock diffusers pipeline, cut into an encoder, a denoiser and a decoder.

`stages.cut.run` explains the cut. Nothing here needs Ray.
"""

from typing import TYPE_CHECKING, Any

from stages.errors import CannotSplit
from stages.runtime.process import set_library_defaults
from stages.work import Work

if TYPE_CHECKING:
    from stages.standalone import Decoder, Denoiser, Encoder

__all__ = ["CannotSplit", "Decoder", "Denoiser", "Encoder", "Work"]

# This is called here because every process that loads a model imports this package first.
set_library_defaults()


def __getattr__(name: str) -> Any:
    # The stages are imported on first use, so that the serving process needs no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stages import standalone

    return getattr(standalone, name)
