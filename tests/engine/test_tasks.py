"""Every task and adapter over HTTP, all at once, and with their denoiser killed under them."""

import io
import os
import signal
from dataclasses import dataclass, field

import av
import numpy as np
import pytest

from stages.media import rendering
from stages.media.clips import levels_of
from tests.adapting import (
    as_json,
    called,
    left_half,
    picture,
    stock_with,
    write_kohya_lora,
    write_lora,
)
from tests.architectures import controlnet
from tests.families import arguments, stock, stock_pipeline
from tests.serving import FUSED, serving, until

IMAGE, MASK, EDGES = picture(1), left_half(), picture(2)


@dataclass
class Case:
    """What is added to a plain request, to the stock call, and to the making of its pipeline."""

    fields: dict = field(default_factory=dict)
    keywords: dict | None = None
    making: dict | None = None


def cases_of_picture_tasks(stem):
    image, mask = {"image": IMAGE, "strength": 0.9}, {"mask_image": MASK}
    return [
        Case(image, making={"pipeline": f"{stem}Img2ImgPipeline"}),
        Case(image | mask, making={"pipeline": f"{stem}InpaintPipeline"}),
    ]


def sdxl(folder, files):
    nets = [controlnet("sdxl", seed) for seed in (0, 1)]
    for number, net in enumerate(nets):
        net.save_pretrained(files / f"net{number}")
    plain = write_lora(folder, files / "plain.safetensors", ["unet", "text_encoder"])
    prefixes = {"unet": "lora_unet", "text_encoder_2": "lora_te2"}
    kohya = write_kohya_lora(folder, files / "kohya.safetensors", prefixes, rank=8, seed=1)
    karras = "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}
    cases = [
        *cases_of_picture_tasks("StableDiffusionXL"),
        Case(
            {"lora": ["plain", {"name": "kohya", "scale": 0.5}]},
            {},
            {"loras": [(plain, 1, {}), (kohya, 0.5, {})]},
        ),
        Case({"scheduler": {"name": karras[0], **karras[1]}}, {}, {"scheduler": karras}),
        Case(
            {"controlnet": ["a", {"name": "b", "scale": 0.5}], "control_image": [EDGES, IMAGE]},
            {"image": [EDGES, IMAGE], "controlnet_conditioning_scale": [1.0, 0.5]},
            {"pipeline": "StableDiffusionXLControlNetPipeline", "controlnet": nets},
        ),
        Case(
            {"controlnet": "b", "control_image": EDGES, "image": IMAGE, "mask_image": MASK},
            {"control_image": EDGES, "image": IMAGE, "mask_image": MASK}
            | {"controlnet_conditioning_scale": 1.0},
            {"pipeline": "StableDiffusionXLControlNetInpaintPipeline", "controlnet": nets[1]},
        ),
    ]
    return cases, ["--controlnet", f"a={files}/net0", "--controlnet", f"b={files}/net1"]


def flux(folder, files):
    net = controlnet("flux")
    net.save_pretrained(files / "net")
    style = write_lora(folder, files / "style.safetensors", ["transformer"])
    cases = [
        *cases_of_picture_tasks("Flux"),
        Case(
            {"lora": "style", "image": IMAGE, "strength": 1},
            {"image": IMAGE, "strength": 1},
            {"pipeline": "FluxImg2ImgPipeline", "loras": [(style, 1, {})]},
        ),
        Case(
            {"controlnet": "edges", "control_image": EDGES},
            {"control_image": EDGES},
            {"pipeline": "FluxControlNetPipeline", "controlnet": net},
        ),
    ]
    return cases, ["--controlnet", f"edges={files}/net"]


def wan22(folder, files):
    late = write_lora(folder, files / "late.safetensors", ["transformer"])
    loras = [(late, 1, {"load_into_transformer_2": True})]
    return [
        Case({"guidance_scale_2": 2.0}),
        Case({"flow_shift": 7}, {}, {"scheduler": ("UniPCMultistepScheduler", {"flow_shift": 7})}),
        Case({"lora": {"name": "late", "target": "transformer_2"}}, {}, {"loras": loras}),
    ], []


def wan_ti2v(folder, files):
    return [Case({"image": IMAGE}, making={"pipeline": "WanImageToVideoPipeline"})], []


def another_picture(folder, files):
    return [Case({"image": IMAGE})], []


def another_prompt(folder, files):
    return [Case({"prompt": "a blue square"})], []


MODELS = {
    "sdxl": (sdxl, 32),
    "flux": (flux, 150),
    "flux_kontext": (another_picture, 400),
    "qwen_image_edit": (another_picture, 20),
    "wan22": (wan22, 100),
    "wan_ti2v": (wan_ti2v, 200),
    "anima": (another_prompt, 200),
}
"""With enough steps for all of a model's cases to be under way together for seconds."""


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_each_matches_stock_beside_the_others_and_after_a_kill(checkpoint, tmp_path, name):
    folder, (make_cases, steps) = checkpoint(name), MODELS[name]
    cases, flags = make_cases(folder, tmp_path)
    cases, plain = [Case(), *cases], arguments(name, num_inference_steps=steps)
    extras = {key: plain[key] for key in plain.keys() & {"max_area", "_auto_resize"}}
    request = {key: value for key, value in plain.items() if key not in extras}

    with serving("--model", folder, "--lora-dir", tmp_path, *flags, ray=True) as client:

        def submit_all(**changes):
            bodies = (as_json(request | case.fields | changes) for case in cases)
            return [client.submit(**b, pipeline_args=extras, seed=1) for b in bodies]

        # With their prompts cached and their LoRAs loaded, they then all start together.
        for job in submit_all(num_inference_steps=4):
            assert not client.ended(job)["error"]
        ids = submit_all()

        def under_way():
            reached = [client.job(job)["progress"]["step"] for job in ids]
            return min(reached) > 0 and max(reached) >= steps // 4

        until(under_way)
        os.kill(client.workers("denoiser")[0]["pid"], signal.SIGKILL)
        expected = [oracle(folder, plain, case, 1)[0] for case in cases]

        for job, array in zip(map(client.ended, ids), expected, strict=True):
            assert job["status"] == "succeeded" and job["failovers"], job
            [output] = job["outputs"]
            assert [worker[:3] for worker in output["workers"]] == ["enc", "den", "dec"]
            assert_is(client, output, array, expected[-1 if array is expected[0] else 0])


@pytest.mark.slow
def test_a_death_in_a_later_phase_repeats_no_finished_one(checkpoint):
    folder, request = checkpoint("flux"), arguments("flux")
    later = {"strength": 0.9, "num_inference_steps": 500}

    with serving("--model", folder, *FUSED, ray=True) as client:
        job = client.submit(**request, seed=1, then=[later])
        until(lambda: client.job(job)["progress"]["step"] > request["num_inference_steps"])
        os.kill(client.workers("denoiser")[0]["pid"], signal.SIGKILL)
        [first] = called(stock_pipeline(folder), 1, "pil", **request)
        second = request | later | {"image": first}
        [expected] = stock_with(folder, second, 1, "FluxImg2ImgPipeline")

        assert_is(client, client.ended(job)["outputs"][0], expected, np.asarray(first) / 255)
        ends = [span["end"] for span in client.json("/timeline")["spans"]]
        assert ends == ["finished", "lost", "finished"] and len(client.job(job)["failovers"]) == 1


def oracle(folder, plain, case, seed):
    keywords = plain | (case.fields if case.keywords is None else case.keywords)
    if not case.making:
        return stock(folder, keywords, seed)
    if case.making.get("pipeline") == "StableDiffusionXLImg2ImgPipeline":
        del keywords["width"], keywords["height"]
    return stock_with(folder, keywords, seed, **case.making)


def assert_is(client, output, array, another_cases):
    assert np.abs(array - another_cases).max() > 2 / 255
    if array.ndim == 3:
        levels = np.asarray(client.image(output), float)
        np.testing.assert_allclose(levels, (array * 255).round(), rtol=0, atol=1)
        return
    # H.264 is lossy, so stock's frames go through it too.
    ours = frames(client.get(output["url"]).content)
    stocks = (
        frames(rendering.render(a, rendering.OutputSpec("mp4")).data)
        for a in (array, another_cases)
    )
    error, other_error = (np.abs(ours - theirs).mean() for theirs in stocks)
    assert error < min(2, other_error / 2)


def frames(file):
    with av.open(io.BytesIO(file)) as video:
        return np.stack([levels_of(f) for f in video.decode(video=0)]).astype(int)
