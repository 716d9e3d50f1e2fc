"""A tenant's own LoRAs, and the erasure of all that it has."""

import json
import secrets
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from safetensors.torch import load_file, save

from tests.adapting import as_json, picture, stock_with, write_lora
from tests.engine.tenants.accounts import ADMIN, ENDLESS, REQUEST, files_with, used
from tests.families import assert_matches
from tests.serving import ENDLESS_STEPS, FUSED, assert_error, serving, until


@pytest.fixture
def assert_wears(checkpoint):
    def assert_wears(client, job, file):
        [output] = job["outputs"]
        expected = stock_with(checkpoint("flux"), REQUEST, output["seed"], loras=[(file, 1, {})])
        assert_matches(np.asarray(client.image(output)) / 255, expected[0])

    return assert_wears


def put(client, name, file):
    return client.put(f"/loras/{name}", content=file.read_bytes()).raise_for_status().json()


def test_a_lora_is_its_tenants_alone_and_hides_the_servers_own(tenant, admin, loras, assert_wears):
    owner, other = tenant(own_loras=2, adapters=[]), tenant(own_loras=2)
    added = put(owner, "mine", loras[1])
    put(owner, "house", loras[2])

    assert_wears(owner, owner.generate(**REQUEST, lora="mine"), loras[1])
    tagged = {"prompt": REQUEST["prompt"] + "<lora:house:1>", "prompt_syntax": "a1111"}
    assert_wears(owner, owner.generate(**REQUEST | tagged), loras[2])
    assert owner.json("/v1/models/flux", lora="mine")["lora_sha256"] == added["sha256"]
    for client, names in ((owner, ["house", "mine"]), (other, ["house"]), (admin, ["house"])):
        assert client.json("/v1/models/flux")["accepts"]["loras"] == names
        assert [lora["name"] for lora in client.json("/sdapi/v1/loras")] == names
    assert [lora["name"] for lora in owner.json("/loras")["data"]] == ["house", "mine"]
    assert_wears(other, other.generate(**REQUEST, lora="house"), loras[0])
    for client in (other, admin):
        refused = client.post("/generate", json=REQUEST | {"lora": "mine"})
        assert "did you mean" not in assert_error(refused, 400, "invalid_request", "lora")
        assert_error(client.delete("/loras/mine"), 404, "not_found")
        assert not client.json("/loras")["data"]


def test_a_tenant_has_at_most_its_own_loras_and_can_replace_them(tenant, loras, assert_wears):
    client, body = tenant(own_loras=1), loras[1].read_bytes()
    put(client, "one", loras[1])

    assert "own_loras" in assert_error(client.put("/loras/two", content=body), 403, "forbidden")
    assert_error(tenant().put("/loras/one", content=body), 403, "forbidden")

    put(client, "one", loras[2])
    assert_wears(client, client.generate(**REQUEST, lora="one"), loras[2])
    client.delete("/loras/one").raise_for_status()
    assert put(client, "two", loras[1])["model"] == "flux"


def test_a_file_that_is_unfit_or_could_harm_others_is_refused(
    tenant, loras, checkpoint, state, tmp_path
):
    def with_settings(**settings):
        saved = json.dumps({f"transformer.{key}": value for key, value in settings.items()})
        return save(load_file(loras[1]), {"lora_adapter_metadata": saved})

    client, before = tenant(own_loras=1), set((state / "outputs").iterdir())
    bodies = {
        "not a whole safetensors": json.dumps({"path": str(loras[1])}).encode(),
        "does not suit": write_lora(checkpoint("sd"), tmp_path / "sd", ["unet"]).read_bytes(),
        "changes the model itself": with_settings(init_lora_weights="olora"),
        "by a pattern": with_settings(target_modules="(.*)*x"),
        "sets megatron_config": with_settings(megatron_config={"a": 1}),
        "empty": b"",
    }

    for problem, body in bodies.items():
        assert problem in assert_error(client.put("/loras/x", content=body), 400, "invalid_request")
    assert_error(client.put("/loras/x", content=bytes(2**20 + 1)), 413, "too_large")
    assert_error(client.put("/loras/x?model=other"), 404, "model_not_found", "model")
    assert set((state / "outputs").iterdir()) == before


def test_a_lora_that_diffusers_saved_with_its_settings_is_taken(tenant, loras, tmp_path):
    from diffusers import FluxPipeline
    from peft import LoraConfig

    layers = {key.removeprefix("transformer."): value for key, value in load_file(loras[1]).items()}
    config = LoraConfig(r=4, target_modules=sorted({key.rsplit(".", 2)[0] for key in layers}))
    FluxPipeline.save_lora_weights(
        tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict()
    )

    assert put(tenant(own_loras=1), "saved", next(tmp_path.iterdir()))["warnings"] == []


def test_an_accepted_job_keeps_a_deleted_lora_across_a_restart(
    accounts, checkpoint, loras, assert_wears, tmp_path
):
    flags = [*FUSED, *accounts.flags, "--model", f"flux={checkpoint('flux')}", "--grace", 0]
    flags += ["--state-dir", tmp_path, "--max-batch-size", 1, "--max-steps", ENDLESS_STEPS]
    with serving(*flags, key=ADMIN) as admin:
        client = accounts.client(admin, "patient", own_loras=2)
        put(client, "gone", loras[1])
        put(client, "kept", loras[2])
        admin.reached(blocker := admin.submit(**ENDLESS), "running")
        job = client.submit(**REQUEST, lora="gone")
        client.delete("/loras/gone").raise_for_status()

    with serving(*flags, "--keep-gb", 1e-9, key=ADMIN) as admin:
        client = accounts.client(admin, "patient", own_loras=2)
        admin.cancel(blocker)
        assert_wears(client, client.ended(job), loras[1])
        assert_wears(client, client.generate(**REQUEST, lora="kept"), loras[2])


def test_after_erasure_no_file_holds_what_the_tenant_sent(tenant, admin, state, loras, tmp_path):
    client, other, secret = tenant(own_loras=1), tenant(), secrets.token_hex(12)
    (lora := tmp_path / "lora").write_bytes(save(load_file(loras[1]), {"note": secret}))
    for _ in range(2):
        put(client, secret, lora)
    upload = client.post("/uploads", content=secret.encode()).json()["id"]
    for length in (1, 100, 300):
        client.generate(**REQUEST | {"prompt": f"{secret} " * length})
        kept = other.generate(**REQUEST)
    edit = as_json({"prompt": secret, "image": picture(1), "lora": secret})
    client.reached(client.submit(**ENDLESS | edit), "running")
    assert "jobs.sqlite3-wal" in files_with(state, secret.encode())
    assert_error(client.delete(f"/tenants/{client.name}/data"), 403, "forbidden")

    erased = admin.delete(f"/tenants/{client.name}/data").json()

    assert erased == {"tenant": client.name, "jobs": 4, "uploads": 1, "loras": 1, "warnings": []}
    assert not files_with(state, secret.encode())
    assert not client.json("/jobs")["data"] and not client.json("/loras")["data"]
    assert_error(client.get(f"/uploads/{upload}"), 404, "not_found")
    assert (used(client, "jobs"), used(client, "outputs")) == (4, 3)
    assert other.get(other.job(kept["id"])["outputs"][0]["url"]).is_success
    until(lambda: not any(worker["active"] for worker in admin.workers()))
    assert_error(admin.delete("/tenants/misspelt/data"), 404, "not_found")


@pytest.mark.thorough
def test_an_erasure_that_a_reader_holds_up_says_so_and_can_be_repeated(tenant, admin, state):
    client, secret = tenant(), secrets.token_hex(12)
    client.generate(**REQUEST | {"prompt": secret})

    with closing(sqlite3.connect(state / "jobs.sqlite3")) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM jobs").fetchone()
        refused = admin.delete(f"/tenants/{client.name}/data")

    assert "is reading it" in assert_error(refused, 503, "unavailable")
    assert admin.delete(f"/tenants/{client.name}/data").is_success
    assert not files_with(state, secret.encode())
