"""A server on a machine that is busy or short of something, and the ends of its processes."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest

from benchmarks import stress
from benchmarks.harness.server import free_port, running
from stages.demo import CHECKPOINT
from tests.serving import ENDLESS_STEPS, FUSED, Client, events, serving, survivors, until

pytestmark = pytest.mark.thorough

REQUEST = {"prompt": "a red circle on a blue background", "num_inference_steps": 4}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def client(log):
    flags = [*FUSED, "--max-steps", ENDLESS_STEPS, "--alive-file", log.with_name("alive")]
    few_files = ["prlimit", "--nofile=128:512"]
    with (
        log.open("w") as stderr,
        serving(*flags, prefix=few_files, stderr=stderr, ray=True) as client,
    ):
        yield client


def assert_serves(client):
    client.assert_stock(client.generate(**REQUEST)["outputs"][0], CHECKPOINT, REQUEST)


def test_the_limit_on_files_is_raised_and_past_it_a_client_is_refused_at_once(client, log):
    server = psutil.Process(client.server.process.pid)
    job = client.submit(**REQUEST | {"num_inference_steps": ENDLESS_STEPS})
    with contextlib.ExitStack() as stack:
        lines = stress.listening(client.server, job, 500, stack)
        answers = [line.recv(12) for line in lines]
        client.cancel(job)

    assert server.rlimit(resource.RLIMIT_NOFILE) == (512, 512)
    assert set(answers[:256]) == {b"HTTP/1.1 200"} and answers[-1] == b"HTTP/1.1 503"
    assert log.read_text().count("refusing connections") == 1 and "Traceback" not in log.read_text()
    until(lambda: server.num_fds() < 256)
    assert_serves(client)


def test_a_crowd_of_listeners_gets_fewer_steps_and_each_the_end(client):
    def listen(_):
        with client.stream("GET", f"/jobs/{job}/events") as answer:
            return [name for name, _ in events(answer)]

    job = client.submit(**REQUEST | {"num_inference_steps": 400})
    with ThreadPoolExecutor(40) as threads:
        heard = list(threads.map(listen, range(40)))

    assert {names[-1] for names in heard} == {"succeeded"}
    assert 0 < max(names.count("progress") for names in heard) < 200


def test_a_job_behind_a_long_one_is_told_of_the_work_ahead(client):
    long = [client.submit(**REQUEST | {"num_inference_steps": ENDLESS_STEPS}) for _ in range(8)]
    job = client.submit(**REQUEST)

    # No machine takes 1,000 steps a second for each of eight samples.
    until(lambda: (client.job(job)["estimated_wait"] or 0) > ENDLESS_STEPS / 1000)

    for other in (job, *long):
        client.cancel(other)


def test_a_cancel_ends_one_endless_operation_and_costs_no_other_job(client):
    [before] = client.workers()
    job = client.submit(**REQUEST, size=4096)
    process = psutil.Process(before["pid"])
    spent = process.cpu_times().user
    until(lambda: process.cpu_times().user > spent + 8)
    other = client.submit(**REQUEST)

    client.cancel(job)

    client.assert_stock(client.ended(other)["outputs"][0], CHECKPOINT, REQUEST)
    until(lambda: client.all_ready() and not client.workers()[0]["active"])


def test_the_alive_file_keeps_being_touched(client, log):
    log.with_name("alive").unlink()

    until(log.with_name("alive").exists)


def test_an_idle_connection_outlasts_a_load_balancers_minute(client):
    with socket.create_connection(("127.0.0.1", httpx.URL(client.server.url).port), 62) as line:
        line.sendall(b"HEAD /files/none HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert line.recv(4096).startswith(b"HTTP/1.1 404")

        with pytest.raises(TimeoutError):
            line.recv(1)


def test_listeners_that_never_read_are_closed_quietly(tmp_path, forked):
    assert stress.deaf(tmp_path) == {"open": 0, "complaints": 0}


def test_six_workers_start_beside_three_busy_loops_for_each_core():
    pools = ["--encoders", 1, "--denoisers", 4, "--decoders", 1]
    loops = stress.busy_loops(3 * len(os.sched_getaffinity(0)))
    with loops, serving(*pools, forked=False) as client:
        assert [worker["restarts"] for worker in client.workers()] == [0] * 6
        assert_serves(client)


def test_workers_have_normal_priority_and_nothing_outlives_a_killed_server():
    with serving(*FUSED, forked=False) as client:
        assert psutil.Process(client.workers()[0]["pid"]).nice() == os.nice(0)
        processes = client.server.processes
        client.server.process.kill()

        until(lambda: not survivors(processes), seconds=10)


def test_a_frozen_raylet_ends_the_server_with_1():
    with serving(*FUSED, forked=False) as client:
        processes = client.server.processes
        next(process for process in processes if process.name() == "raylet").suspend()

        assert client.server.process.wait(120) == 1
        until(lambda: not survivors(processes), seconds=10)


def test_a_worker_that_is_killed_while_it_starts_is_started_again():
    def strike():
        early = Client(SimpleNamespace(url=f"http://127.0.0.1:{port}"))

        def first_pid():
            with contextlib.suppress(httpx.ConnectError):
                return next((worker["pid"] for worker in early.workers()), None)

        os.kill(until(first_pid), signal.SIGKILL)

    port = free_port()
    with ThreadPoolExecutor() as threads:
        struck = threads.submit(strike)
        with serving(*FUSED, "--port", port, forked=False) as client:
            struck.result()
            assert client.workers()[0]["restarts"] == 1


def test_a_small_dev_shm_is_named_once_and_unknown_memory_never(tmp_path):
    small = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m x /dev/shm && exec "$@"',
        "-",
    ]
    if subprocess.run([*small, "true"]).returncode:
        pytest.skip("mounting a small file system needs root")
    models = [f"--model={name}={CHECKPOINT}" for name in "ab"]

    with (
        (tmp_path / "log").open("w") as log,
        serving(*models, *FUSED, prefix=small, stderr=log, ray=True),
    ):
        said = (tmp_path / "log").read_text()

    assert said.count("--shm-size") == 1
    assert "room for 0" not in said and "is waiting" not in said


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_ctrl_c_during_the_imports_is_quiet(command):
    line = [sys.executable, "-X", "importtime", "-m", f"launch.{command}", "--help"]
    with running(line, {}, stderr=subprocess.PIPE) as process:
        next(imported for imported in process.stderr if "pydantic" in imported)
        process.send_signal(signal.SIGINT)

        assert "Traceback" not in process.stderr.read()
        assert process.wait() == -signal.SIGINT


def test_a_server_under_steady_load_gets_its_kernels(tmp_path, forked):
    assert stress.compiling(tmp_path)["seconds"] is not None
