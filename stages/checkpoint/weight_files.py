"""The sets of weight files in a folder, by the names that diffusers and transformers look for."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from stages.checkpoint.contents import Contents
from stages.errors import CheckpointError

PICKLES = (".bin", ".ckpt", ".pt", ".pth")
WEIGHTS = (".safetensors", *PICKLES, ".msgpack", ".h5", ".onnx", ".onnx_data", ".pb", ".gguf")
SHARD = re.compile(r"-\d+-of-\d+")
QUANTIZED = "quantized.json"
"""This file marks a component that was converted from a GGUF or fp8 file."""

_STEMS = {"diffusers": ("diffusion_pytorch_model",), "transformers": ("model", "pytorch_model")}
_FORMAT = r"\.(?P<format>safetensors|bin)"
_VARIANT = r"(?:\.(?P<variant>.+))?"
_NAMES = (
    rf"(?P<stem>\w+){_VARIANT}{_FORMAT}",
    rf"(?P<stem>\w+){_FORMAT}\.index{_VARIANT}\.json",
    # Diffusers once put the variant here, and still reads that.
    rf"(?P<stem>diffusion_pytorch_model){_FORMAT}{_VARIANT}\.index\.json",
)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class WeightSet:
    """All the weights of one component, in one file or in the shards that an index lists."""

    entry: str
    """This is the name of the one file, or of the index."""
    variant: str | None
    pickled: bool

    @property
    def sharded(self) -> bool:
        return self.entry.endswith(".json")

    def files(self, folder: Path) -> list[str]:
        """Name the files that hold tensors. A sharded set's index must be in `folder`."""
        if not self.sharded:
            return [self.entry]
        index = folder / self.entry
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            outside = [shard for shard in shards if Path(shard).name != shard]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{index} is damaged: {error!r}") from None
        if outside or not shards:
            raise CheckpointError(f"{index} is damaged: it must name shards that lie beside it")
        return shards


def weight_sets(names: Iterable[str], library: str) -> list[WeightSet]:
    """Find the sets among a folder's file names that the library would load, one per variant.

    Where a variant is there both whole and in shards, diffusers takes the shards, and
    transformers takes the whole file.
    """
    stems = _STEMS.get(library, (*_STEMS["diffusers"], *_STEMS["transformers"]))
    ranked = []
    for name in (name for name in names if not SHARD.search(name)):
        match = next(filter(None, (re.fullmatch(pattern, name) for pattern in _NAMES)), None)
        if match and match["stem"] in stems:
            found = WeightSet(name, match["variant"], match["format"] == "bin")
            ranked.append((found.sharded == (match["stem"] in _STEMS["diffusers"]), name, found))
    return [*{(s.variant, s.pickled): s for _, _, s in sorted(ranked)}.values()]


def contents_of(files: Sequence[Path], library: str, quantized: bool) -> Contents:
    if files[0].suffix not in PICKLES:
        header = {name: about for file in files for name, about in tensors_in(file).items()}
        return Contents.of(header, library, quantized)
    counts = sum(map(_count_pickled, files), Counter[str | None]())
    if quantized:
        return Contents(counts.total(), quantized_bytes=sum(file.stat().st_size for file in files))
    return Contents.guessed(counts.total(), max(counts, key=counts.__getitem__, default=None))


def tensors_in(file: Path) -> dict[str, tuple[str, list[int]]]:
    """Read the dtype and shape of each tensor from a safetensors file's header."""
    try:
        refuse_pointer(file)
        with safe_open(file, "numpy") as weights:
            names = weights.keys()
            slices = {name: weights.get_slice(name) for name in names}
            return {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        problem = f"{file} is damaged or incomplete ({error})"
        raise CheckpointError(f"{problem}; download it again") from None


def _count_pickled(file: Path) -> Counter[str | None]:
    """Estimate the count without unpickling. Torch names the storage classes before any data."""
    refuse_pointer(file)
    with file.open("rb") as opened:
        half = re.search(rb"(Half|BFloat16)Storage", opened.read(2**20))
    dtype = "float32" if not half else "float16" if half[1] == b"Half" else "bfloat16"
    return Counter({dtype: file.stat().st_size // (2 if half else 4)})


def refuse_pointer(file: Path) -> None:
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(
                f"{file} is a Git LFS pointer, not the weights; run `git lfs pull` in its clone"
            )
