"""`Engine` in this process, and so what can be seen only from inside Ray."""

import asyncio
import gc
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import ray

from dispatch import PoolDispatcher
from engine import Engine, JobError
from engine.config import ServerConfig
from engine.executors.ray.relay import Inline
from engine.http.server import listen, serving
from engine.job_service.live_job import LiveJob
from engine.runtime.execution import Execution
from stages import Work
from tests import forking
from tests.families import arguments, assert_image_is_stock
from tests.serving import ENDLESS_STEPS, Client, assert_error, until

REQUEST = arguments("flux")


@pytest.fixture(scope="module")
def engine(checkpoint):
    settings = {"denoisers": 4, "dispatch_policy": "round-robin", "max_steps": ENDLESS_STEPS}
    with (
        mock.patch.dict(
            os.environ, forking.environment(), RAY_max_direct_call_object_size="100000"
        ),
        Engine(checkpoint("flux"), batch_tokens=10**6, **settings) as engine,
    ):
        yield engine


@contextmanager
def listening(engine):
    config = ServerConfig(port=0)
    with listen(config) as listener:
        server = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        with serving(engine, config, listener), Client(server) as client:
            yield client


@pytest.fixture
def client(engine):
    with listening(engine) as client:
        yield client


def assert_stock(output, folder, request):
    assert_image_is_stock(output.image, folder, request, output.seed)


def idle(engine):
    return not any(worker["active"] for worker in engine.status()["workers"])


def test_round_robin_gives_every_denoiser_its_turn(engine, checkpoint):
    jobs = [engine.generate(**REQUEST, seed=seed) for seed in range(4)]
    spread = engine.generate(**REQUEST, n=4)

    for outputs in ([job.outputs[0] for job in jobs], spread.outputs):
        assert {output.workers[1] for output in outputs} == {f"denoiser-{i}" for i in range(4)}
    assert_stock(jobs[0].outputs[0], checkpoint("flux"), REQUEST)


def test_progress_is_told_step_by_step_and_errors_are_raised(engine):
    steps = []
    engine.generate(**REQUEST, on_progress=lambda *progress: steps.append(progress))

    assert steps == [(step, 12) for step in range(1, 13)]
    with pytest.raises(JobError, match="cannot be greater than 512") as raised:
        engine.generate(**{**REQUEST, "max_sequence_length": 600})
    assert (raised.value.code, raised.value.param) == ("invalid_request", "max_sequence_length")


def test_the_status_can_be_read_while_progress_is_told(engine):
    seen = []
    engine.generate(**REQUEST, on_progress=lambda *_: seen.append(engine.status()))

    assert [len(status["workers"]) for status in seen] == [6] * 12


def test_cancelling_an_async_call_cancels_its_job(engine, checkpoint):
    async def story():
        stepped, loop = asyncio.Event(), asyncio.get_running_loop()
        endless = asyncio.create_task(
            engine.generate_async(
                **{**REQUEST, "num_inference_steps": ENDLESS_STEPS},
                on_progress=lambda *_: loop.call_soon_threadsafe(stepped.set),
            )
        )
        await stepped.wait()
        endless.cancel()
        return await engine.generate_async(**REQUEST)

    assert_stock(asyncio.run(story()).outputs[0], checkpoint("flux"), REQUEST)
    until(lambda: idle(engine))


@pytest.mark.parametrize(("tokens", "kind"), [(24, Inline), (512, ray.ObjectRef)])
def test_tensors_pass_inline_or_by_reference_and_the_coordinator_never_loads_them(
    engine, monkeypatch, tokens, kind
):
    payloads, accept = [], Execution.accept

    def spy(self, hand_out, payload, header):
        payloads.append(payload)
        accept(self, hand_out, payload, header)

    monkeypatch.setattr(Execution, "accept", spy)
    engine.generate(
        **REQUEST | {"max_sequence_length": tokens}, negative_prompt="blur", true_cfg_scale=2
    )

    async def load():
        return [await payload for payload in payloads[:2]]

    assert [type(payload) for payload in payloads[:2]] == [kind] * 2
    encoded, denoised = asyncio.run(load())
    assert isinstance(encoded, Work) and (encoded.step, denoised.step) == (0, 12)


@pytest.mark.thorough
def test_500_cancelled_jobs_leave_nothing_in_memory_or_the_object_store(engine, client):
    # An encoding of 512 tokens with its negative is too large for Ray to pass inline.
    fields = {**REQUEST, "num_inference_steps": 5000, "max_sequence_length": 512}
    fields |= {"negative_prompt": "blur", "true_cfg_scale": 2}

    def submit_and_cancel(count):
        for start in range(0, count, 10):
            jobs = [client.submit(**fields) for _ in range(10)]
            if not start % 100:
                client.reached(jobs[0], "running")
            assert {client.cancel(job)["status"] for job in jobs} == {"cancelled"}

    def usage():
        until(lambda: idle(engine))
        gc.collect()
        pids = [os.getpid(), *(worker["pid"] for worker in engine.status()["workers"])]
        return np.array([psutil.Process(pid).memory_info().rss / 2**20 for pid in pids])

    def references():
        return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

    # Other tests' engines may have left some behind, such as one that crashed.
    others = [thing for thing in gc.get_objects() if type(thing) in (LiveJob, Execution)]
    # A denoiser keeps the memory of its largest batch, so each is to have had one by then.
    client.generate(**{**fields, "num_inference_steps": 6}, n=16)
    submit_and_cancel(100)
    before, held = usage(), references()
    submit_and_cancel(500)

    assert (usage() - before).max() < 30
    until(lambda: references() <= held, seconds=20)
    left = [thing for thing in gc.get_objects() if type(thing) in (LiveJob, Execution)]
    assert not [thing for thing in left if thing not in others]


def test_the_server_routes_every_hand_out_through_its_pool_dispatcher(engine, monkeypatch):
    routed, route = [], PoolDispatcher.route

    def spy(self, stage, *arguments):
        routed.append(f"{stage}-{(index := route(self, stage, *arguments))}")
        assert self.denoiser_policy.num_instances == 4
        return index

    monkeypatch.setattr(PoolDispatcher, "route", spy)

    assert list(engine.generate(**REQUEST).outputs[0].workers) == routed


def test_a_coordinator_that_raises_answers_its_callers_and_is_not_healthy(checkpoint, monkeypatch):
    with (
        mock.patch.dict(os.environ, forking.environment()),
        Engine(checkpoint("flux"), encoders=0, decoders=0) as engine,
        listening(engine) as client,
    ):
        assert client.get("/health").is_success
        monkeypatch.setattr(Execution, "advance", lambda *_: 1 / 0)

        assert_error(client.post("/generate", json=REQUEST), 503, "unavailable")

        for probe in ("/health", "/live"):
            assert_error(client.get(probe), 503, "unavailable")
        assert engine.crashed.is_set() and isinstance(engine.failure, ZeroDivisionError)
