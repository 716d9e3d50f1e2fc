"""Compiled blocks on disk. They are machine code, so the folder must be a trusted one."""

import fcntl
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import torch
from platformdirs import user_cache_path
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from stages.features.compiling.requests import CompileRequest

_RECIPE = ("build.py", "convolutions.py", "winograd.cpp", "../lora_slots.py")


class CompiledCache:
    """`NAME.pt2` holds a compiled block, and `NAME.guards` the lengths that it is right for.

    An empty file `KIND/NAME` says that it serves that kind of compile request, and is written last.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.convolutions = folder / "winograd.so"

    @classmethod
    def for_device(cls, device: torch.device, root: Path | None) -> "CompiledCache":
        users = user_cache_path("triptych") / "compiled"
        return cls((root or users).expanduser().absolute() / _toolchain(device))

    def find(self, request: CompileRequest) -> Path | None:
        names = (entry.name for entry in sorted(self.folder.glob(f"{request.kind}/*")))
        return next((self.files(name)[0] for name in names if self.suits(name, request)), None)

    def suits(self, name: str, request: CompileRequest) -> bool:
        code, guards = self.files(name)
        examples = [torch.empty(o.shape, dtype=o.dtype, device="meta") for o in request.outlines]
        return code.exists() and ShapeEnv().evaluate_guards_expression(guards.read_text(), examples)

    def files(self, name: str) -> tuple[Path, Path]:
        return self.folder / f"{name}.pt2", self.folder / f"{name}.guards"

    def enter(self, request: CompileRequest, name: str) -> None:
        (self.folder / request.kind).mkdir(exist_ok=True)
        (self.folder / request.kind / name).touch()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder, so that workers that start together build each block only once."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _toolchain(device: torch.device) -> str:
    """Give a digest of everything that compiled code depends on besides its block."""
    instructions = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    recipe = [(Path(__file__).parent / f).read_text() for f in _RECIPE]
    parts = torch.__version__, metadata.version("diffusers"), instructions[:1], gpu, recipe
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
