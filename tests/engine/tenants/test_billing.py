"""Usage, quotas and webhook secrets."""

import base64
import csv
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.engine.tenants.accounts import ADMIN, ENDLESS, REQUEST, used
from tests.serving import FUSED, assert_error, serving, until, webhook_receiver


def test_usage_is_that_of_the_jobs_and_outlives_them(tenant, admin):
    client, other, began = tenant(), tenant(), datetime.now(UTC).date().isoformat()
    jobs = [client.generate(**REQUEST, n=3), client.generate(**REQUEST | {"width": 48})]
    other.generate(**REQUEST)
    client.delete("/jobs").raise_for_status()

    assert [jobs[0]["usage"][name] for name in ("outputs", "pixels", "steps")] == [3, 3 * 1024, 12]
    totals = [used(client, name) for name in ("jobs", "outputs", "pixels", "steps")]
    assert totals == [2, 4, 3 * 1024 + 48 * 32, 16]
    seconds = sum(job["usage"]["device_seconds"] for job in jobs)
    assert used(client, "device_seconds") == pytest.approx(seconds) and seconds > 0
    rows = client.json("/usage")["data"]
    assert {(r["tenant"], r["model"]) for r in rows} == {(client.name, "flux")}
    assert admin.json("/usage", tenant=client.name, since=began)["data"] == rows
    assert {client.name, other.name} <= {row["tenant"] for row in admin.json("/usage")["data"]}
    assert not used(client, "jobs", until="2020-01-01")
    assert_error(client.get("/usage", params={"tenant": other.name}), 403, "forbidden", "tenant")


@pytest.mark.parametrize("query", ["since=noon", "since=2026-02-02&until=2026-02-01", "tenant=%00"])
def test_a_bad_question_about_usage_names_its_field(admin, query):
    field = query.rpartition("&")[2].partition("=")[0]

    assert_error(admin.get(f"/usage?{query}"), 400, "invalid_request", field)


def test_a_tenants_name_stays_text_in_the_csv(tenant):
    client = tenant('=HYPERLINK("x","é")')
    client.generate(**REQUEST)

    answer = client.get("/usage", headers={"Accept": "text/csv"})

    [row], [same] = csv.DictReader(answer.text.splitlines()), client.json("/usage")["data"]
    assert row == {name: str(value) for name, value in same.items()} | {"tenant": f"'{client.name}"}
    assert client.get("/usage?format=csv").content == answer.content


def test_tenants_share_the_workers_time_and_pay_for_cancelled_jobs_too(tenant, admin):
    one, three, before = tenant(), tenant(), admin.json("/status")
    first, others = one.submit(**ENDLESS), three.submit(**ENDLESS, n=3)

    def steps_reach(step):
        until(lambda: three.job(others)["progress"]["step"] >= step)
        return [c.job(j)["usage"] for c, j in ((one, first), (three, others))]

    early, late = steps_reach(10), steps_reach(three.job(others)["progress"]["step"] + 150)
    ended = [one.cancel(first), three.cancel(others)]

    costs = [
        (b["device_seconds"] - a["device_seconds"]) / (b["steps"] - a["steps"])
        for a, b in zip(early, late, strict=True)
    ]
    assert costs[0] == pytest.approx(costs[1], rel=0.25)
    billed = [used(client, "device_seconds") for client in (one, three)]
    assert billed == [job["usage"]["device_seconds"] for job in ended]
    assert not used(three, "outputs")
    # Only what came after a job's last report is not billed.
    assert admin.json("/status")["busy_seconds"] - before["busy_seconds"] - sum(billed) + 0.01 >= 0
    assert sum(billed) > sum(usage["device_seconds"] for usage in late) - 1e-3


def test_the_device_seconds_of_finished_jobs_add_up_to_the_workers_time(tenant, admin):
    def busy():
        return sum(worker["busy_seconds"] for worker in admin.workers())

    client = tenant()
    until(lambda: not any(worker["active"] for worker in admin.workers()))
    client.generate(**REQUEST)  # Its results bring each worker's time up to date.
    before = busy() - used(client, "device_seconds")
    chain = {"then": [{"strength": 0.5}], "n": 2}

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda more: client.generate(**REQUEST | more), [{}, {"n": 4}, chain] * 2))

    assert used(client, "device_seconds") == pytest.approx(busy() - before, abs=0.01)


def test_outputs_count_from_their_admission_and_a_cancelled_job_gives_them_back(tenant):
    client = tenant(max_outputs_per_day=5)
    client.generate(**REQUEST, n=2)
    held = client.submit(**ENDLESS, n=2, request_id="held")

    refused = client.post("/v1/images/generations", json=REQUEST | {"n": 2})

    assert "1 of 5 are left" in assert_error(refused, 429, "quota_exceeded")
    assert abs(int(refused.headers["retry-after"]) + time.time() % 86400 - 86400) < 30
    client.cancel(held)
    client.generate(**REQUEST, n=3)
    assert_error(client.post("/jobs", json=REQUEST), 429, "quota_exceeded")
    again = client.post("/jobs", json=REQUEST | {"request_id": held})
    assert_error(again, 409, "duplicate_request", "request_id")
    assert len(client.json("/jobs")["data"]) == used(client, "jobs") == 3


def test_an_unfinished_job_holds_the_seconds_that_it_is_expected_to_take(tenant, admin):
    admin.generate(**REQUEST)
    client = tenant(max_device_seconds_per_day=30)
    endless = client.submit(**ENDLESS, n=16)

    assert "expected" in assert_error(client.post("/jobs", json=REQUEST), 429, "quota_exceeded")

    client.cancel(endless)
    assert client.generate(**REQUEST)["outputs"]


def test_quotas_hold_after_a_restart_and_the_log_has_each_jobs_usage(accounts, tmp_path):
    limits = {
        "max_outputs_per_day": 1,
        "max_device_seconds_per_day": 1e-6,
        "max_requests_per_minute": 1,
    }
    flags = [*FUSED, *accounts.flags, "--state-dir", tmp_path / "state", "--log-format", "json"]
    request = {"prompt": "a red circle", "num_inference_steps": 2}
    with (tmp_path / "log").open("w") as log, serving(*flags, key=ADMIN, stderr=log) as admin:
        clients = [accounts.client(admin, name, **{name: most}) for name, most in limits.items()]
        usage = [client.generate(**request)["usage"] for client in clients]
        for client in clients:
            client.delete("/jobs").raise_for_status()

    with serving(*flags, key=ADMIN) as admin:
        for name, most in limits.items():
            refused = accounts.client(admin, name, **{name: most}).post("/generate", json=request)
            assert name in assert_error(refused, 429, "quota_exceeded")
            assert 0 < int(refused.headers["retry-after"]) <= (60 if "minute" in name else 86400)
    lines = [json.loads(line) for line in (tmp_path / "log").open() if '"device_seconds"' in line]
    told = [
        [line[n] for n in ("outputs", "pixels", "sample_steps", "device_seconds")] for line in lines
    ]
    assert told == [list(each.values()) for each in usage]


def test_both_secrets_verify_during_a_rotation_and_only_the_new_one_after(tenant, accounts, state):
    old, new = (f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}" for _ in range(2))
    client, shared = tenant(), (state / "webhook-secret").read_text()

    def accepted_with(*own):
        accounts.write(client.name, webhook_secrets=own)
        client.submit(**REQUEST, webhook_url=url)
        _, headers, body = received.get(timeout=60)
        for secret in (shared, old, new):
            try:
                assert Webhook(secret).verify(body, headers)["status"] == "succeeded"
                yield secret
            except WebhookVerificationError:
                pass

    with webhook_receiver([204] * 4) as (url, received):
        for own in ([old], [old, new], [new]):
            assert list(accepted_with(*own)) == own
        assert list(accepted_with()) == [shared]
