"""Offloading and spreading on the simulated device, in the process of `cases.py`."""

import gc

import diffusers
import pytest
import torch

import stages
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.checklist import CHECKLIST, Settings
from benchmarks.gpu.trying import attempt
from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import STAGES
from stages.features.offloading import pages
from stages.media import made
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import picture, stock_with, write_lora
from tests.architectures import controlnet
from tests.families import assert_matches, stock
from tests.offloading import limits, size_of
from tests.simulated.cases import EXACT, OURS, fused, short, through_the_stages
from tests.simulated.device import DEVICE, card, waits


@pytest.fixture(autouse=True)
def _empty_cards():
    gc.collect()
    totals = card.total, card.second.total
    yield
    card.total, card.second.total = totals


def peak_of(action):
    """Also counts what the action leaves on the card."""
    gc.collect()
    before = card.peak = card.allocated
    return action(), card.peak - before


@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "from the files"])
def test_the_peak_stays_within_the_limit_and_no_step_waits(checkpoint, monkeypatch, pinned):
    folder, request = checkpoint("deep_flux"), short("flux")
    monkeypatch.setattr(pages, "host_memory", lambda: (1e12 * pinned, 1e12))
    work, size = Encoder(folder, **EXACT).encode(request, 0), size_of(folder)

    def denoise(**options):
        runner = Denoiser(folder, **EXACT, **options).runner
        return runner, runner.complete([work])[0].work()

    activations = peak_of(denoise)[1] - size
    waits.clear()
    (runner, done), peak = peak_of(lambda: denoise(memory_limits=limits(folder)))

    assert 0.3 * size < peak <= 0.4 * size + activations and activations < 0.2 * size
    assert_matches(Decoder(folder, **EXACT).decode(done), stock(folder, request, 0))
    assert not [file for file, _ in waits if file.startswith(f"{OURS}/features")]
    home = next(runner.model.adapters._bare["transformer"].parameters())
    assert runner.model.placer.offloader.host.is_pinned(home) == pinned


def test_copies_are_issued_ahead_and_only_what_does_not_fit_is_copied(checkpoint):
    folder, size = checkpoint("deep_flux"), size_of(checkpoint("deep_flux"))
    runner = fused(folder, memory_limits=limits(folder, 0.7))
    offloader, run = runner.model.placer.offloader, runner.start(stages.Work(short("flux"), 0))
    runner.advance(), runner.advance()
    before, card.leads = offloader.fetched_bytes, []

    runner.advance()

    # That is most of a block's kernels.
    assert len(card.leads) >= 5 and min(card.leads) > 50
    assert 0.2 * size < offloader.fetched_bytes - before < 0.5 * size
    runner.drop(run)


@pytest.mark.thorough
def test_an_idle_denoiser_gives_way_to_the_busy_one(checkpoint):
    folder, request = checkpoint("wan22"), short("wan22") | {"num_inference_steps": 10}
    size = size_of(folder)
    runner = fused(folder, memory_limits=limits(folder, 1.3))
    offloader = runner.model.placer.offloader

    [early] = runner.complete([stages.Work(request, 0)], steps=2)
    assert offloader.resident_bytes_of("transformer") == size
    [late] = runner.complete([early.work()], steps=6)
    before = offloader.fetched_bytes
    [later] = runner.complete([late.work()], steps=1)

    assert offloader.resident_bytes_of("transformer_2") == size
    assert offloader.fetched_bytes == before and offloader.resident_bytes <= 1.3 * size
    [run] = runner.complete([later.work()])
    assert_matches(made.pixels(run.result), stock(folder, request, 0))


def test_weights_give_way_when_a_request_needs_more_room_than_was_planned(checkpoint):
    folder, request = checkpoint("deep_flux"), short("flux", width=64, height=64)
    work, size = Encoder(folder, **EXACT).encode(request, 0), size_of(folder)
    runner = Denoiser(folder, **EXACT, memory_limits=limits(folder, 1)).runner
    card.total = card.allocated + size

    done = runner.complete([work])[0].work()

    assert 0.2 * size < runner.model.placer.resident_bytes < size
    card.total = 1e12
    assert_matches(Decoder(folder, **EXACT).decode(done), stock(folder, request, 0))


@pytest.mark.thorough
def test_loras_and_a_controlnet_work_on_weights_that_stream(checkpoint, tmp_path):
    folder, request, net = checkpoint("sd"), short("sd", image=picture(0)), controlnet("sd")
    net.save_pretrained(tmp_path / "net")
    file = write_lora(folder, tmp_path / "a.safetensors", ["unet", "text_encoder"])
    loras, name = (Lora("a", file, digest_of(file), 0.7),), "StableDiffusionControlNetPipeline"
    options = {"controlnets": (("edges", str(tmp_path / "net")),), "memory_limits": limits(folder)}

    recipe = Recipe(name, controlnets=("edges",), loras=loras)
    arrays = through_the_stages(folder, request, recipe, **options)

    expected = stock_with(folder, request, 1, name, [(file, 0.7, {})], controlnet=net)
    assert_matches(arrays[1], expected)


@pytest.mark.thorough
def test_a_vae_that_its_pipeline_casts_gives_exactly_stocks_pixels_each_time(checkpoint):
    folder, request = checkpoint("sdxl"), short("sdxl")
    runner = fused(folder, dtype="auto", memory_limits=dict.fromkeys(STAGES, 20_000))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float16).to(DEVICE)
    assert pipeline.vae.config.force_upcast

    runs = [runner.complete([stages.Work(request, 0)])[0] for _ in range(2)]

    expected = pipeline(**request, generator=torch.Generator().manual_seed(0), output_type="np")[0]
    assert all((made.pixels(run.result) == expected).all() for run in runs)


@pytest.mark.parametrize("card_share", [0.8, 0.45], ids=["resident", "also streamed"])
def test_two_cards_serve_a_denoiser_that_fits_neither(checkpoint, tmp_path, card_share):
    folder, request, size = checkpoint("deep_flux"), short("flux"), size_of(checkpoint("deep_flux"))
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"], rank=1)
    recipe = Recipe(loras=(Lora("a", file, digest_of(file), 0.7),))
    works = [Encoder(folder, **EXACT).encode(request, 0, each) for each in (None, recipe)]
    gc.collect()
    card.total, card.second.total = card.allocated + card_share * size, card_share * size
    with pytest.raises(torch.OutOfMemoryError):
        Denoiser(folder, **EXACT)
    gc.collect()
    options = {"memory_limits": limits(folder, 0.25)} if card_share < 0.5 else {}

    runner = Denoiser(folder, **EXACT, gpus_per_denoiser=2, **options).runner
    plain, adapted = (runner.complete([work])[0].work() for work in works)

    assert card.second.allocated > 0.2 * size
    card.total = 1e12
    decoder = Decoder(folder, **EXACT)
    assert_matches(decoder.decode(plain), stock(folder, request, 0))
    assert_matches(decoder.decode(adapted), stock_with(folder, request, 0, loras=[(file, 0.7, {})]))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["offload", "spread", "parallel"])
def test_the_checks_of_a_card_pass(tmp_path, name):
    [check] = [check for check in CHECKLIST if check.name == name]

    outcome = attempt(check, Bench(Settings(tmp_path, "sim", tiny=True, steps=2)))

    assert outcome["outcome"] == "passed", outcome
