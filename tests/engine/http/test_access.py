"""Keys, tenants and origins."""

import hashlib

import pytest

from engine.config import ServerConfig
from engine.errors import StartError
from engine.http.keys import Keys
from tests.families import arguments
from tests.serving import ENDLESS_STEPS, FUSED, Client, assert_error, serving

REQUEST = arguments("flux", num_inference_steps=2)
TENANTS = f"""
[tenants.ada]
keys = ["ada-secret-1"]
max_priority = 1
max_queued = 2

[tenants.bob]
keys = ["sha256:{hashlib.sha256(b"bob-secret").hexdigest()}"]
models = ["another"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, door):
    return tmp_path_factory.mktemp("access")


@pytest.fixture(scope="module")
def client(checkpoint, folder, door):
    (folder / "keys.toml").write_text(TENANTS)
    flags = ["--model", f"tiny={checkpoint('flux')}", *FUSED, "--max-batch-size", 1]
    flags += ["--api-key", "first-secret", "--api-key", "second-secret"]
    flags += ["--admin-api-key", "admin-secret", "--keys-file", folder / "keys.toml"]
    flags += ["--cors-origin", "https://app.example", "--state-dir", folder / "state"]
    flags += ["--max-steps", ENDLESS_STEPS, "--default", "seed=42", *door]
    with (
        (folder / "log").open("w") as log,
        serving(*flags, key="first-secret", stderr=log) as client,
    ):
        yield client


@pytest.fixture
def using(client):
    return lambda key: Client(client.server, key)


@pytest.mark.parametrize("key", [None, "wrong", "first-secre", TENANTS.split('"')[3]])
def test_without_a_valid_key_only_probes_files_and_the_reference_answer(client, using, key):
    [output] = client.generate(**REQUEST)["outputs"]
    stranger = using(key)

    assert output["seed"] == 42
    for path in ("/health", "/live", "/docs", "/openapi.json", output["url"]):
        assert stranger.get(path).is_success
    for path in ("/status", "/jobs", "/jobs/a/events", "/nowhere"):
        assert_error(stranger.get(path), 401, "unauthorized")
    assert_error(stranger.post("/generate", json=REQUEST), 401, "unauthorized")


def test_a_key_sees_and_cancels_only_its_own_jobs(client, using, hold):
    [job], other = hold(1), using("second-secret")
    other.delete("/jobs").raise_for_status()

    for method, path in [("GET", ""), ("GET", "/events"), ("POST", "/keepalive"), ("DELETE", "")]:
        assert_error(other.request(method, f"/jobs/{job}{path}"), 404, "not_found")
    assert other.json("/jobs")["data"] == []
    assert other.submit(**REQUEST, request_id=job) == job
    assert other.cancel(job)["status"] == "cancelled"
    assert other.delete("/jobs").json() == {"deleted": 1}
    assert_error(other.post(f"/jobs/{job}/cancel"), 404, "not_found")

    assert client.job(job)["status"] == "running"


def test_keys_take_turns_unless_a_broker_keeps_the_line(client, door, using, hold):
    [holder], other = hold(1), using("second-secret")
    crowd = [client.submit(**REQUEST) for _ in range(20)]
    late = other.submit(**REQUEST)
    assert other.job(late)["position"] == (21 if door else 2)

    client.cancel(holder)

    def ended_at(job):
        return job["created_at"] + job["timings"]["total"]

    assert (ended_at(other.ended(late)) > ended_at(client.ended(crowd[2]))) == bool(door)


def test_a_tenant_is_held_to_its_priority_quota_and_models(using, hold):
    hold(1)
    ada = using("ada-secret-1")

    assert_error(ada.post("/jobs", json={**REQUEST, "priority": 2}), 403, "forbidden", "priority")
    assert_error(using("bob-secret").post("/jobs", json=REQUEST), 403, "forbidden", "model")
    for _ in range(2):
        ada.submit(**REQUEST)
    assert "this key" in assert_error(ada.post("/jobs", json=REQUEST), 429, "queue_full")
    ada.delete("/jobs").raise_for_status()


def test_a_rotated_key_keeps_its_jobs_and_a_broken_file_changes_nothing(using, folder):
    job = using("ada-secret-1").generate(**REQUEST)["id"]
    try:
        for text in (TENANTS.replace("secret-1", "secret-2"), "keys = [ada-secret-3"):
            (folder / "keys.toml").write_text(text)
            assert using("ada-secret-2").job(job)["status"] == "succeeded"
            assert_error(using("ada-secret-1").get(f"/jobs/{job}"), 401, "unauthorized")
    finally:
        (folder / "keys.toml").write_text(TENANTS)


def test_only_the_admin_key_gets_past_the_guard_of_admin_paths(client, using):
    for method, path in [("PATCH", "/pools"), ("POST", "/workers/a/drain"), ("PUT", "/models/a")]:
        assert_error(client.request(method, path), 403, "forbidden")
        assert using("admin-secret").request(method, path).status_code not in (401, 403)


def test_only_an_allowed_origin_can_submit_and_read_the_answer(client, using):
    allowed = {"Origin": "https://app.example"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }

    assert using(None).options("/generate", headers={**allowed, **asking}).is_success
    answer = client.post("/generate", json=REQUEST, headers=allowed)
    assert answer.is_success
    assert answer.headers["access-control-allow-origin"] == "https://app.example"
    answer = client.post("/generate", json=REQUEST, headers={"Origin": "https://app.example.org"})
    assert_error(answer, 403, "forbidden")


def test_no_key_is_logged_or_stored(client, using, folder):
    for key in ("ada-secret-1", "admin-secret", "first-secret"):
        using(key).generate(**REQUEST)

    files = [folder / "log", *(file for file in (folder / "state").iterdir() if file.is_file())]
    written = client.server.banner.encode() + b"".join(file.read_bytes() for file in files)
    assert b"tenant:ada" in written
    assert b"-secret" not in written


def test_a_keys_file_from_a_windows_editor_is_read(tmp_path):
    file = tmp_path / "keys.toml"
    file.write_text(TENANTS, encoding="utf-8-sig", newline="\r\n")

    assert Keys(ServerConfig(keys_file=file)).identify("ada-secret-1").tenant.max_queued == 2


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('[tenants.a]\nkey = "my-secret"', "tenants.a.keys"),
        ('[tenants.a]\nkeys = ["my-secret "]', "without spaces"),
        ('[tenants.a]\nkeys = [""]', "not empty"),
        ('[tenants.a]\nkeys = ["my-secret"]\n[tenants.b]\nkeys = ["my-secret"]', "another tenant"),
        ("[tenants.a]\nkeys = [my-secret]", "line 2"),
    ],
)
def test_a_mistake_in_the_keys_file_is_named_without_quoting_a_key(tmp_path, text, says):
    (tmp_path / "keys.toml").write_text(text)

    with pytest.raises(StartError, match=says) as raised:
        Keys(ServerConfig(keys_file=tmp_path / "keys.toml"))

    assert "my-secret" not in str(raised.value)


def test_a_keys_tenant_keeps_its_stored_name():
    caller = Keys(ServerConfig(api_key=["example"])).identify("example")
    assert caller.tenant.name == "key:4e655c9e6a5729fd621f9bc76a22b2e5"
