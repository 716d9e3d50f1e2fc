"""Which classifier looks at a model's outputs, and what it flags. Nothing here needs torch."""

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stages.checkpoint.hub import Snapshot, is_hub_id
from stages.errors import CheckpointError

PREVIEW_MARGIN = 0.5
"""A preview is held to this share of each threshold, as a blurred picture scores lower."""
_WEIGHTS = {False: "model*.safetensors", True: "pytorch_model*.bin"}


@dataclass(frozen=True)
class Classifier:
    source: str
    """This is a folder or a hub id."""
    commit: str | None
    pickled: bool
    file_bytes: int

    def folder(self) -> Path:
        """A worker on another machine downloads the same commit."""
        if not self.commit:
            return Path(self.source)
        return _fetched(Snapshot.of(self.source, self.commit, "config.json"), self.pickled)


@dataclass(frozen=True)
class Moderation:
    classifier: Classifier
    thresholds: tuple[tuple[int, str, float], ...]
    """Each has a class's index, its label, and the score from which a picture is flagged."""

    @classmethod
    def find(cls, source: str, wanted: Mapping[str, float], allow_pickle: bool) -> Self:
        """Download the classifier if need be, and check the labels. Raise `CheckpointError`."""
        folder, snapshot = Path(source), None
        if not folder.is_dir():
            if not is_hub_id(source):
                raise CheckpointError(f"--moderator: {source} is neither a folder nor a hub id")
            folder = (snapshot := Snapshot.of(source, first="config.json")).folder
        thresholds = _thresholds(_labels_in(folder, source), wanted)
        for pickled in (False, True)[: 1 + allow_pickle]:
            files = (_fetched(snapshot, pickled) if snapshot else folder).glob(_WEIGHTS[pickled])
            if size := sum(file.stat().st_size for file in files):
                commit = folder.name if snapshot else None
                return cls(Classifier(source, commit, pickled, size), thresholds)
        raise CheckpointError(f"--moderator: {source} has no model.safetensors; see --allow-pickle")

    def label_for(self, scores: Sequence[float], preview: bool) -> str | None:
        """Give the first label that these scores are flagged for."""
        share = PREVIEW_MARGIN if preview else 1
        return next(
            (name for i, name, least in self.thresholds if scores[i] >= share * least), None
        )


def _fetched(snapshot: Snapshot, pickled: bool) -> Path:
    for pattern in ("*.json", _WEIGHTS[pickled]):
        snapshot.fetch_matching(pattern)
    return snapshot.folder


def _labels_in(folder: Path, source: str) -> dict[int, str]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return {int(index): str(label) for index, label in config["id2label"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        problem = "is no image classifier of transformers, which has id2label in its config.json"
        raise CheckpointError(f"--moderator: {source} {problem}") from None


def _thresholds(
    labels: Mapping[int, str], wanted: Mapping[str, float]
) -> tuple[tuple[int, str, float], ...]:
    """A label like "tabby, tabby cat" can be named whole, or by any of its parts."""
    if not wanted:
        some = "; ".join(list(labels.values())[:8]) + "; …" * (len(labels) > 8)
        raise CheckpointError(f"--moderator needs --moderate LABEL=THRESHOLD; its labels: {some}")
    indices: dict[str, list[int]] = {}
    for index, label in labels.items():
        for name in {*map(_plain, (label, *label.split(",")))}:
            indices.setdefault(name, []).append(index)
    for name in (name for name in wanted if _plain(name) not in indices):
        close = "; ".join(difflib.get_close_matches(_plain(name), indices, 5, 0))
        raise CheckpointError(f"--moderate: the moderator has no label {name!r}; it has {close}")
    return tuple((i, labels[i], t) for name, t in wanted.items() for i in indices[_plain(name)])


def _plain(label: str) -> str:
    return " ".join(label.casefold().replace("_", " ").replace("-", " ").split())
