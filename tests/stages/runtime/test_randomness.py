"""Noise that a pipeline draws from the process's generator follows the sample's seed too."""

import pickle

import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import stock_with, write_lora
from tests.families import arguments, assert_matches

SCHEDULER = "FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}
RECIPE = Recipe(scheduler=SCHEDULER[0], scheduler_options=tuple(SCHEDULER[1].items()))


@pytest.fixture(scope="module")
def stages(checkpoint):
    return [stage(checkpoint("flux"), batch_tokens=10**6) for stage in (Encoder, Denoiser, Decoder)]


def test_a_stochastic_scheduler_gives_one_picture_alone_batched_and_resumed(checkpoint, stages):
    (encoder, denoiser, decoder), request = stages, arguments("flux")
    works = [encoder.encode(request, seed, RECIPE) for seed in (1, 2)]

    alone = denoiser.denoise(works[:1])
    halfway = pickle.loads(pickle.dumps(denoiser.denoise(works, steps=5)))
    torch.rand(3)
    results = [*alone, *denoiser.denoise(works), *denoiser.denoise(halfway[::-1])]

    assert denoiser.runner.batcher.batch_sizes[2]
    for work in results:
        expected = stock_with(checkpoint("flux"), request, work.seed, scheduler=SCHEDULER)
        assert_matches(decoder.decode(work), expected)


def test_the_programs_own_random_numbers_are_left_as_they_were(checkpoint, stages, tmp_path):
    encoder, denoiser, _ = stages
    file = write_lora(checkpoint("flux"), tmp_path / "a.safetensors", ["transformer"])
    before = torch.get_rng_state()

    denoiser.denoise([encoder.encode(arguments("flux"), 1, RECIPE)])
    # A worker does this on another thread, while a sample has the generator.
    denoiser.runner.model.adapters.choose(Recipe(loras=(Lora("a", file, digest_of(file)),)))

    assert torch.equal(torch.get_rng_state(), before)
