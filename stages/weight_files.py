"""Which of a component's weight files are loaded, and whether they are all there."""

import math
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from safetensors import SafetensorError, safe_open

from stages.errors import CheckpointError

P = TypeVar("P", bound=PurePath)

PICKLES = (".bin", ".ckpt", ".pt", ".pth")

WEIGHTS = (".safetensors", *PICKLES, ".msgpack", ".h5", ".onnx", ".onnx_data", ".pb", ".gguf")
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_PREFERRED_VARIANTS = (None, "fp16", "bf16")
_LFS_POINTER = b"version https://git-lfs"


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    return choose_weights(sorted(folder.glob("*.safetensors")), variant)


def choose_weights(files: Iterable[P], variant: str | None = None) -> list[P]:
    """`variant` if it is there, else the plain files, else half precision, else the only one."""
    variants = {file: variant_of(file) for file in files if file.suffix == ".safetensors"}
    present = set(variants.values())
    order = (variant, *_PREFERRED_VARIANTS, *(present if len(present) == 1 else ()))
    chosen = next((name for name in order if name in present), None)
    return [file for file, name in variants.items() if name == chosen]


def variant_of(file: PurePath) -> str | None:
    """`model.fp16.safetensors` and `model.fp16-00001-of-00002.safetensors` are both fp16."""
    return _SHARD.sub("", file.stem).partition(".")[2] or None


def checked_weights(folder: Path, variant: str | None) -> list[Path]:
    """No files for a component that has no weights, and an error for one that has lost some."""
    files = weight_files(folder, variant)
    if not files and (folder / "config.json").exists():
        if variants := sorted({str(variant_of(file)) for file in folder.glob("*.safetensors")}):
            raise CheckpointError(f"{folder} has the variants {', '.join(variants)}; keep one")
        pickled = any(file.suffix in PICKLES for file in folder.iterdir())
        advice = "its pickled weights could run code, so convert them" if pickled else "add them"
        raise CheckpointError(f"{folder} has no safetensors weights; {advice}")
    if files and (shard := _SHARD.search(files[0].name)):
        for number in range(1, int(shard[2]) + 1):
            name = _SHARD.sub(f"-{number:0{len(shard[1])}}-of-{shard[2]}", files[0].name)
            if not (folder / name).exists():
                raise CheckpointError(f"{folder / name} is missing; download it again")
    return files


def shapes_in(file: Path) -> dict[str, list[int]]:
    try:
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{file} is a Git LFS pointer, not the weights; run `git lfs pull` in its clone"
                )
        with safe_open(file, "numpy") as weights:
            names = weights.keys()
            return {name: weights.get_slice(name).get_shape() for name in names}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{file} is damaged or incomplete ({error}); download it again"
        ) from None


def count_parameters(files: Iterable[Path]) -> int:
    return sum(math.prod(shape) for file in files for shape in shapes_in(file).values())
