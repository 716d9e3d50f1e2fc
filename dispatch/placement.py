"""Which device each worker gets, and how busy workers share a processor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dispatch.messages import Stage, WorkerId


@dataclass(frozen=True)
class Placement:
    worker: WorkerId
    stages: frozenset[Stage]
    """The stages whose weights the worker holds."""
    gpu: int | None
    share: float
    """The fraction of that GPU to reserve."""


def place(sizes: Mapping[Stage, int], gpus: int) -> list[Placement]:
    """Denoisers get GPUs of their own first; the other workers share what is left.

    A stage with no workers is fused into the denoisers.
    """
    workers = [WorkerId(stage, index) for stage in Stage for index in range(sizes[stage])]
    denoisers = [worker for worker in workers if worker.stage is Stage.DENOISER]
    others = [worker for worker in workers if worker.stage is not Stage.DENOISER]
    chosen: dict[WorkerId, int] = {}
    tenants: Counter[int] = Counter()
    if gpus:
        spare = range(len(denoisers), gpus) or range(gpus - 1, -1, -1)
        for group, candidates in ((denoisers, range(gpus)), (others, spare)):
            for worker in group:
                chosen[worker] = min(candidates, key=lambda gpu: tenants[gpu])
                tenants[chosen[worker]] += 1

    fused = {stage for stage in Stage if not sizes[stage]}
    return [
        Placement(
            worker,
            frozenset({worker.stage, *(fused if worker.stage is Stage.DENOISER else ())}),
            chosen.get(worker),
            # Rounded down, so that the shares of a GPU never add up to more than one.
            1000 // tenants[chosen[worker]] / 1000 if gpus else 0,
        )
        for worker in workers
    ]


def explain_misfit(
    plan: Sequence[Placement], weight_bytes: Mapping[Stage, int], memory: Mapping[int | None, int]
) -> str | None:
    """Say which device cannot hold its workers' weights. `memory` is by GPU; None is the host."""
    for gpu, available in memory.items():
        tenants = [placement for placement in plan if placement.gpu == gpu]
        needed = sum(weight_bytes[stage] for tenant in tenants for stage in tenant.stages)
        if needed > available:
            return (
                f"the weights of {', '.join(str(tenant.worker) for tenant in tenants)} need "
                f"{needed / 1e9:.1f} GB, but {'this machine' if gpu is None else f'GPU {gpu}'} has "
                f"{available / 1e9:.1f} GB; use fewer workers, more GPUs or a smaller dtype"
            )
    return None


def share_cores(cores: int, busy: Sequence[WorkerId]) -> dict[WorkerId, int]:
    """Threads for each busy worker. Odd cores go to the denoisers."""
    if not busy:
        return {}
    each, odd = divmod(cores, len(busy))
    ordered = sorted(busy, key=lambda worker: worker.stage is not Stage.DENOISER)
    return {worker: max(1, each + (place < odd)) for place, worker in enumerate(ordered)}
