"""Two front ends with one PostgreSQL, and an engine that shares no folder with them."""

import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import psycopg
import pytest
import torch
from safetensors.torch import load_file, save

from engine.broker.transport.session import PART_BYTES
from tests.adapting import stock_with
from tests.engine.tenants.accounts import ADMIN, ENDLESS, REQUEST, files_with, used
from tests.families import assert_matches
from tests.serving import ENDLESS_STEPS, FUSED, a_server, assert_error, serving, until
from tests.tuning import fine_tune

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(rabbit, postgres, accounts, checkpoint, tmp_path_factory):
    root, database = tmp_path_factory.mktemp("fleet"), postgres.new_database()
    broker = ["--broker", rabbit.url, "--queue-name", secrets.token_hex(4)]
    front = [*broker, *accounts.flags, "--database-url", database, "--output-url", root / "outputs"]
    front += ["--webhook-secret", "whsec_" + "c2VjcmV0" * 4]
    engine = [*broker, *FUSED, "--no-http", "--model", f"flux={checkpoint('flux')}"]
    engine += ["--state-dir", root / "engine", "--max-steps", ENDLESS_STEPS]
    with ExitStack() as stack:
        admins = [stack.enter_context(serving(*front, command="frontend", key=ADMIN)) for _ in "ab"]
        stack.enter_context(a_server(*engine))
        until(lambda: all(admin.get("/health").is_success for admin in admins))

        def tenant(**limits):
            name = secrets.token_hex(4)
            return [accounts.client(admin, name, **limits) for admin in admins]

        yield SimpleNamespace(admins=admins, tenant=tenant, root=root, database=database)


@pytest.mark.parametrize(
    ("limit", "accepted"), [({"max_outputs_per_day": 21}, 10), ({"max_requests_per_minute": 7}, 7)]
)
def test_no_race_lets_a_tenant_past_its_quota(fleet, limit, accepted):
    tenants = [fleet.tenant(**limit) for _ in range(3)]
    senders = [client for clients in tenants for _ in range(12) for client in clients]

    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(lambda c: c.post("/generate", json=REQUEST | {"n": 2}), senders))

    for number, (first, second) in enumerate(tenants):
        codes = Counter(answer.status_code for answer in answers[24 * number :][:24])
        assert codes == {200: accepted, 429: 24 - accepted}
        assert (used(first, "jobs"), used(second, "outputs")) == (accepted, 2 * accepted)
        spent = (job["usage"]["device_seconds"] for job in first.json("/jobs")["data"])
        assert 0 < used(second, "device_seconds") == pytest.approx(sum(spent))


def test_a_lora_reaches_the_engine_and_erasure_reaches_every_copy(fleet, loras, checkpoint):
    (first, second), secret = fleet.tenant(own_loras=1), secrets.token_hex(12)
    lora = save(load_file(loras[1]), {"note": secret, "padding": "x" * PART_BYTES})
    unfit = first.put("/loras/mine", content=save({"unet.x.lora_A.weight": torch.ones(1, 1)}))
    assert "does not suit" in assert_error(unfit, 400, "invalid_request")
    first.put("/loras/mine", content=lora).raise_for_status()

    [output] = second.generate(**REQUEST, lora="mine")["outputs"]

    expected = stock_with(checkpoint("flux"), REQUEST, output["seed"], loras=[(loras[1], 1, {})])
    assert_matches(np.asarray(second.image(output)) / 255, expected[0])
    assert files_with(fleet.root / "engine", secret.encode())

    running = first.submit(**ENDLESS | {"prompt": secret})
    until(lambda: second.job(running)["usage"]["device_seconds"])
    erased = fleet.admins[1].delete(f"/tenants/{first.name}/data").json()

    assert (erased["jobs"], erased["loras"], len(erased["warnings"])) == (2, 1, 2)
    assert_error(first.get(f"/jobs/{running}"), 404, "not_found")
    until(lambda: not files_with(fleet.root, secret.encode()))
    with psycopg.connect(fleet.database, autocommit=True) as database:
        database.execute("CHECKPOINT")
        query = "SELECT pg_read_binary_file(pg_relation_filepath('triptych.jobs'))"
        [pages] = database.execute(query).fetchone()
    assert secret.encode() not in pages
    assert used(first, "jobs") == 2


def test_a_replacement_goes_through_the_broker(fleet, checkpoint, tmp_path):
    tuned, (first, second) = (
        fine_tune(checkpoint("flux"), tmp_path / "new", "transformer"),
        fleet.admins,
    )

    first.put("/models/flux", json={"model": str(tuned), "replace": True}).raise_for_status()

    second.assert_stock(second.generate(**REQUEST)["outputs"][0], tuned, REQUEST)
    assert [model["source"] for model in second.json("/status")["models"]] == [str(tuned)]
