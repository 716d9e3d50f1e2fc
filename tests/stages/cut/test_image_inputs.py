"""Pictures are encoded on the encoder, and the other stages replay that."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from stages import Decoder, Denoiser, Encoder
from stages.cut.records import StaleRecord
from stages.probe.capabilities import shrink
from stages.recipe import Recipe
from tests.adapting import picture
from tests.architectures.controlnets import controlnet
from tests.families import arguments, assert_matches, stock, stock_pipeline

MASK = Image.linear_gradient("L").resize((32, 32))
INPAINTING = Recipe("StableDiffusionXLInpaintPipeline")


def stock_derived(folder, recipe, request, seed, dtype=torch.float32, **parts):
    components = {**stock_pipeline(folder, dtype).components, **parts}
    pipeline = getattr(diffusers, recipe.pipeline)(**components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**request, generator=torch.Generator().manual_seed(seed), output_type="np")[0]


def finish(folder, works, **options):
    """The first is seven steps ahead of the others. Also gives the modules that ran in batches."""
    denoiser = Denoiser(folder, batch_tokens=10**6, **options)
    ahead = denoiser.denoise(works[:1], steps=7)
    works = denoiser.denoise([*ahead, *works[1:]])
    assert denoiser.abilities.why_not_resume is None
    assert "vae" not in denoiser.weights
    decoder = Decoder(folder, **options)
    return [decoder.decode(work) for work in works], set(denoiser.runner.batcher.joined)


@pytest.mark.parametrize("family", ["flux_kontext", "wan_i2v"])
def test_a_pipeline_that_starts_from_a_picture_splits_resumes_and_batches(checkpoint, family):
    folder = checkpoint(family)
    size = arguments(family)["image"].size
    requests = [arguments(family, image=picture(seed, size)) for seed in range(2)]
    encoder = Encoder(folder)

    arrays, joined = finish(folder, [encoder.encode(r, seed) for seed, r in enumerate(requests)])

    assert joined == {"transformer"}
    for seed, array in enumerate(arrays):
        assert_matches(array, stock(folder, requests[seed], seed))


def test_samples_that_share_an_encoding_draw_their_own_latents_from_it(checkpoint):
    folder = checkpoint("sdxl")
    request = arguments("sdxl", image=picture(0), mask_image=MASK, strength=0.9)
    work = Encoder(folder).encode(request, 0, INPAINTING)

    arrays, _ = finish(folder, [work, replace(work, seed=1)])

    for seed, array in enumerate(arrays):
        assert_matches(array, stock_derived(folder, INPAINTING, request, seed))


def test_a_float16_vae_is_upcast_for_encoding_as_in_stock(checkpoint):
    folder, options = checkpoint("sdxl"), {"dtype": "float16"}
    request = arguments("sdxl", image=picture(0), mask_image=MASK, num_inference_steps=3)
    encoder = Encoder(folder, **options)

    [run] = Denoiser(folder, **options).runner.complete([encoder.encode(request, 0, INPAINTING)])

    expected = stock_derived(folder, INPAINTING, request, 0, torch.float16)
    np.testing.assert_array_equal(Decoder(folder, **options).decode(run.work()), expected)
    assert encoder.runner.model.interceptors.modules["vae"].dtype == torch.float16


def test_a_picture_is_never_replayed_at_another_size_and_stays_out_of_the_cache(checkpoint):
    folder = checkpoint("sdxl")
    request = arguments("sdxl", image=picture(0), mask_image=MASK, width=48, num_inference_steps=2)
    encoder, runner = Encoder(folder), Denoiser(folder).runner
    work = encoder.encode(request, 0, INPAINTING)

    with pytest.raises(StaleRecord, match=r"vae\.encode was recorded for inputs of another size"):
        runner.complete([replace(work, arguments={**request, "width": 32})])

    assert shrink(runner, work)[0].arguments == {**request, "num_inference_steps": 12}
    assert encoder.runner.model.prompt_cache.bytes == work.records[0].result.nbytes


def test_an_encoding_with_one_seeds_noise_in_it_is_refused_for_another(checkpoint):
    folder, request = checkpoint("encodes_noise"), {"prompt": "a cat"}
    encoder, denoiser, decoder = (
        stage(folder, trust_remote_code=True) for stage in (Encoder, Denoiser, Decoder)
    )
    work = encoder.encode(request, 0)

    assert_matches(decoder.decode(denoiser.denoise([work])[0]), stock(folder, request, 0))
    with pytest.raises(StaleRecord, match="depends on the seed"):
        denoiser.denoise([replace(work, seed=1)])
    again = encoder.runner.complete([replace(work, seed=1)])[0].work()
    assert_matches(decoder.decode(denoiser.denoise([again])[0]), stock(folder, request, 1))


@pytest.mark.parametrize(
    ("family", "pipeline", "keyword", "count"),
    [
        ("sd", "StableDiffusionControlNetPipeline", "image", 2),
        ("flux", "FluxControlNetPipeline", "control_image", 1),
    ],
)
def test_controlnets_and_their_residuals_are_batched(
    checkpoint, tmp_path, family, pipeline, keyword, count
):
    folder, nets = checkpoint(family), [controlnet(family, seed) for seed in range(count)]
    for index, net in enumerate(nets):
        net.save_pretrained(tmp_path / str(index))
    named = tuple((str(index), str(tmp_path / str(index))) for index in range(count))
    recipe = Recipe(pipeline, controlnets=tuple(name for name, _ in named))
    hints = [[picture(0), picture(1)], [picture(2), picture(3)]]
    requests = [arguments(family, **{keyword: hint if count > 1 else hint[0]}) for hint in hints]
    encoder = Encoder(folder, controlnets=named)
    works = [encoder.encode(request, seed, recipe) for seed, request in enumerate(requests)]

    arrays, joined = finish(folder, works, controlnets=named)

    assert len(joined) == count + 1
    for seed, array in enumerate(arrays):
        own = nets if count > 1 else nets[0]
        assert_matches(array, stock_derived(folder, recipe, requests[seed], seed, controlnet=own))


def test_a_checkpoint_that_was_saved_with_several_controlnets_splits(checkpoint, tmp_path):
    nets = [controlnet("sd", seed) for seed in range(2)]
    pipeline = diffusers.StableDiffusionControlNetPipeline(
        **stock_pipeline(checkpoint("sd")).components, controlnet=nets
    )
    pipeline.save_pretrained(tmp_path)
    request = arguments("sd", image=[picture(0), picture(1)])

    [made], _ = finish(tmp_path, [Encoder(tmp_path).encode(request, 5)])

    generator = torch.Generator().manual_seed(5)
    assert_matches(made, pipeline(**request, generator=generator, output_type="np")[0])
