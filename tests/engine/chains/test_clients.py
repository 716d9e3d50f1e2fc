"""The ComfyUI node, and the Python client for asyncio and notebooks."""

import asyncio
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from engine import AsyncClient, Engine, JobError
from stages.demo import CHECKPOINT
from tests.adapting import left_half, picture
from tests.engine.chains.conftest import KEY
from tests.engine.chains.scripts import (
    FIRST,
    INPAINT,
    SIZE,
    TO_IMAGE,
    assert_same,
    enlarged,
    make,
    pipeline,
)
from tests.families import assert_image_is_stock
from tests.serving import ENDLESS_STEPS, until

NODE = Path(__file__).parents[3] / "integrations/comfyui/triptych.py"


@pytest.fixture
def comfy(client, monkeypatch):
    """Loads the file and calls its node as ComfyUI does, with a value for each widget."""
    monkeypatch.setenv("TRIPTYCH_URL", client.server.url)
    monkeypatch.setenv("TRIPTYCH_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    spec = importlib.util.spec_from_file_location("custom_node", NODE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    [cls] = module.NODE_CLASS_MAPPINGS.values()
    inputs = cls.INPUT_TYPES()["required"] | cls.INPUT_TYPES()["optional"]
    widgets = {name: kind[1]["default"] for name, kind in inputs.items() if kind[1:]}

    def execute(**given):
        assert given.keys() <= inputs.keys()
        small = {"prompt": FIRST["prompt"], "steps": 4, **SIZE}
        result = getattr(cls(), cls.FUNCTION)(**widgets | small | given)
        assert len(result) == len(cls.RETURN_TYPES)
        return result

    return execute


def levels(tensor):
    assert tensor.dtype == torch.float32
    return (tensor * 255).round().numpy()


def test_the_node_gives_a_batch_of_a_chain(comfy, files):
    images, warnings = comfy(
        seed=4, batch_size=2, fields='{"then": [{"upscale": 2, "strength": 0.5}]}'
    )

    assert images.shape == (2, 64, 64, 3) and warnings == ""
    small = make(pipeline(files / "base"), 5, **FIRST, **SIZE)
    large = make(
        pipeline(files / "base", TO_IMAGE), 5, **FIRST, image=enlarged(small, 2), strength=0.5
    )
    assert_same(levels(images[1]), large)


def test_the_node_takes_comfyuis_images_and_masks(comfy, files):
    image, mask = (torch.from_numpy(np.array(p))[None] / 255 for p in (picture(1), left_half()))

    painted, _ = comfy(image=image, mask=mask, denoise=0.8, cfg=3.0)
    unmasked, _ = comfy(image=image, mask=torch.zeros(1, 64, 64), denoise=0.8, cfg=3.0)

    stock = FIRST | {"image": picture(1), "strength": 0.8, "guidance_scale": 3}
    assert_same(
        levels(painted[0]),
        make(pipeline(files / "base", INPAINT), 0, **stock, **SIZE, mask_image=left_half()),
    )
    assert_same(levels(unmasked[0]), make(pipeline(files / "base", TO_IMAGE), 0, **stock))


def test_the_node_shows_errors_and_sends_its_key_to_one_server_only(comfy, client):
    with pytest.raises(RuntimeError, match="lora: there is none called 'x'"):
        comfy(prompt="<lora:x>")
    with pytest.raises(RuntimeError, match="send a valid key"):
        comfy(url=client.server.url.replace("127.0.0.1", "localhost"))


def test_cancelling_in_comfyui_cancels_the_job(comfy, client, monkeypatch):
    bar = mock.Mock()

    def check():
        if bar.update_absolute.called:
            raise InterruptedError

    monkeypatch.setitem(sys.modules, "comfy.utils", SimpleNamespace(ProgressBar=lambda _: bar))
    management = SimpleNamespace(throw_exception_if_processing_interrupted=check)
    monkeypatch.setitem(sys.modules, "comfy.model_management", management)

    with pytest.raises(InterruptedError):
        comfy(steps=ENDLESS_STEPS)

    assert bar.update_absolute.call_args.args[1] == ENDLESS_STEPS
    until(lambda: client.json("/jobs")["data"][0]["status"] == "cancelled")


def test_the_async_client_runs_jobs_side_by_side_and_cancels_with_its_task(client, files):
    async def program():
        async with AsyncClient(client.server.url, KEY) as api:
            phase = {"mask_image": left_half(), "strength": 1}
            plain, chained = await asyncio.gather(
                *(api.generate(**FIRST, **SIZE, seed=2, then=t) for t in (None, [phase]))
            )
            stored = await api.wait((await api.submit(**plain.settings)).id)
            with pytest.raises(JobError, match="n: "):
                await api.generate("a", n=99)
            began = asyncio.Event()
            endless = FIRST | SIZE | {"num_inference_steps": ENDLESS_STEPS, "request_id": "endless"}
            task = asyncio.create_task(api.generate(**endless, on_progress=lambda *_: began.set()))
            await began.wait()
            assert (await api.job("endless")).status == "running" and (await api.status())[
                "running"
            ]
            task.cancel()
            await asyncio.wait([task])
            return plain, chained, stored

    plain, chained, stored = asyncio.run(program())

    first = make(pipeline(files / "base"), 2, **FIRST, **SIZE)
    assert_same(plain.outputs[0].image, first)
    assert_same(stored.outputs[0].image, first)
    second = FIRST | SIZE | {"image": first, "mask_image": left_half(), "strength": 1}
    assert_same(chained.outputs[0].image, make(pipeline(files / "base", INPAINT), 2, **second))
    client.reached("endless", "cancelled")


def test_an_engine_starts_without_blocking_the_loop_and_its_jobs_show_in_a_notebook():
    request = {"prompt": "a (red:2) <b>circle", "num_inference_steps": 2}

    async def program():
        other = asyncio.create_task(asyncio.sleep(0.01))
        async with Engine(executor="local", encoders=0, decoders=0) as engine:
            assert other.done()
            return await engine.generate_async(**request, seed=1)

    job = asyncio.run(program())

    [output] = job.outputs
    assert_image_is_stock(output.image, CHECKPOINT, request, 1)
    assert output._repr_png_() == output.data
    assert job._repr_html_().startswith('<img alt="seed 1"') and "&lt;lora:" in job._repr_html_()
