"""Chooses which running samples are paused for waiting samples of a higher priority."""

from collections.abc import Collection, Iterable, Mapping

from dispatch.scheduling.slots import Slots


def choose_victims(
    waiting: Iterable[tuple[float, int | None]],
    workers: Iterable[Slots],
    claims: Mapping[int, float],
    leaving: Collection[int],
) -> list[int]:
    """Return the attempts to pause, so that as many of `waiting` as possible fit, in their order.

    `waiting` gives each sample's priority and tokens. `claims` has the effective priority of each
    attempt that could be paused. `leaving` has the attempts that were already told to stop, whose
    slots will soon be free.
    """
    planned = [slots.without(leaving) for slots in workers]
    victims: list[int] = []
    for booking, (priority, tokens) in enumerate(waiting, 1):
        options = {
            index: needed
            for index, slots in enumerate(planned)
            if (needed := _make_room(slots, priority, tokens, claims)) is not None
        }
        if not options:
            break
        index = min(options, key=lambda index: _cost(options[index], claims))
        victims += options[index]
        planned[index] = planned[index].without(options[index])
        planned[index].taken[-booking] = tokens
    return victims


def _cost(victims: list[int], claims: Mapping[int, float]) -> list[tuple[float, int, int]]:
    """Prefer to pause the lowest priorities, then as few attempts as possible, then the newest."""
    return [(claims[attempt], len(victims), -attempt) for attempt in reversed(victims)]


def _make_room(
    slots: Slots, priority: float, tokens: int | None, claims: Mapping[int, float]
) -> list[int] | None:
    """Return the attempts that must leave for the sample to fit here, or None if it cannot fit."""
    beaten = [attempt for attempt in slots.taken if claims.get(attempt, priority) < priority]
    beaten.sort(key=lambda attempt: (claims[attempt], -attempt))
    prefixes = (beaten[:count] for count in range(len(beaten) + 1))
    return next((prefix for prefix in prefixes if slots.without(prefix).free(tokens)), None)
