"""A family that exists only as a modular pipeline."""

import pickle
import shutil

import diffusers
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.probe.interface import find_interface
from stages.recipe import Recipe
from tests.adapting import picture
from tests.families import arguments, assert_matches, stock, stock_pipeline


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("anima")


@pytest.fixture(scope="module")
def stages(folder):
    return Encoder(folder), Denoiser(folder, batch_tokens=10**6), Decoder(folder)


def stock_with(folder, request, seed, **components):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipeline.load_components()
    pipeline.update_components(**components)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(**request, generator=generator, output_type="np", output="images")


def test_it_splits_resumes_and_batches(folder, stages):
    encoder, denoiser, decoder = stages
    requests = [
        arguments("anima"),
        arguments("anima", prompt="a big red circle on a blue background"),
        arguments("anima", image=picture(0), strength=0.7),
    ]
    works = [encoder.encode(request, seed) for seed, request in enumerate(requests)]
    works[:1] = denoiser.denoise(works[:1], steps=7)

    works = denoiser.denoise(pickle.loads(pickle.dumps(works)))

    assert denoiser.abilities.why_not_resume is None and denoiser.runner.batcher.batch_sizes[3]
    assert (list(denoiser.weights), list(decoder.weights)) == (["transformer"], ["vae"])
    for seed, work in enumerate(works):
        assert_matches(decoder.decode(work), stock(folder, requests[seed], seed))


def test_guidance_is_each_samples_own_and_decides_what_is_encoded(folder, stages):
    encoder, denoiser, decoder = stages
    scales = 1.0, 9.0
    works = [encoder.encode(arguments("anima", guidance_scale=scale), 0) for scale in scales]

    for scale, work in zip(scales, denoiser.denoise(works), strict=True):
        guider = diffusers.ClassifierFreeGuidance(guidance_scale=scale)
        expected = stock_with(folder, arguments("anima"), 0, guider=guider)
        assert_matches(decoder.decode(work), expected)


def test_it_takes_another_scheduler(folder, stages):
    encoder, denoiser, decoder = stages
    recipe = Recipe(None, "FlowMatchEulerDiscreteScheduler", (("shift", 7.0),))

    [work] = denoiser.denoise([encoder.encode(arguments("anima"), 0, recipe)])

    config = stock_pipeline(folder).scheduler.config
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(config, shift=7.0)
    expected = stock_with(folder, arguments("anima"), 0, scheduler=scheduler)
    assert_matches(decoder.decode(work), expected)


def test_a_repeated_prompt_comes_from_the_cache_and_a_long_one_leaves_a_warning(stages):
    encoder = stages[0]
    cache = encoder.runner.model.prompt_cache
    request = arguments("anima", prompt="a cat " * 50, max_sequence_length=24)
    encoder.encode(request, 0)
    before = cache.hits

    work = encoder.encode({**request, "width": 48, "num_inference_steps": 3}, 1)

    assert cache.hits - before == len(work.records) == 2
    assert "cut short" in work.records[0].warnings[0]


def test_its_declared_inputs_are_its_interface_and_others_are_refused(stages):
    encoder = stages[0]

    interface = find_interface(encoder.runner)[0]

    assert list(interface.tasks) == ["text", "image"]
    assert interface.own.parameters.keys() >= {"negative_prompt", "guidance_scale", "width"}
    with pytest.raises(TypeError, match="takes no eta"):
        encoder.encode(arguments("anima", eta=1), 0)


def test_a_copy_loads_its_own_files_and_not_those_that_its_index_names(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    index = copy / "modular_model_index.json"
    index.write_text(index.read_text().replace(str(folder), str(tmp_path / "gone")))

    assert Encoder(copy).weights.keys() == {"text_encoder", "text_conditioner", "vae"}
