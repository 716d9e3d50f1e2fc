"""Which running samples make way for waiting ones with a higher claim."""

from collections.abc import Collection, Iterable, Mapping

from dispatch.scheduling.slots import Slots


def choose_victims(
    waiting: Iterable[tuple[float, int | None]],
    workers: Iterable[Slots],
    effective_priorities: Mapping[int, float],
    leaving: Collection[int],
) -> list[int]:
    """The attempts to pause, so that as many as possible of `waiting` fit, in their order.

    `waiting` gives each sample's priority and tokens. `effective_priorities` has the priority to beat for each
    attempt that could be paused, and `leaving` those whose room is on its way already.
    """
    planned = [slots.without(leaving) for slots in workers]
    victims: list[int] = []
    for booking, (priority, tokens) in enumerate(waiting, 1):
        options = [
            (index, needed)
            for index, slots in enumerate(planned)
            if (needed := _make_room(slots, priority, tokens, effective_priorities)) is not None
        ]
        if not options:
            break
        # The lowest priorities go first, then as few as will do, then the newest.
        index, needed = min(
            options,
            key=lambda o: [(effective_priorities[a], len(o[1]), -a) for a in reversed(o[1])],
        )
        victims += needed
        planned[index] = planned[index].without(needed)
        planned[index].taken[-booking] = tokens
    return victims


def _make_room(
    slots: Slots, priority: float, tokens: int | None, effective_priorities: Mapping[int, float]
) -> list[int] | None:
    beaten = [
        attempt for attempt in slots.taken if effective_priorities.get(attempt, priority) < priority
    ]
    beaten.sort(key=lambda attempt: (effective_priorities[attempt], -attempt))
    prefixes = (beaten[:count] for count in range(len(beaten) + 1))
    return next((prefix for prefix in prefixes if slots.without(prefix).free(tokens)), None)
