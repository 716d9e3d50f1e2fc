import functools

import pytest

from tests.adapting import write_lora
from tests.engine.tenants.accounts import ADMIN, Accounts
from tests.serving import ENDLESS_STEPS, serving


@pytest.fixture(scope="package")
def accounts(tmp_path_factory):
    with Accounts(tmp_path_factory.mktemp("keys")) as accounts:
        yield accounts


@pytest.fixture(scope="package")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="package")
def loras(checkpoint, tmp_path_factory):
    """Three different files. The server itself has the first, as `house`."""
    folder = tmp_path_factory.mktemp("loras")
    files = [folder / f"{seed}.safetensors" for seed in range(3)]
    return [write_lora(checkpoint("flux"), f, ["transformer"], seed=int(f.stem)) for f in files]


@pytest.fixture(scope="package")
def admin(checkpoint, accounts, state, loras):
    flags = ["--model", f"flux={checkpoint('flux')}", "--lora", f"house={loras[0]}"]
    flags += ["--state-dir", state, "--max-steps", ENDLESS_STEPS, "--max-lora-mb", 1]
    with serving(*flags, *accounts.flags, key=ADMIN) as client:
        yield client


@pytest.fixture
def tenant(accounts, admin):
    """Makes a tenant with these limits, and gives its client."""
    return functools.partial(accounts.client, admin)
