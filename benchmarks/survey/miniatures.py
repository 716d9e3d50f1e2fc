"""Finding the miniature pipelines in a checkout of diffusers, each with its test's own request."""

import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STEPS = 5
"""The tests take two steps, which leaves none to resume in the middle of."""
_NOT_OF_A_REQUEST = ("generator", "output_type", "return_dict")


@dataclass(frozen=True)
class Miniature:
    name: str
    tester: Any

    def save(self, folder: Path) -> None:
        self.tester.pipeline_class(**self.tester.get_dummy_components()).save_pretrained(folder)

    def requests(self) -> Iterator[dict[str, Any]]:
        """Give the request with more steps, and then as it is, as some have a fixed schedule."""
        takes_a_device = "device" in inspect.signature(self.tester.get_dummy_inputs).parameters
        given = self.tester.get_dummy_inputs(*["cpu"] * takes_a_device)
        request = {name: value for name, value in given.items() if name not in _NOT_OF_A_REQUEST}
        if isinstance(steps := request.get("num_inference_steps"), int) and steps < STEPS:
            yield request | {"num_inference_steps": STEPS}
        yield request


def modules_in(checkout: Path) -> list[str]:
    files = sorted((checkout / "tests" / "pipelines").glob("*/test_*.py"))
    own = (file for file in files if b"def get_dummy_components" in file.read_bytes())
    return [".".join(file.relative_to(checkout).with_suffix("").parts) for file in own]


def miniatures_in(module: str) -> Iterator[Miniature]:
    """A test class that only inherits its pipeline and its components is left out."""
    seen = set()
    for name, cls in vars(importlib.import_module(module)).items():
        if not (inspect.isclass(cls) and cls.__module__ == module):
            continue
        pipeline, build = (
            getattr(cls, n, None) for n in ("pipeline_class", "get_dummy_components")
        )
        if inspect.isclass(pipeline) and build and (pipeline, build) not in seen:
            seen.add((pipeline, build))
            yield Miniature(f"{module.removeprefix('tests.pipelines.')}::{name}", cls())
