"""What a request chooses besides the arguments of the pipeline's `__call__`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Lora:
    name: str
    path: Path
    digest: str
    """Of the file. It is all that tells adapters apart, so a name can be given to another."""
    scale: float = 1.0
    target: str | None = None
    """The one component to put it on. None leaves that to the pipeline."""


@dataclass(frozen=True)
class Recipe:
    pipeline: str | None = None
    """Another class of diffusers, to be made from the same components."""
    scheduler: str | None = None
    scheduler_options: tuple[tuple[str, object], ...] = ()
    controlnets: tuple[str, ...] = ()
    loras: tuple[Lora, ...] = ()
    generator_device: str = "cpu"

    @property
    def adapters(self) -> str | None:
        """Names its LoRAs as a worker holds them: together, and at any scale."""
        return " ".join(f"{lora.digest[:32]}:{lora.target}" for lora in self.loras) or None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
