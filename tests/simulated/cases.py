"""The stages on the simulated device. `test_on_the_device.py` gives these their own process."""

import gc
import itertools
import pickle
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch

import stages
from benchmarks.gpu import memory
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.checklist import CHECKLIST, Settings
from benchmarks.gpu.trying import attempt
from dispatch.cluster.placement import HEADROOM
from stages import Decoder, Denoiser, Encoder
from stages.batching import batch_limit
from stages.batching.runner import Runner
from stages.checkpoint import STAGES, Checkpoint
from stages.errors import CheckpointError
from stages.features.graphs import Graphs
from stages.media import made
from stages.model.model import Model
from stages.options import Options
from stages.probe.footprint import find_footprint
from stages.probe.results import DefaultSize, ProbeResults
from stages.probe.warm_up import FULL_SIZE, warm_up
from stages.recipe import Lora, Recipe, WeightedPrompt, digest_of
from stages.runtime import devices
from stages.runtime.faults import poisons_device
from tests.adapting import left_half, picture, stock_with, write_lora
from tests.architectures import controlnet
from tests.families import arguments, assert_matches, stock
from tests.simulated.device import DEVICE, card, waits
from tests.styles import styled

EXACT = {"device": "sim", "dtype": "float32", "batch_tokens": 10**6}
MAIN = [
    "sdxl",
    "flux",
    *(pytest.param(f, marks=pytest.mark.thorough) for f in ("qwen_image", "wan")),
]
MORE = [
    pytest.param(f, marks=pytest.mark.thorough)
    for f in ("ddpm", "sd", "sd3", "z_image", "dit", "svd")
]
OURS = str(Path(stages.__file__).parent)


@pytest.fixture(autouse=True)
def _whole_card():
    total = card.total
    yield
    card.total, card.neighbours, card.lost = total, 0, False


def fused(folder, **options):
    return Runner(Model(Checkpoint.find(folder), STAGES, Options(**EXACT | options)))


def short(family, **changes):
    return arguments(family, num_inference_steps=4, **changes)


def through_the_stages(folder, request, recipe=None, **options):
    """Two samples that go from stage to stage as bytes, pause, and then share their passes."""
    settings = EXACT | options
    encoder, decoder = Encoder(folder, **settings), Decoder(folder, **settings)
    runner = Denoiser(folder, **settings).runner
    works = [encoder.encode(request, seed, recipe) for seed in (0, 1)]
    works[0] = runner.complete(works[:1], steps=1)[0].work()
    works = [run.work() for run in runner.complete(pickle.loads(pickle.dumps(works)))]
    assert runner.batcher.batch_sizes[2]
    return [decoder.decode(work) for work in works]


@pytest.mark.parametrize("family", MAIN + MORE)
def test_a_family_gives_stocks_pixels_split_resumed_and_batched(checkpoint, family):
    folder, request = checkpoint(family), short(family)

    for seed, array in enumerate(through_the_stages(folder, request)):
        assert_matches(array, stock(folder, request, seed))


@pytest.mark.parametrize("family", ["sdxl", "wan"])
def test_the_automatic_dtypes_give_exactly_what_stock_gives_in_them(checkpoint, family):
    folder, request = checkpoint(family), short(family)
    runner = fused(folder, dtype="auto")
    dtypes = {name: getattr(torch, dtype) for name, dtype in runner.model.dtypes.items()}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtypes).to(DEVICE)

    [run] = runner.complete([stages.Work(request, 0)])

    expected = pipeline(**request, generator=torch.Generator().manual_seed(0), output_type="np")[0]
    assert (made.pixels(run.result) == expected).all() and expected.std() > 0.01
    assert dtypes["vae"] == (torch.float32 if family == "wan" else torch.float16)


@pytest.mark.parametrize(
    ("family", "pipeline", "pictures"),
    [
        ("flux", "FluxImg2ImgPipeline", {"image": picture(0), "strength": 0.8}),
        (
            "sdxl",
            "StableDiffusionXLInpaintPipeline",
            {"image": picture(0), "mask_image": left_half(), "strength": 0.8},
        ),
    ],
    ids=["image", "mask"],
)
def test_a_task_gives_stocks_pixels(checkpoint, family, pipeline, pictures):
    folder, request = checkpoint(family), short(family, **pictures)

    for seed, array in enumerate(through_the_stages(folder, request, Recipe(pipeline))):
        assert_matches(array, stock_with(folder, request, seed, pipeline))


@pytest.mark.parametrize("limit", [None, 1], ids=["resident", "streamed"])
def test_an_ip_adapter_a_loha_and_a_long_prompt_stay_on_the_device(checkpoint, tmp_path, limit):
    options, recipe, request, expected = styled(folder := checkpoint("sd"), tmp_path)
    options |= {"memory_limits": dict.fromkeys(STAGES, limit)} if limit else {}
    # Repeating a whole prompt changes nothing.
    twice = WeightedPrompt(WeightedPrompt.of(request["prompt"]).sections * 2)
    recipe, request = replace(recipe, prompts=(twice,)), request | {"prompt": twice.text}

    assert_matches(through_the_stages(folder, request, recipe, **options)[1], expected(1))


def test_a_controlnet_gives_stocks_pixels(checkpoint, tmp_path):
    folder, request, net = checkpoint("sd"), short("sd", image=picture(0)), controlnet("sd")
    net.save_pretrained(tmp_path)
    recipe = Recipe("StableDiffusionControlNetPipeline", controlnets=("edges",))

    arrays = through_the_stages(folder, request, recipe, controlnets=(("edges", str(tmp_path)),))

    assert_matches(arrays[1], stock_with(folder, request, 1, recipe.pipeline, controlnet=net))


@pytest.mark.parametrize(
    ("family", "components"),
    [("sdxl", ["unet", "text_encoder"]), ("flux", ["transformer"])],
)
def test_a_lora_gives_stocks_pixels(checkpoint, tmp_path, family, components):
    folder, request = checkpoint(family), short(family)
    file = write_lora(folder, tmp_path / "a.safetensors", components)
    recipe = Recipe(loras=(Lora("a", file, digest_of(file), 0.7),))

    arrays = through_the_stages(folder, request, recipe)

    assert_matches(arrays[1], stock_with(folder, request, 1, loras=[(file, 0.7, {})]))


def waits_in_steps(runner, works):
    """Those of the passes after each sample's second step, which also come to no end."""
    runs = [runner.start(work) for work in works]
    while min(run.step for run in runs) < 2:
        runner.advance()
    waits.clear()
    while min(run.step for run in runs) < 5:
        runner.advance()
    seen = dict(waits)
    for run in runs:
        runner.drop(run)
    return seen


@pytest.mark.parametrize("family", MAIN + MORE)
def test_no_step_waits_for_the_device_where_stock_does_not(checkpoint, family):
    folder, request = checkpoint(family), arguments(family, num_inference_steps=7)
    runner = fused(folder)
    waits.clear()
    stock(folder, request, 0, device="sim")
    stocks = set(waits)

    for samples in (1, 2):
        seen = waits_in_steps(runner, [stages.Work(request, seed) for seed in range(samples)])

        assert not [place for place in seen if place[0].startswith(OURS) or place not in stocks]
    assert runner.batcher.batch_sizes[2]


def test_the_device_notes_a_wait_and_refuses_the_hosts_tensors():
    tensor = torch.ones(3, device=DEVICE)
    waits.clear()

    tensor.sum().item(), tensor.cpu(), bool(tensor[0])

    assert [(file, count) for (file, _), count in waits.items()] == [(__file__, 3)]
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(3)


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_graphs_give_stocks_pixels_alone_in_a_batch_and_beside_a_lora(checkpoint, tmp_path, family):
    folder, request = checkpoint(family), arguments(family, num_inference_steps=8)
    file = write_lora(
        folder, tmp_path / "a.safetensors", ["unet" if family == "sd" else "transformer"]
    )
    adapted = stages.Work(request, 0, recipe=Recipe(loras=(Lora("a", file, digest_of(file)),)))
    runner = fused(folder, cuda_graphs=True)

    runs = runner.complete([stages.Work(request, 0)])
    runs += runner.complete([stages.Work(request, seed) for seed in (1, 2)])
    replays = runner.model.graphs.replays
    with_lora, _ = runner.complete([adapted, stages.Work(request, 3)])

    assert replays >= 6
    for seed, run in enumerate(runs):
        assert_matches(made.pixels(run.result), stock(folder, request, seed))
    expected = stock_with(folder, request, 0, loras=[(file, 1, {})])
    assert_matches(made.pixels(with_lora.result), expected)


@pytest.mark.parametrize("fault", ["waits", "counts its calls", "is bound by the device"])
def test_a_call_that_a_graph_would_not_suit_runs_plainly(monkeypatch, caplog, fault):
    graphs, calls, clock = Graphs(DEVICE), itertools.count(), itertools.count()
    if fault == "is bound by the device":
        monkeypatch.setattr("time.perf_counter", lambda: next(clock))
    else:
        monkeypatch.setattr("stages.features.graphs.LAUNCH_SHARE", 0)

    def function(x):
        return x * x.sum().item() if fault == "waits" else x + next(calls) * ("counts" in fault)

    outputs = [
        graphs.run("", function, ([torch.full([2], n + 1.0).to(DEVICE)], {})) for n in range(8)
    ]

    last = {"waits": 8 * 16, "counts its calls": 8 + 8}.get(fault, 8)
    assert graphs.replays == 0 and outputs[-1].tolist() == [last, last]
    assert ("without a CUDA graph" in caplog.text) == ("device" not in fault)


def test_with_pinned_copies_no_hand_off_waits_and_the_bytes_come_later(checkpoint):
    folder, request = checkpoint("flux"), short("flux")
    runner = Denoiser(folder, **EXACT, pinned_copies=True).runner
    work = Encoder(folder, **EXACT).encode(request, 0)
    waits.clear()

    halfway = runner.complete([work], steps=2)[0].work(pinned=True)
    early = pickle.dumps(halfway)
    (event := card.Event()).record()
    event.synchronize()
    [run] = runner.complete([halfway])

    assert not [place for place in waits if place[0].endswith("packing.py")]
    assert early != pickle.dumps(halfway)
    assert_matches(Decoder(folder, **EXACT).decode(run.work()), stock(folder, request, 0))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["graphs", "pinned", "attention"])
def test_the_gpu_benchmark_tries_each_feature_that_is_off_by_default(tmp_path, name):
    [check] = [replace(check, model="flux.1") for check in CHECKLIST if check.name == name]
    bench = Bench(Settings(tmp_path, "sim", tiny=True, steps=2, batch=2))

    assert (row := attempt(check, bench))["outcome"] == "passed", row


def peak_of(action):
    """Beyond what is allocated before."""
    gc.collect()
    card.reset_peak_memory_stats()
    before = card.allocated
    action()
    return card.peak - before


@pytest.fixture
def flux(checkpoint):
    """A denoiser, eight samples for it, and what one of them takes."""
    folder, request = checkpoint("flux"), short("flux", width=64, height=64)
    encoder, runner = Encoder(folder, **EXACT), Denoiser(folder, **EXACT).runner
    works = [encoder.encode(request, seed) for seed in range(8)]
    runner.complete(works[:2], steps=1)
    return runner, works, peak_of(lambda: runner.complete(works[:1]))


def test_a_batch_that_does_not_fit_is_halved_until_the_room_is_back(checkpoint, flux, monkeypatch):
    monkeypatch.setattr(batch_limit, "MOST_PATIENCE", 8)
    (runner, works, each), folder = flux, checkpoint("flux")
    card.neighbours = card.total - card.allocated - 5 * each
    runner.batcher.batch_sizes.clear()

    runs = runner.complete(works)

    assert 1 < max(runner.batcher.batch_sizes) < 8 and runner.batcher.batch_tokens < 10**6
    card.neighbours = 0
    array = Decoder(folder, **EXACT).decode(runs[7].work())
    assert_matches(array, stock(folder, works[7].arguments, 7))
    for _ in range(3):
        runner.complete(works)
    assert runner.batcher.batch_sizes[8]


def test_a_lone_sample_outlasts_a_neighbours_peak(flux, monkeypatch):
    runner, works, each = flux
    run = runner.start(works[0])
    card.neighbours = card.total - card.allocated - each / 10
    # The peak passes only once this process is waiting for that.
    monkeypatch.setattr(devices.time, "sleep", lambda _: setattr(card, "neighbours", 0))

    while runner.waiting:
        runner.advance()

    assert card.neighbours == 0 and run.error is None and run.step == 4


def test_a_sample_that_can_never_fit_fails_alone_and_leaves_nothing_behind(checkpoint, flux):
    runner, works, each = flux
    huge = replace(works[0], arguments=short("flux", width=256, height=256))
    card.total, before = card.allocated + 4 * each, card.allocated

    runs = [runner.start(work) for work in (huge, works[1])]
    while runner.waiting:
        runner.advance()

    assert isinstance(runs[0].error, torch.OutOfMemoryError) and runs[1].error is None
    del runs
    gc.collect()
    assert card.allocated <= before


def test_a_decode_that_does_not_fit_is_tiled_and_says_so(checkpoint, flux):
    runner, works, _ = flux
    work, decoder = (
        runner.complete(works[:1])[0].work(),
        Decoder(checkpoint("flux"), **EXACT).runner,
    )
    whole = peak_of(lambda: decoder.complete([work]))
    card.total = card.allocated + 0.6 * whole

    [run] = decoder.complete([work])

    assert made.pixels(run.result).shape == (1, 64, 64, 3) and "tiles" in run.warnings[0]


def test_whether_the_device_is_lost_is_found_by_trying():
    error = RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
    assert not poisons_device(error)

    card.lost = True

    assert poisons_device(error)


@pytest.mark.parametrize("family", MAIN)
def test_the_footprint_from_the_configs_is_what_the_device_then_holds(checkpoint, family):
    folder, size = checkpoint(family), DefaultSize(160, 160, 9)
    options = Options(**EXACT)
    footprint = find_footprint(Checkpoint.find(folder), options, size)
    sizes = {"width": 160, "height": 160} | ({"num_frames": 9} if family == "wan" else {})
    request = {"prompt": "a red circle on a blue background", "num_inference_steps": 2, **sizes}
    work, runner = Encoder(folder, **EXACT).encode(request, 0), Denoiser(folder, **EXACT).runner
    decoder, runs = Decoder(folder, **EXACT), []

    held = {
        "denoiser": peak_of(lambda: runs.extend(runner.complete([work]))),
        "decoder": peak_of(lambda: decoder.decode(runs[0].work())),
    }

    # The estimate also allows for cuDNN's workspace, which this device does not take.
    for stage, peak in held.items():
        assert peak / HEADROOM < footprint.activations[stage] < 2 * peak, stage


def test_warming_up_rehearses_the_default_size_and_then_gives_its_memory_back(checkpoint):
    runner, size = fused(checkpoint("sd")), DefaultSize(128, 96)

    works, probe_results = warm_up(runner, {}, ProbeResults(), False, size)

    assert works[FULL_SIZE].arguments["width"] == 128 and card.reserved < card.peak
    [run] = runner.complete([works[FULL_SIZE]])
    assert made.pixels(run.result).shape == (1, 96, 128, 3)
    card.total = card.allocated + 1.2 * peak_of(lambda: warm_up(runner, {}, probe_results, False))
    with pytest.raises(CheckpointError, match="no room for a request of the default size"):
        warm_up(runner, {}, probe_results, False, DefaultSize(256, 256))


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["flux.1", "wan-2.2"])
def test_the_gpu_benchmark_finds_a_stage_that_outgrows_its_room(tmp_path, monkeypatch, model):
    [check] = [check for check in CHECKLIST if (check.name, check.model) == ("footprint", model)]
    bench = Bench(Settings(tmp_path, "sim", tiny=True))
    monkeypatch.setattr(memory, "CONTEXT_BYTES", 1e5)
    assert attempt(check, bench)["outcome"] == "passed", bench.figures

    monkeypatch.setattr(memory, "HEADROOM", 0.3)

    assert "the decoder takes more" in attempt(check, bench)["why"]
