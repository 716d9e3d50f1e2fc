"""Blocks are compiled for real, once, into a folder that the later tests read."""

import json
import math
import random
import shutil
import subprocess
from unittest import mock

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness.faults import until
from stages import Decoder, Denoiser, Encoder
from stages.features.compiling import blocks, convolutions
from stages.features.compiling.builder import Builder
from stages.features.compiling.cache import CompiledCache
from stages.features.compiling.requests import CannotCompile, Skeleton
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import stock_with, write_lora
from tests.architectures.promptless import plain_unet
from tests.families import arguments, assert_matches, stock
from tests.serving import FUSED, serving
from tests.stages.batching.test_batching import assert_all_match, denoise

PLAIN = arguments("pag", pag_scale=0.0)


@pytest.fixture(scope="module", autouse=True)
def _only_blocks():
    """Whole networks take minutes to compile, so no size is hot unless a test says so."""
    with mock.patch.object(blocks, "HOT_CALLS", math.inf):
        yield


def compiling(folder, kernels):
    denoiser = Denoiser(folder, compile=True, compile_dir=kernels, batch_tokens=10**6)
    return denoiser, denoiser.runner.model.compiler


@pytest.fixture(scope="module")
def kernels(checkpoint, tmp_path_factory):
    folder, kernels = checkpoint("pag"), tmp_path_factory.mktemp("kernels")
    denoiser, compiler = compiling(folder, kernels)
    # Whoever holds the lock is compiling, for as long as they like.
    with CompiledCache.for_device(torch.device("cpu"), kernels).locked():
        assert_all_match(folder, [PLAIN], denoise(folder, [PLAIN], denoiser))
        assert compiler.busy and not compiler.compiled_calls
    compiler.wait()
    assert compiler.error is None
    return kernels


def settle(denoiser, folder, requests):
    denoise(folder, requests, denoiser)
    denoiser.runner.model.compiler.wait()


@pytest.mark.thorough
def test_one_kernel_from_disk_serves_new_sizes_and_batches(checkpoint, kernels, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    folder, requests = checkpoint("pag"), [{**PLAIN, "width": 48}] * 3 + [{**PLAIN, "height": 80}]
    denoiser, compiler = compiling(folder, kernels)
    settle(denoiser, folder, requests)
    before = compiler.compiled_calls

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert compiler.compiled_calls > before + 100 and compiler.error is None
    assert len(list(kernels.glob("*/*.pt2"))) == 1


@pytest.mark.thorough
def test_a_block_whose_attention_the_pipeline_swapped_runs_as_it_is(checkpoint, kernels):
    folder, requests = checkpoint("pag"), [arguments("pag", pag_scale=5.0), PLAIN]
    denoiser, compiler = compiling(folder, kernels)
    settle(denoiser, folder, requests)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert compiler.compiled_calls and compiler.error is None


@pytest.mark.thorough
def test_a_block_is_used_while_another_worker_goes_on_compiling(checkpoint, kernels, tmp_path):
    folder = checkpoint("pag")
    denoiser, compiler = compiling(folder, tmp_path)

    with CompiledCache.for_device(torch.device("cpu"), tmp_path).locked():
        denoise(folder, [PLAIN], denoiser)
        assert compiler.busy
        shutil.copytree(kernels, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["lock"])
        until(lambda: not compiler.busy)
        assert_all_match(folder, [PLAIN], denoise(folder, [PLAIN], denoiser))

    assert compiler.compiled_calls and compiler.error is None


@pytest.mark.thorough
def test_one_compiled_block_serves_every_lora_and_mixes_them(
    checkpoint, kernels, tmp_path, monkeypatch
):
    folder = checkpoint("pag")
    denoiser, compiler = compiling(folder, shutil.copytree(kernels, tmp_path / "kernels"))
    files = [write_lora(folder, tmp_path / f"{r}.safetensors", ["unet"], r, r) for r in (4, 1, 10)]
    keys = {key: weight for key, weight in load_file(files[1]).items() if "to_k" in key}
    save_file(keys, files[1])
    first, *others = (Recipe(loras=(Lora("a", file, digest_of(file)),)) for file in files)
    encoder, decoder = Encoder(folder), Decoder(folder)
    denoiser.denoise([encoder.encode(PLAIN, 0, first)])
    compiler.wait()
    monkeypatch.setattr(subprocess, "Popen", None)
    works = [encoder.encode(PLAIN, 0, recipe) for recipe in (*others, Recipe())]
    denoiser.denoise(works, steps=1)
    compiler.wait()
    before = compiler.compiled_calls

    *adapted, plain = map(decoder.decode, denoiser.denoise(works))

    for array, file in zip(adapted, files[1:], strict=True):
        assert_matches(array, stock_with(folder, PLAIN, 0, loras=[(file, 1, {})]))
    assert_matches(plain, stock(folder, PLAIN, 0))
    assert compiler.compiled_calls > before + 30 and compiler.error is None


@pytest.mark.thorough
def test_a_kernel_that_is_slightly_wrong_is_never_used(checkpoint, kernels, monkeypatch):
    load = Builder._load

    def load_wrong(*args):
        kernel = load(*args)
        return lambda inputs: [output * 1.01 for output in kernel(inputs)]

    monkeypatch.setattr(Builder, "_load", load_wrong)
    folder = checkpoint("pag")
    denoiser, compiler = compiling(folder, kernels)
    settle(denoiser, folder, [PLAIN])

    assert_all_match(folder, [PLAIN], denoise(folder, [PLAIN], denoiser))
    assert (compiler.compiled_calls, compiler.error) == (0, "its kernel gives another result")


def test_when_the_compiler_dies_requests_run_uncompiled(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    folder = checkpoint("pag")
    denoiser, compiler = compiling(folder, tmp_path)
    settle(denoiser, folder, [PLAIN])

    assert_all_match(folder, [PLAIN], denoise(folder, [PLAIN], denoiser))
    assert compiler.error == "the compiler exited with status 1"


def test_a_block_with_a_tensor_that_is_no_weight_is_not_compiled():
    block = torch.nn.Linear(2, 2)
    assert Skeleton.of(block) == Skeleton.of(torch.nn.Linear(2, 2))
    block.table = torch.ones(2)

    with pytest.raises(CannotCompile, match="not plain weights"):
        Skeleton.of(block)


@pytest.mark.thorough
def test_a_server_shows_its_compiled_calls_and_logs_its_hand_outs(checkpoint, kernels, tmp_path):
    folder, timeline = checkpoint("pag"), tmp_path / "timeline.jsonl"
    flags = ["--compile", "--compile-dir", kernels, "--dispatch-policy", "least-work"]
    fields = {**arguments("pag"), "pipeline_args": {"pag_scale": 0.0}}

    with serving("--model", folder, *FUSED, *flags, "--timeline-file", timeline) as client:
        # No request waits for a kernel, so the first ones may be over before it is loaded.
        worker = until(
            lambda: client.generate(**fields) and (w := client.workers()[0])["compiled_calls"] and w
        )
        job = client.generate(**fields, n=2, request_id="logged")
        client.assert_stock(job["outputs"][1], folder, PLAIN)

    assert worker["compile_error"] is None
    spans = [json.loads(line) for line in timeline.read_text().splitlines()]
    assert sorted((s["worker"], s["job"], s["samples"]) for s in spans[-2:]) == [
        ("denoiser-0", "logged", [0]),
        ("denoiser-0", "logged", [1]),
    ]


def test_an_encoder_compiles_nothing(checkpoint):
    assert Encoder(checkpoint("pag"), compile=True).runner.model.compiler is None


@pytest.mark.thorough
def test_a_denoiser_without_repeated_blocks_is_compiled_whole_once_for_all_servers(
    tmp_path, monkeypatch
):
    torch.manual_seed(0)
    unet, folder = plain_unet(block_out_channels=(32, 32)), tmp_path / "model"
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(beta_end=0.004)).save_pretrained(folder)
    kernels, requests = tmp_path / "kernels", [arguments("ddpm")] * 3
    denoiser, compiler = compiling(folder, kernels)
    settle(denoiser, folder, requests)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert compiler.compiled_calls >= 22 and compiler.error is None
    assert list(kernels.glob("*/winograd.so"))

    # A server has a heartbeat's hooks inside the model, and finds the same kernels.
    kinds = set(kernels.glob("*/*"))
    with serving("--model", folder, *FUSED, "--compile", "--compile-dir", kernels) as client:
        until(lambda: client.generate(**requests[0]) and client.workers()[0]["compiled_calls"])
        client.assert_stock(client.generate(**requests[0])["outputs"][0], folder, requests[0])
    assert set(kernels.glob("*/*")) == kinds


@pytest.mark.thorough
def test_a_unet_and_its_vae_are_compiled_whole_at_a_size_that_recurs(
    checkpoint, kernels, tmp_path, monkeypatch
):
    folder, own = checkpoint("pag"), shutil.copytree(kernels, tmp_path / "kernels")
    (denoiser, compiler), decoder = (
        compiling(folder, own),
        Decoder(folder, compile=True, compile_dir=own),
    )
    settle(denoiser, folder, [PLAIN])
    monkeypatch.setattr(blocks, "HOT_CALLS", 4)
    work = Encoder(folder).encode(PLAIN, 0)
    for _ in range(2):
        [finished] = denoiser.denoise([work])
        for _ in range(4):
            decoder.decode(finished)
        compiler.wait()
        decoder.runner.model.compiler.wait()
    before = compiler.compiled_calls

    assert_matches(decoder.decode(denoiser.denoise([work])[0]), stock(folder, PLAIN, 0))
    assert compiler.compiled_calls == before + PLAIN["num_inference_steps"] and not compiler.error
    assert decoder.runner.model.compiler.compiled_calls


@pytest.fixture(scope="module")
def winograd(tmp_path_factory):
    convolutions.build_library(file := tmp_path_factory.mktemp("winograd") / "library.so")
    convolutions.load_library(file)


@pytest.mark.usefixtures("winograd")
@pytest.mark.parametrize("seed", range(12))
def test_a_rewritten_convolution_is_the_plain_one_at_any_size(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    channels, outputs, side = rng.choice([32, 96]), rng.choice([32, 64]), 1 if seed < 2 else 3
    shapes = (rng.randint(1, 5), channels, rng.randint(8, 37), rng.randint(8, 37))
    x, weight, bias = (
        torch.randn(shape, generator=generator)
        for shape in (shapes, (outputs, channels, side, side), (outputs,))
    )

    y = convolutions.conv2d(x, weight, bias, padding=[side // 2] * 2)

    expected = torch.nn.functional.conv2d(x, weight, bias, padding=side // 2)
    assert (y - expected).abs().max() < 1e-4 * expected.std()
