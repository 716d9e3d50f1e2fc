"""Choosing the files of a checkpoint's components, and downloading those and no others."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from stages.checkpoint.contents import Contents
from stages.checkpoint.dtypes import dtype_in
from stages.checkpoint.hub import DownloadError, Snapshot
from stages.checkpoint.index import IndexEntry
from stages.checkpoint.weight_files import (
    QUANTIZED,
    SHARD,
    WEIGHTS,
    WeightSet,
    contents_of,
    weight_sets,
)
from stages.errors import CheckpointError

log = logging.getLogger(__name__)

PLAIN = "none"
"""As a variant's name, it stands for the files that have none."""

_VARIANTS_FOR = {
    "float32": (None, "fp16", "bf16"),
    "float16": ("fp16", None, "bf16"),
    "bfloat16": ("bf16", None, "fp16"),
}
_WEIGHTLESS = {
    "Scheduler": ("scheduler_config.json",),
    "Tokenizer": ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"),
    "Processor|FeatureExtractor": ("preprocessor_config.json", "processor_config.json"),
    "Guidance": ("guider_config.json",),
}
"""These patterns match the classes that have no weights. The values name their config files."""
_ABSENT = "absent.safetensors"
_BESIDE_THE_INDEX = re.compile(r".*\.(json|jinja|txt|model)")


@dataclass(frozen=True)
class Component:
    library: str
    class_name: str
    folder: Path = field(compare=False)
    """This holds its config and weights. In a modular pipeline it can be in another repository."""
    weights: WeightSet | None = None
    files: tuple[str, ...] = ()
    """These are the names of the files that hold its tensors."""
    contents: Contents = field(default_factory=Contents)
    quantizer: str | None = None
    """This names the package that its weights need, or is `QUANTIZED` for converted ones."""

    @property
    def parameters(self) -> int:
        """This is 0 for a component without weights, such as a scheduler or a tokenizer."""
        return self.contents.parameters

    @property
    def variant(self) -> str | None:
        return self.weights.variant if self.weights else None

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.files]

    @property
    def file_options(self) -> dict[str, object]:
        """Give the keywords with which `from_pretrained` loads exactly these files."""
        pickled = bool(self.weights and self.weights.pickled)
        return {"variant": self.variant, "use_safetensors": not pickled}


@dataclass(frozen=True)
class FileChoice:
    """What decides among a component's sets of weight files."""

    variant: str | None = None
    allow_pickle: bool = False
    dtype: str = "auto"
    on_gpu: bool = False
    exactly: Mapping[str, WeightSet | None] | None = None
    """This fixes the set for each component, on a machine that must load what another chose."""
    configs_only: bool = False
    """No weights are downloaded. A component that lacks them has no `files`, and one parameter."""


@dataclass(frozen=True)
class Place:
    """A folder of a checkpoint, whose files may still be on the hub."""

    root: Path
    subfolder: str = ""
    snapshot: Snapshot | None = None

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    def names(self) -> set[str]:
        """Give the relative paths of its files. For the root, files in subfolders are left out."""
        pattern = "**/*" if self.subfolder else "*"
        found = (path for path in self.folder.glob(pattern) if path.is_file())
        names = {path.relative_to(self.folder).as_posix() for path in found}
        for file in map(PurePosixPath, self.snapshot.files if self.snapshot else ()):
            inside = file.is_relative_to(self.subfolder) if self.subfolder else len(file.parts) == 1
            names |= {str(file.relative_to(self.subfolder))} if inside else set()
        return names

    def holds(self, entry: IndexEntry) -> bool:
        """Say whether this folder, which several components share, has the files of that one."""
        names = self.names()
        if configs := _configs_if_weightless(entry):
            return not names.isdisjoint(configs)
        return "config.json" in names and bool(weight_sets(names, entry.library))


Parts = Mapping[str, tuple[IndexEntry, Place]]
"""It maps each component to its entry in the index and to the folder that holds its files."""

_Chosen = dict[str, WeightSet | None]


def find_components(parts: Parts, choice: FileChoice) -> dict[str, Component]:
    """Choose and fetch the components' files. If the hub fails, any whole cached set will do."""
    try:
        return _fetch_and_read(parts, _choose(parts, choice), choice.configs_only)
    except DownloadError as failure:
        cached = {name: (e, replace(place, snapshot=None)) for name, (e, place) in parts.items()}
        try:
            found = _fetch_and_read(cached, _choose(cached, choice, only_whole=True))
        except CheckpointError:
            raise failure from failure.__cause__
        files = ", ".join(f"{n}/{part.weights.entry}" for n, part in found.items() if part.weights)
        log.warning("using the cached %s, because %s", files, failure)
        return found


def _configs_if_weightless(entry: IndexEntry) -> tuple[str, ...]:
    kinds = _WEIGHTLESS.items()
    return next((files for kind, files in kinds if re.search(kind, entry.class_name)), ())


def _choose(parts: Parts, choice: FileChoice, only_whole: bool = False) -> _Chosen:
    offers = {}
    for name, (entry, place) in parts.items():
        if not place.names():
            raise CheckpointError(f"{place.folder} is missing, though the model's index lists it")
        if not _configs_if_weightless(entry):
            sets = weight_sets(place.names(), entry.library)
            offers[name] = [s for s in sets if not only_whole or _is_whole(s, place.folder)]
    variants = {s.variant or PLAIN for sets in offers.values() for s in sets}
    if choice.variant and variants and choice.variant not in variants:
        there = ", ".join(sorted(variants))
        raise CheckpointError(f"--variant: the model has no {choice.variant!r} files, only {there}")
    # This follows `Checkpoint.usual_dtype`, which cannot be used before the files are chosen.
    half = {s.variant for name, sets in offers.items() if "unet" in name for s in sets}
    automatic = "float32" if not choice.on_gpu else "float16" if "fp16" in half else "bfloat16"

    chosen: _Chosen = dict.fromkeys(parts)
    for name, sets in offers.items():
        entry, place = parts[name]
        if choice.exactly is not None:
            sets = [s for s in sets if s == choice.exactly.get(name)] or sets
        asked = [None if v == PLAIN else v for v in (choice.variant, entry.variant) if v]
        order = (*asked, *_VARIANTS_FOR[dtype_in(choice.dtype, name, automatic)])
        if choice.configs_only and not sets and "config.json" in place.names():
            chosen[name] = WeightSet(_ABSENT, None, False)
        elif sets or "config.json" in place.names():
            chosen[name] = _best(sets, order, len(asked), choice.allow_pickle, place)
    return chosen


def _best(
    sets: list[WeightSet], order: Sequence[str | None], asked: int, allow_pickle: bool, place: Place
) -> WeightSet:
    """The first `asked` variants of `order` were requested, so they win even as pickles."""
    named = next((same for v in order[:asked] if (same := [s for s in sets if s.variant == v])), [])
    sets = named or sets
    safe = [s for s in sets if not s.pickled]
    if not (usable := safe or (sets if allow_pickle else [])):
        raise CheckpointError(f"{place.folder} {_why_no_weights(place, bool(sets))}")
    by_variant = {s.variant: s for s in usable}
    if best := next((by_variant[v] for v in order if v in by_variant), None):
        return best
    if len(usable) > 1:
        names = ", ".join(sorted(map(str, by_variant)))
        raise CheckpointError(f"{place.folder} has the variants {names}; choose with --variant")
    return usable[0]


def _why_no_weights(place: Place, pickled: bool) -> str:
    if pickled:
        return (
            "has no safetensors weights, and its pickled ones could run code; pass --allow-pickle "
            "to load them with torch's weights_only"
        )
    others = sorted(name for name in place.names() if name.endswith(WEIGHTS))
    if any(SHARD.search(name) for name in others):
        return "has shards, but not the .index.json that lists them; download it again"
    if others:
        return f"has {others[0]}, but no weights under a name that diffusers loads"
    return "has no weights; download them"


def _is_whole(weights: WeightSet, folder: Path) -> bool:
    return all((folder / name).is_file() for name in weights.files(folder))


def _fetch_and_read(
    parts: Parts, chosen: _Chosen, configs_only: bool = False
) -> dict[str, Component]:
    _fetch((place, _small_files(e, place, chosen[name])) for name, (e, place) in parts.items())
    if not configs_only:
        _fetch((parts[n][1], w.files(parts[n][1].folder)) for n, w in chosen.items() if w)
    return {n: _read(entry, place, chosen[n], configs_only) for n, (entry, place) in parts.items()}


def _small_files(entry: IndexEntry, place: Place, weights: WeightSet | None) -> set[str]:
    """Name no more files than diffusers downloads, so that a cache which it filled is complete."""
    names = place.names()
    if weights:
        wanted = {"config.json", *[weights.entry] * weights.sharded}
        return names & wanted | {name for name in names if name.endswith(".py")}
    if place.subfolder:
        return {name for name in names if not name.endswith(WEIGHTS)}
    if "Scheduler" in entry.class_name:
        return names.intersection(_configs_if_weightless(entry))
    return set(filter(_BESIDE_THE_INDEX.fullmatch, names))


def _fetch(wanted: Iterable[tuple[Place, Iterable[str]]]) -> None:
    """Fetch with one call for each repository, within which the hub's client works in parallel."""
    paths: defaultdict[Snapshot, list[str]] = defaultdict(list)
    for place, names in wanted:
        if place.snapshot:
            paths[place.snapshot] += [str(PurePosixPath(place.subfolder, name)) for name in names]
    for snapshot, files in paths.items():
        snapshot.fetch(files)


def _read(
    entry: IndexEntry, place: Place, weights: WeightSet | None, configs_only: bool
) -> Component:
    folder = place.folder
    bare = Component(entry.library, entry.class_name, folder, weights)
    if not weights:
        return bare
    if configs_only and not _is_whole(weights, folder):
        return replace(bare, contents=Contents.guessed(1, None), quantizer=_quantizer(folder))
    files = [folder / name for name in weights.files(folder)]
    try:
        for file in (*files, folder / "config.json"):
            if not file.is_file():
                raise CheckpointError(f"{file} is missing; download it again")
        quantizer = _quantizer(folder)
        contents = contents_of(files, entry.library, bool(quantizer))
    except CheckpointError as error:
        sets = weight_sets(place.names(), entry.library)
        others = sorted({s.variant or PLAIN for s in sets} - {weights.variant or PLAIN})
        hint = f", or pass --variant {' or '.join(others)}" if others else ""
        raise CheckpointError(f"{error}{hint}") from None
    return replace(bare, files=tuple(f.name for f in files), contents=contents, quantizer=quantizer)


def _quantizer(folder: Path) -> str | None:
    if (folder / QUANTIZED).exists():
        return QUANTIZED
    try:
        config = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
        # Transformers did not name the method while bitsandbytes was the only one.
        return str(config.get("quant_method", "bitsandbytes")) if config else None
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"{folder / 'config.json'} is damaged: {error!r}") from None
