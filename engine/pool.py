"""A pool: the Ray actors of one stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dispatch.messages import WorkerId
from dispatch.placement import Placement
from engine.protocol import Identity
from engine.worker import Worker

_Actor: Any = ray.remote(num_cpus=0)(Worker)


@dataclass(eq=False)
class Member:
    """The coordinator's view of one worker process."""

    placement: Placement
    actor: Any
    state: str = "starting"
    identity: Identity | None = None
    weights: dict[str, int] = field(default_factory=dict)
    slots: int = 1
    batch_tokens: int | None = None
    threads: int | None = None
    completed: int = 0

    @property
    def id(self) -> WorkerId:
        return self.placement.worker

    @property
    def device(self) -> str | None:
        return self.identity.device if self.identity else None

    def set_threads(self, count: int) -> None:
        if count != self.threads:
            self.threads = count
            self.actor.set_threads.remote(count)


def reserve_gpus(plan: Sequence[Placement]) -> PlacementGroup | None:
    """One bundle per GPU. Given bare fractions, Ray would itself choose who shares with whom."""
    gpus = {placement.gpu for placement in plan} - {None}
    return placement_group([{"GPU": 1}] * len(gpus)) if gpus else None


class Pool:
    def __init__(self, placements: Sequence[Placement], gpus: PlacementGroup | None) -> None:
        self._gpus = gpus
        self.members = [self._spawn(placement) for placement in placements]

    def replace(self, index: int) -> Member:
        """Put a new, empty process in a member's place."""
        old = self.members[index]
        ray.kill(old.actor)
        self.members[index] = self._spawn(old.placement)
        return self.members[index]

    def close(self) -> None:
        for member in self.members:
            ray.kill(member.actor)

    def _spawn(self, placement: Placement) -> Member:
        if self._gpus is None or placement.gpu is None:
            return Member(placement, _Actor.remote())
        bundle = PlacementGroupSchedulingStrategy(self._gpus, placement.gpu)
        actor = _Actor.options(num_gpus=placement.share, scheduling_strategy=bundle).remote()
        return Member(placement, actor)
