"""One dispatch policy for each stage's pool."""

from collections.abc import Mapping, Sequence
from typing import cast

from dispatch.messages import Stage
from dispatch.policies import DispatchPolicy, LoadEstimator, create_dispatch_policy


class PoolDispatcher:
    """Owns one policy for each stage, and picks the worker for every hand-out with it.

    `policy_name` serves every stage that names no policy of its own. The scheduler calls `route` on
    the engine's event loop. The `select_*` methods are safe on any thread, because each policy has
    a lock.
    """

    def __init__(
        self,
        num_encoders: int,
        num_denoisers: int,
        num_decoders: int,
        policy_name: str = "round_robin",
        *,
        encoder_policy: str | None = None,
        denoiser_policy: str | None = None,
        decoder_policy: str | None = None,
        **options: int,
    ) -> None:
        def create(name: str | None, size: int) -> DispatchPolicy:
            return create_dispatch_policy(name or policy_name, size, **options)

        self.encoder_policy = create(encoder_policy, num_encoders)
        self.denoiser_policy = create(denoiser_policy, num_denoisers)
        self.decoder_policy = create(decoder_policy, num_decoders)

    def policy(self, stage: Stage) -> DispatchPolicy:
        return cast(DispatchPolicy, getattr(self, f"{stage}_policy"))

    def share(self, stage: Stage, other: "PoolDispatcher") -> None:
        """Use the other dispatcher's policy for a pool that both route to."""
        setattr(self, f"{stage}_policy", other.policy(stage))

    def route(self, stage: Stage, free: Mapping[int, int], estimate: LoadEstimator) -> int | None:
        """Pick the worker for one hand-out, among those whose free slots are given by index.

        The scheduler calls this. Pools grow while they serve, so the policy grows to match.
        """
        policy = self.policy(stage)
        if (size := max(free, default=0) + 1) > policy.num_instances:
            policy.resize(size)
        return policy.select_with_capacity(free, estimate)

    def select_encoder(self, active_counts: Sequence[int] | None = None) -> int:
        return self.encoder_policy.select(active_counts)

    def select_denoiser(self, active_counts: Sequence[int] | None = None) -> int:
        return self.denoiser_policy.select(active_counts)

    def select_decoder(self, active_counts: Sequence[int] | None = None) -> int:
        return self.decoder_policy.select(active_counts)

    def select_encoder_with_capacity(self, free_slots: Sequence[int]) -> int | None:
        return self.encoder_policy.select_with_capacity(free_slots)

    def select_denoiser_with_capacity(self, free_slots: Sequence[int]) -> int | None:
        return self.denoiser_policy.select_with_capacity(free_slots)

    def select_decoder_with_capacity(self, free_slots: Sequence[int]) -> int | None:
        return self.decoder_policy.select_with_capacity(free_slots)
