"""Mistakes in the settings, and a broker that is not there yet."""

import asyncio
import subprocess
import sys
from urllib.parse import quote

import pytest

from benchmarks.harness.server import free_port
from engine import StartError
from engine.broker.transport.connection import Connection
from engine.config.front_end import BrokerSettings
from engine.store.postgres import Postgres
from engine.tasks import Tasks
from launch import frontend, serve
from tests.serving import assert_error, serving, until

NOWHERE = "amqp://ada:hunter2@127.0.0.1:1"


def refusal(command, capsys, *flags):
    with pytest.raises(SystemExit) as raised:
        command.main(["--port", "0", *map(str, flags)])
    said = f"{raised.value.code} {capsys.readouterr().err}"
    assert "hunter2" not in said
    return said


@pytest.mark.parametrize(
    ("command", "flags", "says"),
    [
        (frontend, [], "--broker: is needed"),
        (frontend, ["--broker", "redis://ada:hunter2@127.0.0.1"], "amqp[s]://"),
        (frontend, ["--broker", "amqp://ada:hunter2/x@127.0.0.1"], "URL-encoded"),
        (frontend, ["--broker", "amqp://ada:12#hunter2@127.0.0.1"], "URL-encoded"),
        (frontend, ["--broker", NOWHERE, "--queue-name", "my queue"], "--queue-name"),
        (frontend, ["--broker", NOWHERE, "--database-url", "mysql://hunter2"], "postgresql://"),
        (frontend, ["--broker", NOWHERE, "--output-url", "/tmp"], "go together"),
        (serve, ["--no-http"], "needs a --broker"),
    ],
)
def test_a_mistake_names_its_flag_and_no_password(command, flags, says, capsys):
    assert says in refusal(command, capsys, *flags)


@pytest.mark.parametrize("password", ["hunter2", "hunter2%", "x@hunter2", "x/hunter2"])
def test_a_database_that_cannot_be_used_is_named_without_its_password(password):
    with pytest.raises(StartError, match="--database-url") as raised:
        Postgres(f"postgresql://ada:{password}@127.0.0.1:1/jobs")
    assert "hunter2" not in str(raised.value)


@pytest.mark.thorough
def test_a_login_that_waiting_would_not_cure_ends_the_start(rabbit, tmp_path):
    def said(url, *flags):
        command = [sys.executable, "-m", "launch.frontend", "--port", "0", "--state-dir", tmp_path]
        command += ["--broker", url, "--queue-name", "logins", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
        assert "hunter2" not in done.stderr and rabbit.password not in done.stderr
        return done.stderr

    assert "refused" in said(rabbit.url.replace(rabbit.password, "hunter2")).lower()
    assert "certificate" in said(rabbit.tls_url)
    assert "vhost" in said(rabbit.url + quote("no such"))
    with serving("--broker", rabbit.url, "--queue-name", "logins", command="frontend"):
        assert "--broker-secret" in said(rabbit.url, "--broker-secret", "hunter2")


def test_a_front_end_waits_for_its_broker():
    with serving("--broker", f"amqp://127.0.0.1:{free_port()}", command="frontend") as client:
        assert client.json("/status")["broker"] == "away" and client.get("/live").is_success
        assert_error(client.get("/health"), 503, "unavailable")
        assert_error(client.post("/jobs", json={"prompt": "a cat"}), 503, "unavailable")
        assert client.json("/v1/models")["data"] == []


@pytest.mark.thorough
def test_a_memory_alarm_is_named_in_the_log(rabbit, tmp_path):
    flags = ["--broker", rabbit.url, "--queue-name", "alarm"]
    with (
        (tmp_path / "log").open("w") as log,
        serving(*flags, command="frontend", stderr=log) as client,
    ):
        rabbit.control("set_vm_memory_high_watermark", "0.000001")
        try:
            until(
                lambda: client.get("/status") and "low on memory" in (tmp_path / "log").read_text()
            )
        finally:
            rabbit.control("set_vm_memory_high_watermark", "0.4")
        until(lambda: "alarm is over" in (tmp_path / "log").read_text())


def test_a_404_from_the_broker_is_waited_out(rabbit):
    """That is its answer for a queue whose node is down."""
    tries = []

    async def prepare(session):
        tries.append(session)
        if len(tries) == 1:
            await session.do(session._inbound.get_queue("on-a-node-that-is-down"))

    async def start():
        link = Connection(BrokerSettings(broker=rabbit.url), Tasks(pytest.fail), 1)
        await link.start(prepare)
        assert await asyncio.wait_for(link.connected(), 60) is tries[1]
        await link.close()

    asyncio.run(start())
