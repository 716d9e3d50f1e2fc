import diffusers
import pytest
import torch

from benchmarks.harness import models
from tests.adapting import loaded, write_lora
from tests.architectures import controlnet, parts
from tests.serving import ENDLESS_STEPS, serving
from tests.styles import write_embedding, write_image_encoder, write_ip_adapter

KEY, OTHER_KEY, NARROW_KEY = "studio", "stranger", "narrow"


@pytest.fixture(scope="package")
def files(checkpoint, tmp_path_factory):
    """An SDXL with its adapters, a refiner that has its VAE, and one that has another."""
    files, base = tmp_path_factory.mktemp("studio"), checkpoint("sdxl")
    (files / "base").symlink_to(base)
    own = loaded(base).components | {"text_encoder": None, "tokenizer": None}
    torch.manual_seed(1)
    sizes = {"cross_attention_dim": 16, "projection_class_embeddings_input_dim": 5 * 8 + 16}
    own["unet"] = parts.unet(**parts.SDXL_UNET | sizes)
    for name, vae in (("refiner", own["vae"]), ("unlike", models.vae((8, 16), 4))):
        cls, settings = diffusers.StableDiffusionXLImg2ImgPipeline, own | {"vae": vae}
        cls(**settings, requires_aesthetics_score=True).save_pretrained(files / name)
    diffusers.StableDiffusionUpscalePipeline(
        vae=models.vae((8, 16), 4, scaling_factor=0.08333),
        text_encoder=models.clip(16, 2),
        tokenizer=models.clip_tokenizer(),
        unet=parts.unet(in_channels=7, num_class_embeds=1000),
        low_res_scheduler=diffusers.DDPMScheduler(),
        scheduler=diffusers.DDIMScheduler(prediction_type="v_prediction"),
    ).save_pretrained(files / "upscaler")
    for folder in ("loras", "words"):
        (files / folder).mkdir()
    write_lora(base, files / "loras/ink.safetensors", ["unet", "text_encoder"])
    write_embedding(files / "words/brand.safetensors", ["clip_l", "clip_g"])
    write_image_encoder(files / "image_encoder")
    write_ip_adapter(base, files / "look.safetensors")
    for name, family in (("edges", "sdxl"), ("union", "sdxl_union")):
        controlnet(family).save_pretrained(files / name)
    return files


@pytest.fixture(scope="package")
def client(checkpoint, files):
    (files / "keys.toml").write_text(
        f'[tenants.a]\nkeys = ["{KEY}"]\nmax_priority = 9\n[tenants.b]\nkeys = ["{OTHER_KEY}"]\n'
        f'[tenants.c]\nkeys = ["{NARROW_KEY}"]\nmodels = ["base"]\nadapters = []\n'
    )
    flags = [f"--model={name}={files / name}" for name in ("base", "refiner", "unlike", "upscaler")]
    flags += [f"--model=video={checkpoint('wan_i2v')}", "--keys-file", files / "keys.toml"]
    flags += ["--lora-dir", files / "loras", "--embedding-dir", files / "words"]
    flags += [f"--controlnet={name}={files / name}" for name in ("edges", "union")]
    flags += ["--ip-adapter", f"look={files}/look.safetensors", "--max-pixels", 256 * 256]
    flags += ["--models", 'refiner={"default": {"guidance_scale": 2}}']
    with serving(*flags, "--max-steps", ENDLESS_STEPS, key=KEY) as client:
        yield client
