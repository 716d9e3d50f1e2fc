"""What the benchmarks ask for. No prompt is asked for twice, so no prompt cache helps."""

import itertools
import random
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Request = dict[str, Any]
"""The body of `POST /generate`."""

PUBLISHED = "google/ddpm-cifar10-32"
"""A published checkpoint that is small enough for a CPU."""

_RUN = secrets.token_hex(2)
_numbers = itertools.count()


@dataclass(frozen=True)
class Workload:
    """Sides, steps and counts map each value to its share of the requests."""

    model: str
    """The function of `benchmarks.harness.models` that builds it, or a hub id."""
    turn: int
    """How many requests a contender gets in one turn."""
    sides: Mapping[int, float]
    steps: Mapping[int, float]
    counts: Mapping[int, float] = field(default_factory=lambda: {1: 1})
    fields: Mapping[str, Any] = field(default_factory=dict)
    prompted: bool = True

    def requests(self, count: int, seed: int = 0) -> list[Request]:
        """The same seed gives the same shapes, with new prompts."""
        chance = random.Random(seed)
        shares = self.sides, self.steps, self.counts
        columns = [chance.choices(list(share), list(share.values()), k=count) for share in shares]
        return [self.request(*shape) for shape in zip(*columns, strict=True)]

    def request(self, side: int, steps: int, count: int = 1) -> Request:
        number = next(_numbers)
        return {
            **({"prompt": f"photo {number} of {_RUN}"} if self.prompted else {}),
            "size": f"{side}x{side}",
            "num_inference_steps": steps,
            "n": count,
            "seed": 16 * number,
            **self.fields,
        }


def _flux(tokens: int) -> dict[str, Any]:
    return {"max_sequence_length": tokens, "guidance_scale": 3.5}


WORKLOADS = {
    "small": Workload("flux_9m", 32, {128: 1}, {20: 1}, fields=_flux(64)),
    "one-step": Workload("flux_9m", 160, {64: 1}, {1: 1}, fields=_flux(64)),
    "large": Workload("flux_9m", 4, {256: 1}, {20: 1}, fields=_flux(512)),
    "unet": Workload("sdxl_23m", 8, {128: 1}, {20: 1}, fields={"guidance_scale": 5.0}),
    "few-step": Workload("flux_9m_heavy_encoder", 48, {128: 1}, {4: 1}, fields=_flux(64)),
    "published": Workload(PUBLISHED, 32, {32: 1}, {10: 1}, prompted=False),
    # The share of 30 steps and the counts are those of Alibaba's cluster-trace-v2026-GenAI.
    "mixed": Workload(
        "flux_9m",
        10,
        {64: 40, 128: 45, 192: 15},
        {4: 4.7, 30: 90.6, 50: 4.7},
        {1: 57.8, 2: 8.2, 4: 19.1, 8: 14.8},
        _flux(64),
    ),
}


def pipeline_arguments(request: Request) -> dict[str, Any]:
    """For a pipeline's `__call__`, without the seeds."""
    width, height = map(int, request["size"].split("x"))
    passed = ("prompt", "num_inference_steps", "guidance_scale", "max_sequence_length")
    return {"width": width, "height": height, **{k: request[k] for k in passed if k in request}}


def work(request: Request) -> int:
    arguments = pipeline_arguments(request)
    pixels = arguments["width"] * arguments["height"]
    return int(request["n"] * pixels * request["num_inference_steps"])
