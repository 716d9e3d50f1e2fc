"""Weights that stream on a CPU, where the device is resident memory and the host is the files."""

import pickle
import shutil

import diffusers
import numpy as np
import psutil
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import STAGES
from stages.checkpoint.blocks import find_blocks
from stages.features.offloading import host
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import picture, stock_with, write_lora
from tests.architectures import controlnet
from tests.families import arguments, assert_matches, stock
from tests.offloading import limits, size_of
from tests.styles import styled

TINY = dict.fromkeys(STAGES, 1)
"""With these limits, no more than the window is ever resident."""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def streamed(folder, request, recipes, memory_limits=TINY, **options):
    """One sample is paused and resumed, and then they all share their passes."""
    options |= {"memory_limits": memory_limits, "batch_tokens": 10**6}
    encoder, denoiser, decoder = (
        stage(folder, **options) for stage in (Encoder, Denoiser, Decoder)
    )
    works = [encoder.encode(request, seed, recipe) for seed, recipe in enumerate(recipes)]
    works[:1] = pickle.loads(pickle.dumps(denoiser.denoise(works[:1], steps=2)))
    arrays = [decoder.decode(work) for work in denoiser.denoise(works)]
    assert denoiser.runner.model.placer.offloader.streams
    return arrays, denoiser


def resident_of(path_part):
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(each.rss for each in maps if path_part in each.path)


@pytest.mark.parametrize("family", ["sdxl", "flux", "qwen_image", "wan22"])
def test_a_family_gives_stocks_pixels_resumed_and_batched(checkpoint, family):
    folder, request = checkpoint(family), arguments(family, num_inference_steps=8)

    arrays, denoiser = streamed(folder, request, [None, None])

    assert denoiser.runner.batcher.batch_sizes[2]
    for seed, array in enumerate(arrays):
        assert_matches(array, stock(folder, request, seed))


@pytest.mark.thorough
@pytest.mark.parametrize("stored", [torch.float32, torch.float16], ids=["as stored", "widened"])
def test_the_mapped_pages_stay_within_the_limit_at_every_block(checkpoint, tmp_path, stored):
    folder, request = tmp_path / "model", arguments("flux", num_inference_steps=3)
    shutil.copytree(checkpoint("deep_flux"), folder, ignore=shutil.ignore_patterns("transformer"))
    original = checkpoint("deep_flux") / "transformer"
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(original, dtype=stored)
    transformer.save_pretrained(folder / "transformer")
    work, limit = Encoder(folder).encode(request, 0), limits(folder)["denoiser"]
    runner, seen = Denoiser(folder, memory_limits=limits(folder)).runner, []
    home = str(folder / "transformer" if stored == torch.float32 else tmp_path / "cache")
    for block in runner.model.interceptors.modules["transformer"].single_transformer_blocks[::3]:
        block.register_forward_hook(lambda *_: seen.append(resident_of(home)))

    done = runner.complete([work])[0].work()

    # Each stretch of a block's tensors is rounded out to whole pages.
    assert 0.7 * limit < max(seen) < 1.05 * limit
    assert_matches(Decoder(folder).decode(done), stock(folder, request, 0))


def test_different_loras_share_a_pass_and_reach_the_encoder(checkpoint, tmp_path):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=4)
    components = [["transformer"], ["transformer"], ["transformer", "text_encoder"]]
    files = [
        write_lora(folder, tmp_path / f"{n}.safetensors", components[n], seed=n) for n in range(3)
    ]
    recipes = [Recipe(loras=(Lora("a", file, digest_of(file), 0.7),)) for file in files]

    arrays, denoiser = streamed(folder, request, recipes)

    assert max(denoiser.runner.batcher.batch_sizes) > 1
    for seed, (array, file) in enumerate(zip(arrays, files, strict=True)):
        assert_matches(array, stock_with(folder, request, seed, loras=[(file, 0.7, {})]))


def test_an_ip_adapter_and_a_loha_work_on_weights_that_stream(checkpoint, tmp_path):
    options, recipe, request, expected = styled(checkpoint("sd"), tmp_path)

    [array], _ = streamed(checkpoint("sd"), request, [recipe], **options)

    assert_matches(array, expected(0))


def test_a_controlnet_streams_within_the_same_limit(checkpoint, tmp_path):
    folder, net = checkpoint("sd"), controlnet("sd")
    request = arguments("sd", image=picture(0), num_inference_steps=4)
    net.save_pretrained(tmp_path / "net")
    recipe = Recipe("StableDiffusionControlNetPipeline", controlnets=("edges",))
    nets = (("edges", str(tmp_path / "net")),)

    [array], denoiser = streamed(folder, request, [recipe], limits(folder, 0.8), controlnets=nets)

    assert_matches(array, stock_with(folder, request, 0, recipe.pipeline, controlnet=net))
    offloader = denoiser.runner.model.placer.offloader
    assert 0 < offloader.resident_bytes_of("controlnet_0") < offloader.resident_bytes
    assert offloader.resident_bytes <= 0.8 * size_of(folder)


@pytest.mark.parametrize("cache", ["first_block:0.5", "taylorseer:3"])
def test_a_step_cache_skips_the_same_steps(checkpoint, cache):
    folder, request = checkpoint("flux"), arguments("flux")
    [work] = Denoiser(folder, step_cache=cache).denoise([Encoder(folder).encode(request, 0)])
    expected = Decoder(folder).decode(work)

    [array], _ = streamed(folder, request, [None], step_cache=cache)

    assert np.abs(array - expected).max() < np.abs(stock(folder, request, 0) - expected).max() / 20


@pytest.mark.thorough
def test_compiled_blocks_take_their_weights_from_the_stream(checkpoint, tmp_path):
    folder, request = checkpoint("deep_flux"), arguments("flux", num_inference_steps=4)
    options = {"compile": True, "compile_dir": tmp_path, "memory_limits": limits(folder)}
    denoiser, work = Denoiser(folder, **options), Encoder(folder).encode(request, 0)
    model = denoiser.runner.model
    denoiser.denoise([work])
    model.compiler.wait()
    before = model.placer.offloader.fetched_bytes

    [done] = denoiser.denoise([work])

    assert model.compiler.compiled_calls >= 3 * 17
    assert model.placer.offloader.fetched_bytes - before > 4 * 0.6 * size_of(folder)
    assert_matches(Decoder(folder).decode(done), stock(folder, request, 0))


def test_a_cache_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file")

    with pytest.raises(host.CheckpointError, match=r"cannot keep weights in .*XDG_CACHE_HOME"):
        host.HostStore(torch.device("cpu")).keep(torch.ones(4))


def test_a_block_is_divided_only_if_it_is_large_and_a_layer_never():
    sizes = {"table": 500, "huge.a": 60, "huge.b": 60}
    sizes |= {f"blocks.{number}.{half}": 20 for number in range(20) for half in "ab"}

    blocks = find_blocks(sizes)

    assert blocks[:4] == [["table"], ["huge.a"], ["huge.b"], ["blocks.0.a", "blocks.0.b"]]
    assert len(blocks) == 23
