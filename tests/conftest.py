import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a family's miniature checkpoint, building it on first use."""
    from tests import families

    return functools.cache(lambda family: families.build(family, tmp_path_factory.mktemp(family)))
