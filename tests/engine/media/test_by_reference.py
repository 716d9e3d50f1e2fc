"""Large files reach only the stages that use them: by path, in pieces, or through a broker."""

import os
import re
import secrets

import pytest
import torch

from benchmarks.harness.faults import until
from benchmarks.harness.server import free_port
from engine import Engine
from engine.broker.transport.session import PART_BYTES
from engine.worker.worker import Worker
from stages.media.files import PIECE_BYTES, LocalFile
from stages.media.inputs import files_in
from stages.media.rendering import LARGE_BYTES
from tests.architectures.sounds import RATE
from tests.clips import recorded, tone
from tests.engine.media.expecting import SMALL, assert_samples, data_of, stock, upload
from tests.serving import FUSED, a_server, serving

SECONDS = 70
REQUEST = SMALL | {"num_inference_steps": 2}


@pytest.fixture(scope="module")
def sound():
    data = recorded(tone(SECONDS, RATE), RATE)
    assert len(data) > max(PART_BYTES, PIECE_BYTES)
    return data


@pytest.fixture(scope="module")
def expected(checkpoint):
    samples = torch.from_numpy(tone(SECONDS, RATE))
    return stock(checkpoint("ace"), REQUEST, src_audio=samples, audio_duration=float(SECONDS))


def test_only_the_encoder_gets_a_sound_and_in_pieces_if_it_cannot_open_the_path(
    checkpoint, sound, expected, tmp_path, monkeypatch
):
    given, pieces, run, receive = [], [], Worker.run, Worker.receive

    async def watched_run(worker, assignment, source):
        given.extend(
            type(file.data) if file.data else None for file in files_in(assignment.arguments)
        )
        return await run(worker, assignment, source)

    async def watched_receive(worker, *arguments):
        pieces.append(arguments[-1])
        await receive(worker, *arguments)

    watched_run.__name__, watched_receive.__name__ = "run", "receive"
    monkeypatch.setattr(Worker, "run", watched_run)
    monkeypatch.setattr(Worker, "receive", watched_receive)
    monkeypatch.setattr("engine.requests.python_values.UPLOAD_BYTES", 100)
    (file := tmp_path / "in.wav").write_bytes(sound)

    with Engine(checkpoint("ace"), executor="local", state_dir=tmp_path / "state") as engine:
        assert_samples(engine.generate(**REQUEST, audio=file).outputs[0].data, expected)
        assert given == [LocalFile, None, None] and not pieces

        access = os.access
        monkeypatch.setattr(
            os, "access", lambda p, *a: not isinstance(p, LocalFile) and access(p, *a)
        )
        assert_samples(engine.generate(**REQUEST, audio=file).outputs[0].data, expected)

    assert b"".join(pieces) == sound and max(map(len, pieces)) == PIECE_BYTES
    assert not [*(tmp_path / "state").glob("*/*.upload")]


@pytest.mark.thorough
def test_an_upload_and_a_large_output_go_through_a_broker_and_leave_nothing_there(
    checkpoint, rabbit, sound, expected, tmp_path
):
    """The job is accepted by a front end that is gone by the time an engine takes it."""
    name = secrets.token_hex(4)
    broker = ["--broker", rabbit.url, "--queue-name", name]
    front_end = [*broker, "--state-dir", tmp_path, "--port", free_port()]
    engine = [*broker, "--no-http", "--model", checkpoint("ace"), *FUSED]
    with serving(*front_end, command="frontend") as client:
        with a_server(*engine):
            until(lambda: client.get("/health").is_success)
        job = client.submit(**REQUEST, audio=upload(client, sound))
        until(lambda: re.search(rf"{name}.jobs.\S+\s+1", rabbit.control("list_queues")))

    with serving(*front_end, command="frontend") as client, a_server(*engine):
        [output] = client.ended(job)["outputs"]
        data = data_of(client, output)
        until(lambda: not any((tmp_path / "spool").iterdir()))
        until(lambda: f"{name}.parts" not in rabbit.control("list_queues", "name"))

    assert len(data) > LARGE_BYTES and output["duration"] == SECONDS
    assert_samples(data, expected)


@pytest.mark.thorough
def test_a_job_with_an_upload_survives_a_kill(checkpoint, sound, expected, tmp_path):
    flags = ["--model", checkpoint("ace"), *FUSED, "--state-dir", tmp_path, "--max-batch-size", 1]
    with serving(*flags) as client:
        blocker = client.submit(prompt="a cat", duration=600, num_inference_steps=1000)
        job = client.submit(**REQUEST, audio=(sent := upload(client, sound)))
        client.delete(f"/uploads/{sent['upload']}").raise_for_status()
        assert client.job(job)["status"] == "queued"
        client.server.process.kill()

    with serving(*flags) as client:
        client.cancel(blocker)
        assert_samples(data_of(client, client.ended(job)["outputs"][0]), expected)
