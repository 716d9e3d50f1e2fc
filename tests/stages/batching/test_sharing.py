"""Text encoders and the VAE run in batches too, and ranks decide who gets the passes."""

import pytest
import torch

from stages import Work
from stages.batching.runner import FAIR_TURN, Runner
from stages.checkpoint import STAGES, Checkpoint
from stages.media import made
from stages.model.model import Model
from stages.options import Options
from tests.families import FAMILIES, arguments, assert_matches, stock


def fused(folder):
    return Runner(Model(Checkpoint.find(folder), STAGES, Options(batch_tokens=10**6)))


def run_together(runner, folder, requests):
    runs = [runner.start(Work(r, seed), sharing=True) for seed, r in enumerate(requests)]
    while runner.waiting:
        runner.advance()
    for seed, (run, request) in enumerate(zip(runs, requests, strict=True)):
        assert run.error is None
        assert_matches(made.pixels(run.result), stock(folder, request, seed))
    return runs


def three(family):
    prompts = "a photo of a cat", "a red circle", "a photo of a cot"
    return [arguments(family, prompt=prompt, num_inference_steps=3) for prompt in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_that_are_encoded_and_decoded_together_match_stock(checkpoint, family):
    runner = fused(checkpoint(family))

    run_together(runner, checkpoint(family), three(family))

    if family in ("flux", "sd3", "sdxl"):
        assert {"text_encoder", "text_encoder_2", "vae.decode"} <= runner.batcher.joined.keys()


def test_a_decoder_batch_that_runs_out_of_memory_costs_no_tiles_and_no_denoiser_batch(checkpoint):
    runner = fused(checkpoint("flux"))

    def two_at_most(_, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")

    runner.model.interceptors.modules["vae"].decoder.register_forward_pre_hook(two_at_most)

    runs = run_together(runner, checkpoint("flux"), three("flux"))

    assert [run.warnings for run in runs] == [[], [], []]
    assert runner.batcher.joined["vae.decode"] == 2 and runner.batcher.batch_tokens == 10**6


def test_an_encoder_whose_result_hides_tensors_runs_singly(checkpoint, caplog):
    runner = fused(checkpoint("flux"))
    encoder = runner.model.interceptors.modules["text_encoder_2"]
    encoder.register_forward_hook(lambda _, args, output: (output[0], object()))

    run_together(runner, checkpoint("flux"), three("flux"))

    assert "text_encoder_2" not in runner.batcher.joined and "cannot be taken apart" in caplog.text


@pytest.mark.parametrize(("width", "tokens"), [(32, 88), (64, 152)])
def test_the_lowest_rank_gets_all_but_a_share_of_the_tokens(checkpoint, width, tokens):
    runner = fused(checkpoint("flux"))
    long, short = (
        runner.start(Work(arguments("flux", width=side, num_inference_steps=50), 0), None, (rank,))
        for rank, side in ((2, width), (1, 32))
    )

    while not long.step:
        runner.advance()

    assert (short.tokens, long.tokens) == (88, tokens)
    # A sample of the same size joins the fair pass, which costs it nothing.
    assert short.step == -(-(FAIR_TURN - 1) * tokens * (1 + (tokens == 88)) // 88) + (tokens == 88)


def test_a_sample_that_comes_later_catches_up_and_shares_every_pass_after_that(checkpoint):
    runner = fused(checkpoint("flux"))
    runner.start(Work(arguments("flux", prompt="red"), 0), sharing=True)
    runner.advance()
    runner.start(Work(arguments("flux", prompt="blue"), 1), sharing=True)

    while runner.waiting:
        runner.advance()

    assert runner.batcher.joined["text_encoder_2"] == runner.batcher.joined["vae.decode"] == 2
    assert set(runner.batcher.batch_sizes) == {2}


def test_one_samples_nan_does_not_end_batching_for_the_others(checkpoint):
    runner = fused(checkpoint("flux"))
    spoilt = Work(arguments("flux", guidance_scale=float("nan"), num_inference_steps=2), 0)
    runner.complete([spoilt, spoilt])
    assert not runner.batcher.joined

    run_together(runner, checkpoint("flux"), three("flux"))

    assert runner.batcher.batch_sizes[3] == 3
