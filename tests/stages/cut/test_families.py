"""Every family through the cut, against stock diffusers."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from tests.families import FAMILIES, arguments, assert_matches, stock, stock_pipeline

CONTINUE_ELSEWHERE = """
from stages.runtime.process import collect_seldom
collect_seldom()
import pickle, sys
from pathlib import Path
from stages import Denoiser

file = Path(sys.argv[1])
works = pickle.loads(file.read_bytes())
works = {model: Denoiser(model).denoise([work])[0] for model, work in works.items()}
file.write_bytes(pickle.dumps(works))
"""


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def stages(family, checkpoint):
    folder = checkpoint(family)
    return Encoder(folder), Denoiser(folder, batch_tokens=10**6), Decoder(folder)


def test_a_split_run_matches_stock(family, checkpoint, stages):
    encoder, denoiser, decoder = stages
    [work] = denoiser.denoise([encoder.encode(arguments(family), seed=3)])

    assert_matches(decoder.decode(work), stock(checkpoint(family), arguments(family), 3))
    assert denoiser.abilities.why_not_resume is None
    assert denoiser.abilities.why_not_interleave is None


def test_each_stage_holds_its_own_weights_and_no_others(family, checkpoint, stages):
    encoder, denoiser, decoder = stages
    sizes = {
        name: sum(weight.nbytes for weight in part.parameters())
        for name, part in stock_pipeline(checkpoint(family)).components.items()
        if isinstance(part, torch.nn.Module)
    }

    vae = stock_pipeline(checkpoint(family)).vae
    half = sizes["vae"] - sum(weight.nbytes for weight in vae.decoder.parameters())

    texts = {n: size for n, size in sizes.items() if n.startswith("text_")}
    assert encoder.weights == {**texts, "vae": half}
    assert denoiser.weights == {
        n: size for n, size in sizes.items() if n in ("unet", "transformer")
    }
    assert decoder.weights == {"vae": sizes["vae"]}


def test_samples_at_different_steps_share_a_batch_and_match_stock(family, checkpoint, stages):
    encoder, denoiser, decoder = stages
    scale = "true_cfg_scale" if family == "qwen_image" else "guidance_scale"
    requests = [
        arguments(family, prompt="a photo of a cat", num_inference_steps=12, **{scale: 2.0}),
        arguments(family, prompt="a big red circle", num_inference_steps=15, **{scale: 5.0}),
        arguments(family, prompt="square, on green", num_inference_steps=4, **{scale: 3.0}),
        arguments(family, prompt="another size", width=48),
    ]
    works = [encoder.encode(request, seed) for seed, request in enumerate(requests)]
    works[:1] = denoiser.denoise(works[:1], steps=5)
    denoiser.runner.batcher.batch_sizes.clear()

    works = denoiser.denoise(works)

    assert max(denoiser.runner.batcher.batch_sizes) >= 3
    for seed, (request, work) in enumerate(zip(requests, works, strict=True)):
        assert_matches(decoder.decode(work), stock(checkpoint(family), request, seed))


def test_stopping_after_every_step_changes_nothing(family, stages):
    encoder, denoiser, decoder = stages
    work = encoder.encode(arguments(family), seed=5)
    [straight] = denoiser.denoise([work])
    steps = []
    while not work.finished:
        [work] = denoiser.denoise([work], steps=1)
        steps.append(work.step)

    assert steps == list(range(1, 13))
    np.testing.assert_array_equal(decoder.decode(work), decoder.decode(straight))


@pytest.mark.thorough
def test_work_continues_in_another_process(checkpoint, tmp_path):
    halfway = {}
    for family in FAMILIES:
        folder = checkpoint(family)
        work = Encoder(folder).encode(arguments(family), seed=7)
        [halfway[folder]] = Denoiser(folder).denoise([work], steps=7)
        assert (halfway[folder].step, halfway[folder].finished) == (7, False)
    file = tmp_path / "works.pickle"
    file.write_bytes(pickle.dumps(halfway))

    subprocess.run([sys.executable, "-c", CONTINUE_ELSEWHERE, file], check=True)

    finished = pickle.loads(file.read_bytes())
    for family in FAMILIES:
        folder = checkpoint(family)
        assert_matches(
            Decoder(folder).decode(finished[folder]), stock(folder, arguments(family), 7)
        )


@pytest.mark.parametrize("name", ["sdxl", "flux", "wan"])
def test_half_precision_is_exact_without_batching(name, checkpoint):
    folder, options = checkpoint(name), {"dtype": "bfloat16", "max_batch_size": 1}
    request = arguments(name, num_inference_steps=4)
    works = [Encoder(folder, **options).encode(request, seed) for seed in (0, 1)]
    denoiser = Denoiser(folder, **options)

    works = denoiser.denoise(denoiser.denoise(works, steps=2))

    for seed, work in enumerate(works):
        expected = stock(folder, request, seed, torch.bfloat16)
        np.testing.assert_array_equal(Decoder(folder, **options).decode(work), expected)
