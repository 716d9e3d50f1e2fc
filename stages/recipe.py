"""What a request chooses besides the arguments of the pipeline's `__call__`."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Lora:
    name: str
    path: Path
    digest: str
    """This is the file's digest. Only it identifies an adapter, so a name can be reused."""
    scale: float = 1.0
    target: str | None = None
    """This names the only component to apply it to. With None, the pipeline decides."""
    encoder_scale: float | None = None
    """This is its scale in the text encoders, if that is not `scale` too."""


@dataclass(frozen=True)
class Embedding:
    """A textual inversion, whose name is a word of the prompt."""

    name: str
    path: Path
    digest: str


@dataclass(frozen=True)
class WeightedPrompt:
    sections: tuple[tuple[tuple[str, float], ...], ...]
    """These are the parts between `BREAK`s. Each is some pieces of text with their weights."""

    @classmethod
    def of(cls, text: str) -> "WeightedPrompt":
        return cls((((text, 1.0),),))

    @property
    def text(self) -> str:
        """The pipeline is given this."""
        return " ".join("".join(text for text, _ in section) for section in self.sections)

    @property
    def has_weights(self) -> bool:
        return any(weight != 1 for section in self.sections for _, weight in section)


@dataclass(frozen=True)
class Recipe:
    pipeline: str | None = None
    """This names another pipeline class of diffusers, to be built from the same components."""
    scheduler: str | None = None
    scheduler_options: tuple[tuple[str, object], ...] = ()
    controlnets: tuple[str, ...] = ()
    loras: tuple[Lora, ...] = ()
    generator_device: str = "cpu"
    ip_adapters: tuple[tuple[str, float], ...] = ()
    """Each pair holds an IP-Adapter's name and its scale."""
    embeddings: tuple[Embedding, ...] = ()
    prompts: tuple[WeightedPrompt, ...] = ()
    """These are the prompt and the negative one, if they were written as for AUTOMATIC1111."""
    gives_latents: bool = False
    """The sample's result is its latents, for another pipeline to go on from."""

    @property
    def adapters(self) -> str | None:
        """Give the key under which a worker holds these LoRAs together. Scales are not in it."""
        return " ".join(f"{lora.digest[:32]}:{lora.target}" for lora in self.loras) or None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def whole_words(words: Iterable[str]) -> re.Pattern[str]:
    """Match any of these words in any letter case, as group 1. The longest is tried first."""
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?ai:({choices}))(?!\w)")
