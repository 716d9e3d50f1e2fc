"""AUTOMATIC1111's API, as its published client and three chat programs use it."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import webuiapi
from PIL import Image, ImageFilter, ImageOps
from PIL.PngImagePlugin import PngInfo

from tests.adapting import called, left_half, loaded, picture
from tests.architectures import controlnet
from tests.engine.chains.conftest import KEY, NARROW_KEY, OTHER_KEY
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
from tests.pictures import decoded, encoded
from tests.serving import ENDLESS_STEPS, assert_error, until

SMALL = {"prompt": FIRST["prompt"], "steps": 4, "seed": 3, **SIZE}
AS_SENT = FIRST | {"guidance_scale": 7}
KARRAS = "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}


def a_client(client, key=KEY):
    api = webuiapi.WebUIApi(baseurl=f"{client.server.url}/sdapi/v1")
    api.session.trust_env = False
    api.set_auth("anyone", key)
    return api


@pytest.fixture
def api(client):
    yield (api := a_client(client))
    api.set_options({"sd_model_checkpoint": "base"})


@pytest.fixture
def chat(client):
    """Chat programs send a name and a password."""
    basic = {"Authorization": "Basic " + base64.b64encode(f"me:{OTHER_KEY}".encode()).decode()}
    with httpx.Client(
        base_url=f"{client.server.url}/sdapi/v1", headers=basic, timeout=120, trust_env=False
    ) as chat:
        yield chat
        chat.post("/options", json={"sd_model_checkpoint": "base"})


def test_txt2img_with_a_sampler_a_lora_in_the_prompt_and_a_batch(api, files):
    sent = SMALL | {"prompt": "a photo of a cat <lora:ink:0.3:0.8>", "negative_prompt": "red"}

    result = api.txt2img(**sent, sampler_name="DPM++ 2M", batch_size=2)

    stock = loaded(files / "base", scheduler=KARRAS)
    stock.load_lora_weights(files / "loras", "ink", weight_name="ink.safetensors")
    stock.set_adapters("ink", {"unet": 0.8, "text_encoder": 0.3})
    for seed, image in zip(result.info["all_seeds"], result.images, strict=True):
        assert_same(image, make(stock, seed, **AS_SENT, **SIZE, negative_prompt="red"))
    assert (result.info["all_seeds"], result.info["warnings"]) == ([3, 4], [])
    assert (
        result.info["infotexts"][1]
        == api.png_info(result.images[1]).info
        == (
            "a photo of a cat <lora:ink:0.3:0.8>\nNegative prompt: red\nSteps: 4, "
            "Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 7, Seed: 4, "
            "Size: 32x32, Model: base"
        )
    )


def test_the_hires_fix_after_a_refiner(api, files):
    refiner = {"refiner_checkpoint": "refiner", "refiner_switch_at": 0.5}
    hires = {
        "enable_hr": True,
        "hr_resize_x": 48,
        "hr_second_pass_steps": 6,
        "denoising_strength": 0.5,
    }

    result = api.custom_post("txt2img", SMALL | refiner | hires | {"cfg_scale": 7}, baseurl=True)

    latents = called(pipeline(files / "base"), 3, "latent", **AS_SENT, **SIZE, denoising_end=0.5)
    small = make(pipeline(files / "refiner"), 3, **AS_SENT, image=latents, denoising_start=0.5)
    second = AS_SENT | {"image": enlarged(small, 1.5), "strength": 0.5, "num_inference_steps": 6}
    assert_same(result.image, make(pipeline(files / "base", TO_IMAGE), 3, **second))


def test_img2img_crops_and_a_mask_is_inverted_blurred_and_pasted(api, files):
    wide, mask = picture(1, (64, 32)), left_half()
    sent = SMALL | {"denoising_strength": 0.5}

    cropped = api.img2img([wide], resize_mode=1, **sent)
    masked = api.img2img(
        [picture(2)],
        mask_image=mask,
        inpainting_mask_invert=1,
        inpainting_fill=1,
        inpaint_full_res=False,
        **sent,
    )

    stock = AS_SENT | {"strength": 0.5}
    assert_same(
        cropped.image,
        make(pipeline(files / "base", TO_IMAGE), 3, **stock, image=wide.crop((16, 0, 48, 32))),
    )
    soft = ImageOps.invert(mask).filter(ImageFilter.GaussianBlur(4))
    painted = make(
        pipeline(files / "base", INPAINT), 3, **stock, **SIZE, image=picture(2), mask_image=soft
    )
    assert_same(masked.image, Image.composite(painted, picture(2), soft))
    assert cropped.info["warnings"] == masked.info["warnings"] == []
    usual = api.img2img([wide], mask_image=left_half(wide.size), **sent)
    assert usual.image.size == wide.size and "inpainting_fill" in usual.info["warnings"][0]


def test_a_mask_goes_with_an_upload_in_one_of_triptychs_own_fields(chat):
    look = encoded(picture(3))
    key = {"Authorization": f"Bearer {OTHER_KEY}"}
    stored = chat.post(chat.base_url.join("/uploads"), content=base64.b64decode(look), headers=key)
    sent = SMALL | {"init_images": [encoded(picture(2))], "mask": encoded(left_half())}

    inline, named = (
        chat.post("img2img", json=sent | {"ip_adapter": "look", "ip_adapter_image": image}).json()
        for image in (look, {"upload": stored.json()["id"]})
    )

    assert_same(decoded(named["images"][0]), decoded(inline["images"][0]))


def test_a_controlnet_unit_with_a_prepared_picture(api, files):
    unit = webuiapi.ControlNetUnit(picture(1), model="edges", weight=0.5, guidance_end=0.5)

    result = api.txt2img(**SMALL, controlnet_units=[unit], alwayson_scripts={})

    stock = loaded(
        files / "base", "StableDiffusionXLControlNetPipeline", controlnet=controlnet("sdxl")
    )
    control = {
        "image": picture(1),
        "controlnet_conditioning_scale": 0.5,
        "control_guidance_end": 0.5,
    }
    assert_same(result.image, make(stock, 3, **AS_SENT, **SIZE, **control))


def test_each_key_has_its_own_model_and_lists(api, client):
    narrow = a_client(client, NARROW_KEY)

    api.util_set_model("refiner")

    assert (api.util_get_current_model(), narrow.util_get_current_model()) == ("refiner", "base")
    assert api.img2img([picture(1)], **SMALL).info["sd_model_name"] == "refiner"
    assert narrow.util_get_model_names() == ["base"] and len(api.get_sd_models()) == 5
    assert ([lora["name"] for lora in api.get_loras()], narrow.get_loras()) == (["ink"], [])
    assert list(api.get_embeddings()["loaded"]) == ["brand"]
    assert narrow.set_options({"sd_model_checkpoint": "refiner"})["error"]["code"] == "forbidden"
    assert {"Euler a", "DPM++ 2M", "DDIM"} < set(api.util_get_sampler_names())
    api.util_set_model("video")
    assert "Euler a" not in api.util_get_sampler_names()
    assert "the model's own" in api.img2img([picture(1)], **SMALL).info["warnings"][0]
    assert a_client(client, "wrong").get_options()["error"]["code"] == "unauthorized"


def test_progress_and_interrupt_concern_only_the_keys_own_job(api, client):
    other, watching = a_client(client, OTHER_KEY), a_client(client)
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(api.txt2img, **SMALL | {"steps": ENDLESS_STEPS})
        state = until(lambda: (s := watching.get_progress()["state"])["sampling_step"] and s)
        other.interrupt()

        assert (state["job_count"], state["sampling_steps"]) == (1, ENDLESS_STEPS)
        assert other.get_progress()["progress"] == 0 < watching.get_progress()["progress"]
        watching.interrupt()
        assert endless.result().images == []
    assert client.job(state["job"])["status"] == "cancelled"
    assert watching.get_progress()["state"]["job_count"] == 0


def test_sillytavern(chat, files):
    lists = ("upscalers", "latent-upscale-modes", "sd-vae", "samplers", "schedulers", "sd-models")
    assert all(isinstance(chat.get(name).raise_for_status().json(), list) for name in lists)
    chat.post("/options", json={"sd_model_checkpoint": "base"}).raise_for_status()
    progress = chat.get("/progress").json()
    assert (progress["progress"], progress["state"]["job_count"]) == (0, 0)
    body = SMALL | {
        "url": "http://here",
        "auth": f"me:{OTHER_KEY}",
        "negative_prompt": "blue",
        "cfg_scale": 7,
    }
    body |= {"sampler_name": "DDIM", "scheduler": "normal", "restore_faces": False, "clip_skip": 1}
    body |= {"enable_hr": True, "hr_upscaler": "Latent", "hr_scale": 2.0, "denoising_strength": 0.7}
    body |= {"hr_second_pass_steps": 0, "override_settings": {"CLIP_stop_at_last_layers": 1}}
    body |= {"override_settings_restore_afterwards": True, "save_images": True, "send_images": True}

    answer = chat.post(
        "/txt2img", json=body | {"do_not_save_grid": False, "do_not_save_samples": False}
    )

    stock, ddim = AS_SENT | {"negative_prompt": "blue"}, ("DDIMScheduler", {})
    small = make(loaded(files / "base", scheduler=ddim), 3, **stock, **SIZE)
    large = make(
        loaded(files / "base", TO_IMAGE, ddim), 3, **stock, image=enlarged(small, 2), strength=0.7
    )
    assert_same(decoded(answer.json()["images"][0]), large)
    [warning] = json.loads(answer.json()["info"])["warnings"]
    assert warning.startswith("hr_upscaler") and OTHER_KEY not in answer.text


def test_open_webui(chat, files):
    titles = [(model["title"], model["model_name"]) for model in chat.get("/sd-models").json()]
    options = chat.get("/options").json() | {"sd_model_checkpoint": titles[0][0]}
    chat.post("/options", json=options).raise_for_status()
    body = {
        "prompt": FIRST["prompt"],
        "batch_size": 1,
        **SIZE,
        "steps": 4,
        "negative_prompt": "red",
    }

    answer = chat.post(
        "/txt2img", json=body | {"cfg_scale": 7, "sampler_name": "DPM++ 2M", "scheduler": "Karras"}
    ).json()

    stock, seed = loaded(files / "base", scheduler=KARRAS), json.loads(answer["info"])["seed"]
    assert_same(
        decoded(answer["images"][0]), make(stock, seed, **AS_SENT, **SIZE, negative_prompt="red")
    )


def test_librechat(chat, files):
    """It always asks for 1024 pixels and 22 steps, which is too slow here."""
    body = {
        "prompt": FIRST["prompt"],
        "negative_prompt": "red",
        "cfg_scale": 4.5,
        "steps": 4,
        **SIZE,
    }

    answer = chat.post("/txt2img", json=body).json()

    info = json.loads(answer["info"])
    stock = FIRST | SIZE | {"negative_prompt": "red", "guidance_scale": 4.5}
    assert_same(
        decoded(answer["images"][0].split(",")[0]),
        make(pipeline(files / "base"), info["seed"], **stock),
    )
    assert (info["width"], info["height"]) == (32, 32)
    assert info["infotexts"][0].split("\n")[-1].startswith("Steps: 4, CFG scale: 4.5, Seed: ")


def test_png_info_reads_automatic1111s_own_text(chat):
    (chunks := PngInfo()).add_text(
        "parameters",
        text := 'a\ncat\nNegative prompt: red\nSteps: 20, Seed: 1, Lora hashes: "a: 1, b: 2"',
    )

    answer = chat.post("/png-info", json={"image": encoded(picture(0), pnginfo=chunks)}).json()

    settings = {"Steps": "20", "Seed": "1", "Lora hashes": "a: 1, b: 2"}
    assert answer["info"] == text
    assert answer["parameters"] == {"Prompt": "a\ncat", "Negative prompt": "red", **settings}
    assert chat.post("/png-info", json={"image": encoded(picture(0), "JPEG")}).json()["info"] == ""


def test_what_is_not_served_is_a_warning(chat):
    unserved = {"restore_faces": True, "tiling": True, "styles": ["a"], "sampler": "x"}
    unserved |= {"alwayson_scripts": {"ADetailer": {"args": [True]}}, "scheduler": "DDIM"}

    answer = chat.post("/txt2img", json=SMALL | unserved | {"prompt": "[a:b:0.5] <hypernet:c:1>"})

    told = sorted(text.split(":")[0] for text in json.loads(answer.json()["info"])["warnings"])
    assert told == sorted(
        [*unserved.keys() - {"alwayson_scripts"}, "alwayson_scripts.ADetailer", "prompt", "prompt"]
    )


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("txt2img", {"steps": 0}, "steps"),
        ("txt2img", {"cfg_scale": "high"}, "cfg_scale"),
        ("txt2img", {"batch_size": 4, "n_iter": 5}, "batch_size"),
        ("txt2img", {"sampler_name": "Restart"}, "sampler_name"),
        ("txt2img", {"enable_hr": True, "hr_scale": 16}, "hr_scale"),
        ("txt2img", {"refiner_checkpoint": "unlike"}, "refiner_switch_at"),
        ("txt2img", {"prompt": "(a:1.2.3)"}, "prompt"),
        ("txt2img", {"pipeline_args": 3}, "pipeline_args"),
        (
            "txt2img",
            {"alwayson_scripts": {"controlnet": {"args": [{"module": "canny"}]}}},
            "alwayson_scripts.controlnet",
        ),
        ("img2img", {}, "init_images"),
        ("img2img", {"init_images": ["http://a/b.png"]}, "init_images"),
        ("img2img", {"init_images": [encoded(picture(0))], "mask": "AAAA"}, "mask"),
        ("png-info", {"image": "AAAA"}, "image"),
        ("png-info", {}, "image"),
        ("png-info", {"image": [1]}, "image"),
        ("options", {}, "prompt"),
    ],
)
def test_a_mistake_is_named_in_the_clients_words(chat, route, fields, param):
    assert_error(chat.post(route, json=SMALL | fields), 400, "invalid_request", param)
