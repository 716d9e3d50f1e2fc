"""What is tried, in order. A check is a function that takes a `Bench` and notes its findings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    scratch: Path
    device: str = "cuda"
    tiny: bool = False
    compile: bool = False
    steps: int = 4
    batch: int = 4


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    """As `module:name`, so that only the process which runs it imports torch."""
    model: str | None = None
    seconds: float = 120
    spoils_process: bool = False


def _check(name: str, module: str, model: str | None = None, seconds: float = 120) -> Check:
    return Check(name, f"benchmarks.gpu.{module}:{name}", model, seconds)


def _for_each_model(model: str) -> list[Check]:
    parity = _check("parity", "parity", model, 240)
    return [parity, _check("footprint", "memory", model), _check("waits", "host", model)]


# Those of one model are together, since it is built anew whenever it changes.
CHECKLIST = [
    _check("driver", "card"),
    _check("hub_kernels", "card"),
    *_for_each_model("sdxl"),
    _check("sharing", "memory", "sdxl"),
    _check("engine", "serving", "sdxl", 240),
    *_for_each_model("flux.1"),
    *_for_each_model("wan-2.2"),
    _check("preview", "memory", "wan-2.2"),
    _check("parity", "parity", "sd-1.5"),
    _check("graphs", "opt_in", "sd-1.5"),
    _check("pinned", "opt_in", "sd-1.5"),
    _check("host_time", "host", "thin-flux"),
    _check("host_time", "host", "thin-sdxl"),
    Check("errors", "benchmarks.gpu.card:errors", spoils_process=True),
    _check("nf4", "parity", "shallow-flux"),
    _check("offload", "offloading", "shallow-flux"),
    _check("spread", "offloading", "shallow-flux"),
    _check("parallel", "parallel", "shallow-flux"),
    _check("attention", "opt_in", "shallow-flux"),
    _check("compiled", "host", "shallow-flux", 420),
]
