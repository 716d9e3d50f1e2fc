"""Replacing a model while it serves."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.adapting import write_lora
from tests.families import arguments, stock
from tests.serving import ENDLESS_STEPS, FUSED, assert_error, serving, until
from tests.tuning import fine_tune

REQUEST = arguments("sd", num_inference_steps=3)


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    old, root = checkpoint("sd"), tmp_path_factory.mktemp("models")
    broken = fine_tune(old, root / "broken", "unet", seed=2)
    (broken / "scheduler" / "scheduler_config.json").write_text('{"beta_schedule": "?"}')
    return {"old": old, "new": fine_tune(old, root / "new", "unet", seed=1), "broken": broken}


@pytest.fixture(scope="module")
def maker(folders):
    """Names the weights that made a job's picture from seed 0."""
    expected = {name: stock(folders[name], REQUEST, 0)[0] * 255 for name in ("old", "new")}

    def maker(client, job):
        image = np.asarray(client.image(job["outputs"][0]))
        [name] = (name for name, levels in expected.items() if np.abs(image - levels).max() < 1.5)
        return name

    return maker


def replace(client, folder, /, **settings):
    return client.put("/models/main", json={"model": str(folder), "replace": True, **settings})


@contextmanager
def busy_clients(client, maker):
    """Sixteen of them, of which none may fail. Gives what each has got so far, in order."""
    over, made = threading.Event(), [[] for _ in range(16)]

    def loop(own):
        while not over.is_set():
            own.append(maker(client, client.generate(**REQUEST, seed=0)))

    with ThreadPoolExecutor(16) as threads:
        loops = [threads.submit(loop, own) for own in made]
        try:
            until(lambda: all(made))
            yield made
            counts = [len(own) for own in made]
            until(
                lambda: all(
                    len(o) > n + 1 or f.done() for o, n, f in zip(made, counts, loops, strict=True)
                )
            )
        finally:
            over.set()
    for done in loops:
        done.result()


def weights_gb(folder):
    return sum(file.stat().st_size for file in folder.glob("*/*.safetensors")) / 1e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("denoisers", "room", "ray"),
    [
        pytest.param(2, 2.5, False, id="worker by worker"),
        pytest.param(
            1, 1.3, False, id="room for one, with shared pools", marks=pytest.mark.thorough
        ),
        pytest.param(1, 0.6, False, id="streamed", marks=pytest.mark.thorough),
        pytest.param(1, None, True, id="both fit, on Ray", marks=pytest.mark.thorough),
        pytest.param(2, 2.5, True, id="worker by worker, on Ray", marks=pytest.mark.thorough),
        pytest.param(1, 1.5, True, id="room for one, on Ray", marks=pytest.mark.thorough),
    ],
)
def test_no_request_of_sixteen_clients_fails(folders, maker, denoisers, room, ray, tmp_path):
    flags = ["--model", f"main={folders['old']}", "--denoisers", denoisers]
    flags += ["--memory-budget", room * weights_gb(folders["old"])] if room else []
    flags += FUSED if room not in (None, 1.3) else ()

    with (tmp_path / "log").open("w") as log, serving(*flags, ray=ray, stderr=log) as client:
        with busy_clients(client, maker) as made:
            assert_error(replace(client, folders["broken"]), 400, "invalid_request", "model")
            assert maker(client, client.generate(**REQUEST, seed=0)) == "old"
            until(lambda: len(client.workers("denoiser")) == denoisers and client.all_ready())
            replace(client, folders["new"]).raise_for_status()
            assert maker(client, client.generate(**REQUEST, seed=0)) == "new"

        for own in made:
            assert [name for name, _ in itertools.groupby(own)] == ["old", "new"]
        until(lambda: len(client.workers("denoiser")) == denoisers and client.all_ready())
    told = (tmp_path / "log").read_text()
    assert " died" not in told
    assert ("gives way" in told, "new jobs wait" in told) == (bool(room), bool(room and room < 2))


@pytest.mark.thorough
def test_jobs_end_on_their_own_weights_and_the_change_outlasts_a_restart(folders, maker, tmp_path):
    flags = ["--state-dir", tmp_path / "state", "--max-batch-size", 1, "--max-steps", ENDLESS_STEPS]
    lora = write_lora(folders["old"], tmp_path / "ink.safetensors", ["unet"])
    with serving("--model", f"main={folders['old']}", *flags) as client:
        client.put("/models/main/loras/ink", content=lora.read_bytes()).raise_for_status()
        endless = client.submit(**REQUEST | {"num_inference_steps": ENDLESS_STEPS})
        client.reached(endless, "running")
        waiting = client.submit(**REQUEST, seed=0)
        refused = client.put("/models/main", json={"model": str(folders["new"])})
        assert '"replace": true' in assert_error(refused, 409, "duplicate_request", "name")
        assert_error(
            replace(client, folders["new"], replace="yes"), 400, "invalid_request", "replace"
        )

        replace(client, folders["new"]).raise_for_status()

        assert maker(client, client.generate(**REQUEST, seed=0)) == "new"
        assert client.generate(**REQUEST, lora="ink")["outputs"]
        assert [len(client.workers(stage)) for stage in ("encoder", "denoiser")] == [1, 2]
        client.cancel(endless)
        assert maker(client, client.ended(waiting)) == "old"
        until(lambda: len(client.workers("denoiser")) == 1)

    with serving("--model", f"main={folders['old']}", *flags, *FUSED) as client:
        assert maker(client, client.generate(**REQUEST, seed=0)) == "new"

    # A later change of the flag counts for more than the replacement.
    elsewhere = fine_tune(folders["old"], tmp_path / "copy")
    with serving("--model", f"main={elsewhere}", *flags, *FUSED) as client:
        assert maker(client, client.generate(**REQUEST, seed=0)) == "old"
