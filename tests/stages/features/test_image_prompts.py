"""IP-Adapters, and ControlNets that come and go, through the three stages."""

import numpy as np
import pytest
import transformers

from stages import Decoder, Denoiser, Encoder
from stages.errors import BadRequest
from stages.features.clones import is_meta
from stages.options import IpAdapterSource
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import called, loaded, picture, stock_with, write_lora
from tests.architectures import controlnet
from tests.families import arguments, assert_matches, stock
from tests.styles import write_image_encoder, write_ip_adapter


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_an_ip_adapter_changes_its_own_samples_as_in_stock(checkpoint, tmp_path, family):
    folder, plain = checkpoint(family), arguments(family, num_inference_steps=4)
    eyes = str(write_image_encoder(tmp_path / "image_encoder"))
    files = {
        name: write_ip_adapter(folder, tmp_path / f"{name}.safetensors", ord(name)) for name in "ab"
    }
    sources = tuple(IpAdapterSource(name, str(file), eyes) for name, file in files.items())
    encoder, denoiser, decoder = (
        stage(folder, ip_adapters=sources, batch_tokens=10**6)
        for stage in (Encoder, Denoiser, Decoder)
    )
    lora = write_lora(
        folder, tmp_path / "l.safetensors", ["unet" if family == "sd" else "transformer"]
    )
    cases = [
        ({"a": 1.0}, picture(1), ()),
        ({"a": 1.0}, picture(2), (Lora("l", lora, digest_of(lora)),)),
        ({"a": 0.4}, picture(1), ()),
        ({"b": 0.7, "a": 0.5}, [picture(2), picture(1)], ()),
    ]
    works = [encoder.encode(plain, 1)]
    for chosen, image, loras in cases:
        recipe = Recipe(loras=loras, ip_adapters=tuple(chosen.items()))
        works.append(encoder.encode(plain | {"ip_adapter_image": image}, 1, recipe))

    without, *arrays = map(decoder.decode, denoiser.denoise(denoiser.denoise(works, steps=2)))

    assert denoiser.runner.batcher.batch_sizes[2] >= 4
    assert_matches(without, stock(folder, plain, 1))
    for (chosen, image, loras), array in zip(cases, arrays, strict=True):
        vision = transformers.CLIPVisionModelWithProjection.from_pretrained(eyes)
        pipeline = loaded(folder, image_encoder=vision)
        names = [files[name].name for name in chosen]
        pipeline.load_ip_adapter(str(tmp_path), subfolder="", weight_name=names)
        pipeline.set_ip_adapter_scale([*chosen.values()] if len(chosen) > 1 else chosen["a"])
        if loras:
            pipeline.load_lora_weights(tmp_path, weight_name=lora.name)
        assert_matches(array, called(pipeline, 1, **plain, ip_adapter_image=image))
        assert np.abs(array - without).max() > 2 / 255


def test_an_ip_adapter_for_another_model_is_an_error_and_leaves_the_model_alone(
    checkpoint, tmp_path
):
    eyes = str(write_image_encoder(tmp_path / "image_encoder"))
    file = write_ip_adapter(checkpoint("sdxl"), tmp_path / "a.safetensors")
    encoder = Encoder(checkpoint("sd"), ip_adapters=(IpAdapterSource("a", str(file), eyes),))

    with pytest.raises(BadRequest, match="ip_adapter: 'a' does not suit"):
        encoder.encode(
            arguments("sd", ip_adapter_image=picture(1)), 1, Recipe(ip_adapters=(("a", 1),))
        )

    assert encoder.runner.model.interceptors.modules["unet"].config.encoder_hid_dim_type is None


def test_controlnets_load_when_used_and_leave_when_no_sample_needs_them(checkpoint, tmp_path):
    folder, name = checkpoint("sd"), "StableDiffusionControlNetPipeline"
    request = arguments("sd", image=picture(0), num_inference_steps=2)
    nets = {own: controlnet("sd", seed) for seed, own in enumerate("abc")}
    for own, net in nets.items():
        net.save_pretrained(tmp_path / own)
    named = tuple((own, str(tmp_path / own)) for own in nets)
    encoder, denoiser, decoder = (
        stage(folder, controlnets=named, controlnet_cache_bytes=0)
        for stage in (Encoder, Denoiser, Decoder)
    )

    def held():
        return [
            own
            for own, net in denoiser.runner.model.controlnets.by_name.items()
            if not is_meta(net)
        ]

    assert held() == []
    for together in ("a", "bc", "a"):
        works = [encoder.encode(request, 0, Recipe(name, controlnets=(own,))) for own in together]
        for own, work in zip(together, denoiser.denoise(works), strict=True):
            assert_matches(
                decoder.decode(work), stock_with(folder, request, 0, name, controlnet=nets[own])
            )
        assert held() == list(together)
