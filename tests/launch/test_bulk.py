"""`generate --prompts`, `status` and the Python client, on a server with a short queue."""

import json
import random
import signal
import subprocess

import pytest
from PIL import Image

from engine import Client, JobError
from stages.demo import CHECKPOINT
from stages.demo.scenes import random_scene
from tests.families import assert_image_is_stock
from tests.launch.commands import assert_one_line, command, launch
from tests.serving import FUSED, serving, until

KEY = "bulk"
QUICK = {"num_inference_steps": 1, "width": 16, "height": 16}
FLAGS = ["--steps", 1, "--size", 16]


@pytest.fixture(scope="module")
def server():
    with serving(*FUSED, "--max-queue", 24, "--api-key", KEY, key=KEY) as client:
        yield client


@pytest.fixture
def remote(server):
    return ["--url", server.server.url, "--api-key", KEY]


@pytest.mark.thorough
def test_1000_prompts_that_are_interrupted_end_as_1000_images(remote, tmp_path, forked):
    rng, out = random.Random(0), tmp_path / "out"
    prompts = [random_scene(rng).prompt for _ in range(1000)]
    (tmp_path / "a.txt").write_text("\n".join(prompts))
    own = ["generate", "--prompts", tmp_path / "a.txt", "--out", out, *FLAGS]

    # First with an engine of its own, and then on a server.
    for flags, count, number, status in (
        ([*FUSED, "--executor", "local"], 250, signal.SIGINT, 130),
        (remote, 500, signal.SIGKILL, -9),
    ):
        with subprocess.Popen(command(*own, *flags), stderr=subprocess.PIPE, text=True) as run:
            until(lambda count=count: len(list(out.glob("*.png"))) >= count, 300)
            run.send_signal(number)
            assert "Traceback" not in run.communicate()[1] and run.returncode == status
    before = {file: file.stat().st_mtime_ns for file in out.glob("*.png")}
    done = launch(*own, *remote)

    assert done.returncode == 0 and len(before) < 1000
    assert f"{len(before)}/1000" in done.stderr and "1000/1000" in done.stderr
    files = sorted(out.iterdir())
    assert all(file.stat().st_mtime_ns == made for file, made in before.items())
    carried = [json.loads(Image.open(file).text["triptych"]) for file in files]
    assert [(settings["seed"], settings["prompt"]) for settings in carried] == [*enumerate(prompts)]
    for seed in range(0, 1000, 111):
        request = {"prompt": prompts[seed], **QUICK}
        assert_image_is_stock(Image.open(files[seed]), CHECKPOINT, request, seed)

    table = "\ufeffMy pictures;\r\n;\r\nPROMPT;Steps\r\n" + "".join(f"{p};1\r\n" for p in prompts)
    (tmp_path / "B.CSV").write_text(table, newline="")
    again = launch("generate", "--prompts", tmp_path / "B.CSV", "--out", out, "--size", 16)
    assert (again.stdout, again.stderr) == (f"1000 outputs are in {out}\n", "")


@pytest.mark.thorough
def test_a_refused_row_is_named_and_a_full_queue_is_waited_for(server, remote, tmp_path):
    rows = [{"prompt": "a cat"}] * 60 + [{"prompt": "a cat", "frames": 9}, {"prompt": "", "n": 2}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = ["--prompts", tmp_path / "a.jsonl", "--out", tmp_path / "out"]

    done = launch("generate", *files, *remote, "--size", 16, "--steps", 10, "--concurrency", 62)

    assert done.returncode == 1 and "line 61: num_frames: " in done.stderr
    assert "1 of 62 prompts failed" in done.stderr
    assert len(list((tmp_path / "out").iterdir())) == 62
    assert 'triptych_refusals_total{code="queue_full"}' in server.get("/metrics").text


def test_what_would_fail_every_row_is_told_once(server, remote, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,seed\na,1\nb,many")
    (tmp_path / "a.txt").write_text("a cat\n" * 50)
    keyless = ["--out", tmp_path / "out", "--url", server.server.url]

    for name, says in (("a.csv", "a.csv, line 3: seed: "), ("b.txt", "No such"), ("a.txt", "key")):
        assert_one_line(launch("generate", "--prompts", tmp_path / name, *keyless), says)
    done = launch("generate", "--prompts", tmp_path / "a.txt", *keyless, *remote, "--model", "x")
    assert done.returncode == 1 and done.stderr.count("model: there is none") == 1


def test_status_shows_the_pools(server, remote):
    until(lambda: not server.workers()[0]["active"])

    lines = launch("status", *remote).stdout.splitlines()

    assert lines[0] == "0 of at most 24 jobs are waiting"
    assert lines[-2] == "demo is ready: denoisers 1"
    assert lines[-1].startswith("  denoiser-0  ready  cpu  0 of 8 slots")
    assert_one_line(launch("status", "--url", f"{server.server.url}/files"), "no such file")


def test_the_client_gives_jobs_and_errors_as_an_engine_does(server):
    with Client(server.server.url, KEY) as client:
        steps, request = [], {**QUICK, "prompt": "a red circle", "num_inference_steps": 3}
        job = client.generate(**request, seed=4, on_progress=lambda *step: steps.append(step))
        stored = client.wait(client.submit(**job.settings).id)
        long = client.submit("a cat", num_inference_steps=999)

        for made in (job, stored):
            assert_image_is_stock(made.outputs[0].image, CHECKPOINT, request, 4)
        assert steps[-1] == (3, 3)
        assert client.job(job.id).as_json(client.url) == server.job(job.id)
        assert client.cancel(long.id).status == "cancelled"
        with pytest.raises(JobError, match="cancelled"):
            client.wait(long.id)
        with pytest.raises(JobError) as refused:
            client.generate("a cat", n=99)
        assert (refused.value.code, refused.value.param) == ("invalid_request", "n")
