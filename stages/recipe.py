"""What a request chooses besides the arguments of the pipeline's `__call__`."""

import hashlib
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


@dataclass(frozen=True)
class Recipe:
    pipeline: str | None = None
    """This names another pipeline class of diffusers, to be built from the same components."""
    scheduler: str | None = None
    scheduler_options: tuple[tuple[str, object], ...] = ()
    controlnets: tuple[str, ...] = ()
    loras: tuple[Lora, ...] = ()
    generator_device: str = "cpu"

    @property
    def adapters(self) -> str | None:
        """Give the key under which a worker holds these LoRAs together. Scales are not in it."""
        return " ".join(f"{lora.digest[:32]}:{lora.target}" for lora in self.loras) or None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
