"""Jobs of several phases over HTTP, against the script that would do the same."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from stages.media import rendering
from tests.adapting import as_json, called, left_half, loaded, picture
from tests.architectures import controlnet
from tests.engine.chains.conftest import NARROW_KEY, OTHER_KEY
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
from tests.pictures import played
from tests.serving import ENDLESS_STEPS, Client, assert_error, events, until

HIRES = {"upscale": 2, "strength": 0.5}


def made(client, **fields):
    job = client.generate(**as_json({**FIRST, **SIZE, "seed": 1, **fields}))
    return [client.image(output) for output in job["outputs"]], job


def test_a_second_phase_at_a_larger_size_for_each_output(client, files):
    images, job = made(client, n=2, guidance_scale=3, then=[HIRES])

    for seed, image in enumerate(images, 1):
        small = make(pipeline(files / "base"), seed, **FIRST, **SIZE, guidance_scale=3)
        second = {"image": enlarged(small, 2), "strength": 0.5, "guidance_scale": 3}
        assert_same(image, make(pipeline(files / "base", TO_IMAGE), seed, **FIRST, **second))
    assert [output["seed"] for output in job["outputs"]] == [1, 2]
    assert job["progress"] == {"step": 6, "steps": 6} and job["warnings"] == []
    assert [name[:3] for name in job["outputs"][0]["workers"]] == ["enc", "den", "dec"] * 2


def test_base_and_refiner_through_latents_each_with_its_own_defaults(client, files):
    phase = {"model": "refiner", "denoising_start": 0.5}

    [image], job = made(client, lora="ink", then=[phase])

    base = loaded(files / "base")
    base.load_lora_weights(files / "loras", weight_name="ink.safetensors")
    latents = called(base, 1, "latent", **FIRST, **SIZE, denoising_end=0.5)
    second = {"image": latents, "denoising_start": 0.5, "guidance_scale": 2}
    assert_same(image, make(pipeline(files / "refiner"), 1, **FIRST, **second))
    assert job["warnings"] == ["then[0]: lora: was not inherited, as it is not for 'refiner'"]


def test_an_upscaler_model_and_then_one_area_repainted(client, files):
    mask = left_half((64, 64))
    repaint = {
        "prompt": "red",
        "mask_image": mask,
        "strength": 0.8,
        "keep_unmasked": True,
        "seed": 9,
    }

    [image], job = made(client, then=[{"model": "upscaler"}, repaint], output_format="png")

    small = make(pipeline(files / "base"), 1, **FIRST, **SIZE)
    large = make(pipeline(files / "upscaler"), 1, **FIRST, image=small)
    third = {"image": large, "mask_image": mask, "strength": 0.8, "width": 64, "height": 64}
    painted = make(pipeline(files / "base", INPAINT), 9, **FIRST | {"prompt": "red"}, **third)
    assert_same(image, Image.composite(painted, large, mask))
    assert "mask_image" not in json.dumps(job["settings"])


def test_a_picture_becomes_a_video(client, files, checkpoint):
    phase = {"model": "video", "num_frames": 5, "max_sequence_length": 16}

    job = client.generate(**FIRST, **SIZE, seed=1, fps=8, then=[phase])

    still = make(pipeline(files / "base"), 1, **FIRST, **SIZE)
    own = {"image": still, "num_frames": 5, "max_sequence_length": 16}
    expected = called(pipeline(checkpoint("wan_i2v")), 1, **FIRST, **SIZE, **own)[0]
    frames, (*_, rate) = played(client.get(job["outputs"][0]["url"]).content)
    stocks, _ = played(rendering.render(expected, rendering.OutputSpec("mp4", fps=8)).data)
    assert rate == 8 and np.abs(frames.astype(int) - stocks).mean() < 1


def test_a_phase_inherits_adapters_unless_it_has_its_own_and_may_be_controlled_by_its_picture(
    client, files
):
    style = {"name": "ink", "scale": 0.8, "text_encoder_scale": 0.3}
    tiled = HIRES | {"lora": [], "controlnet": {"name": "union", "mode": 2}}

    [image], _ = made(client, lora=style, then=[{"strength": 0.5}, tiled])

    before = None
    for name in (None, TO_IMAGE):
        inked = loaded(files / "base", name)
        inked.load_lora_weights(files / "loras", "ink", weight_name="ink.safetensors")
        inked.set_adapters("ink", {"unet": 0.8, "text_encoder": 0.3})
        before = make(inked, 1, **FIRST, **({"image": before, "strength": 0.5} if name else SIZE))
    union = loaded(
        files / "base",
        "StableDiffusionXLControlNetUnionImg2ImgPipeline",
        controlnet=controlnet("sdxl_union"),
    )
    control = {"control_image": before, "control_mode": 2, "controlnet_conditioning_scale": 1.0}
    third = {"image": enlarged(before, 2), "strength": 0.5, "width": 64, "height": 64}
    assert_same(image, make(union, 1, **FIRST, **third, **control))


def test_a_union_controlnet_takes_several_pictures_beside_an_ip_adapter_and_an_embedding(
    client, files
):
    nets = [{"name": "union", "mode": 1}, {"name": "union", "mode": 3, "scale": 0.5}]
    pictures = {"control_image": [picture(1), picture(2)], "ip_adapter_image": picture(3)}

    [image], job = made(
        client,
        prompt="a brand cat",
        controlnet=nets,
        ip_adapter={"name": "look", "scale": 0.6},
        **pictures,
    )

    union = loaded(
        files / "base",
        "StableDiffusionXLControlNetUnionPipeline",
        controlnet=controlnet("sdxl_union"),
    )
    union.load_ip_adapter(str(files), subfolder="", weight_name="look.safetensors")
    union.set_ip_adapter_scale(0.6)
    for key, vectors in load_file(files / "words/brand.safetensors").items():
        own = "_2" * (key == "clip_g")
        union.load_textual_inversion(
            vectors,
            "brand",
            getattr(union, f"tokenizer{own}"),
            getattr(union, f"text_encoder{own}"),
        )
    control = {"control_mode": [1, 3], "controlnet_conditioning_scale": [1.0, 0.5]}
    assert_same(
        image, make(union, 1, **FIRST | {"prompt": "a brand cat"}, **SIZE, **pictures, **control)
    )
    assert job["warnings"] == []


def test_the_settings_of_a_job_and_of_each_png_make_it_again(client):
    phases = [{"model": "refiner", "denoising_start": 0.5}, HIRES | {"seed": 50}]
    images, job = made(client, n=2, then=phases)

    again = client.generate(**job["settings"])
    [alone] = client.generate(**json.loads(images[1].text["triptych"]))["outputs"]

    assert_same(client.image(again["outputs"][0]), images[0])
    assert_same(client.image(alone), images[1])


def test_an_earlier_output_can_be_a_picture_of_its_own_tenant_only(client, files):
    images, job = made(client, n=2)
    named = {"image": {"job": job["id"], "output": 1}, **HIRES}

    [output] = client.generate(**FIRST, **named, seed=5)["outputs"]

    second = {"image": enlarged(images[1], 2), "strength": 0.5}
    assert_same(
        client.image(output), make(pipeline(files / "base", TO_IMAGE), 5, **FIRST, **second)
    )
    with Client(client.server, OTHER_KEY) as stranger:
        assert "no job" in assert_error(
            stranger.post("/jobs", json=FIRST | named), 400, "invalid_request", "image"
        )
    beyond = FIRST | {"then": [{"mask_image": {"job": job["id"], "output": 2}}]}
    assert_error(client.post("/jobs", json=beyond), 400, "invalid_request", "then[0].mask_image")


@pytest.mark.parametrize(
    ("then", "param", "says"),
    [
        ([{"model": "unlike", "denoising_start": 0.8}], "then[0].denoising_start", "is unlike"),
        ([{"model": "video", "denoising_start": 0.8}], "then[0].denoising_start", "does not take"),
        (
            [{"model": "upscaler"}, {"denoising_start": 0.8}],
            "then[1].denoising_start",
            "hand latents",
        ),
        ([{"denoising_start": 0.8}, {"denoising_start": 0.5}], "then[1].denoising_start", "later"),
        ([{"denoising_start": 0.8, "upscale": 2}], "then[0].upscale", "latents"),
        ([{"upscale": 4}, {"upscale": 4}], "then[1].upscale", "512x512"),
        ([{"upscale": 8}, {"model": "upscaler"}], "then[1].image", "--max-pixels"),
        ([{}, {"num_inference_steps": 10**6}], "then[1].num_inference_steps", "--max-steps"),
        ([{"strength": 0.1}], "then[0].strength", "leaves none"),
        ([{"model": "video"}, {}], "then[1]", "makes a video"),
        ([{"lora": "inks"}], "then[0].lora", "did you mean ink?"),
        ([{"mask_image": "no picture"}], "then[0].mask_image", "base64"),
        ([{"steps": 3}], "then[0].steps", "num_inference_steps"),
        ([{"n": 2}], "then[0].n", "whole job"),
        ([{"then": [{}]}], "then[0].then", "whole job"),
        ([{"controlnet": "union"}], "then[0].controlnet", "needs a mode, from 0 to 3"),
        ([{"controlnet": ["union", "edges"]}], "then[0].controlnet", "beside a plain one"),
        ([{"ip_adapter": "look"}], "then[0].ip_adapter_image", "one for each"),
        ([{}] * 9, "then", "at most 8"),
    ],
)
def test_a_chain_that_cannot_work_is_refused_before_it_runs(client, then, param, says):
    answer = client.post("/jobs", json={**FIRST, **SIZE, "then": then})

    message = assert_error(answer, 400, "invalid_request", param)
    assert message.startswith(param) and says in message


def test_a_keys_limits_hold_in_every_phase_and_in_prompts(client):
    tagged = {"prompt": "<lora:ink>", "prompt_syntax": "a1111"}
    with Client(client.server, NARROW_KEY) as narrow:
        for phase, field in (
            ({"model": "refiner"}, "model"),
            ({"lora": "ink"}, "lora"),
            (tagged, "lora"),
        ):
            answer = narrow.post("/jobs", json=FIRST | {"then": [phase]})
            assert_error(answer, 403, "forbidden", f"then[0].{field}")


def test_progress_counts_every_phase_and_a_cancel_reaches_a_later_one(client):
    body = {**FIRST, **SIZE, "then": [HIRES, {"strength": 0.5}], "stream": True}
    with client.stream("POST", "/generate", json=body) as answer:
        steps = [
            (data["step"], data["steps"]) for name, data in events(answer) if name == "progress"
        ]
    assert steps[-8:] == [(step, 8) for step in range(1, 9)]

    job = client.submit(
        **FIRST, **SIZE, n=2, then=[{"strength": 1, "num_inference_steps": ENDLESS_STEPS}]
    )
    until(lambda: client.job(job)["progress"]["step"] > 5)

    assert client.cancel(job)["status"] == "cancelled"
    until(lambda: not any(worker["active"] for worker in client.workers()))
