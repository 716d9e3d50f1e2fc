import pytest


def seeds(ordinary, thorough):
    """List `thorough` seeds, of which only the first `ordinary` are part of the ordinary run."""
    rest = (pytest.param(seed, marks=pytest.mark.thorough) for seed in range(ordinary, thorough))
    return [*range(ordinary), *rest]
