"""What the cut does with pipelines and requests that are out of the ordinary."""

import gc
import pickle
import subprocess
import sys
import weakref
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from stages import CannotSplit, Decoder, Denoiser, Encoder, Work
from stages.batching.runner import Runner
from stages.checkpoint import STAGES, Checkpoint
from stages.model.model import Model
from stages.options import Options
from stages.probe.interface import find_interface
from stages.runtime.packing import pack, unpack
from tests.adapting import picture
from tests.families import FAMILIES, arguments, assert_matches, stock, stock_pipeline

REQUEST = {"prompt": "a photo of a cat"}
TRUSTED = {"trust_remote_code": True}


def through_the_stages(folder, denoiser):
    works = [Encoder(folder, **TRUSTED).encode(REQUEST, seed) for seed in (0, 1)]
    works = denoiser.denoise(denoiser.denoise(works, steps=7))
    return [Decoder(folder, **TRUSTED).decode(work) for work in works]


@pytest.mark.parametrize(
    ("oddity", "resumes", "interleaves"),
    [
        ("plain", True, True),
        ("calls_part_of_an_encoder", True, True),
        ("moves_an_encoder", True, True),
        ("keeps_a_function", True, True),
        ("steps_twice", True, True),
        ("two_schedulers", True, True),
        ("piece_by_piece", True, True),
        ("keeps_a_cache", True, True),
        ("writes_into_its_input", False, True),
        ("momentum", False, True),
        ("shared_state", True, False),
    ],
)
def test_what_a_pipeline_cannot_do_is_found_and_avoided(checkpoint, oddity, resumes, interleaves):
    folder = checkpoint(oddity)
    denoiser = Denoiser(folder, batch_tokens=10**6, **TRUSTED)

    arrays = through_the_stages(folder, denoiser)

    assert (denoiser.abilities.why_not_resume is None) == resumes
    assert (denoiser.abilities.why_not_interleave is None) == interleaves
    for seed, array in enumerate(arrays):
        assert_matches(array, stock(folder, REQUEST, seed))


@pytest.mark.parametrize(
    ("oddity", "reason"),
    [
        ("averages_its_steps", "skipping to its last step changes the result"),
        ("encodes_in_the_loop", "calls text_encoder after denoising has begun"),
        ("decodes_in_the_loop", "calls unet again after decoding has begun"),
        ("borrows_a_layer", "uses another stage's weights"),
    ],
)
def test_a_pipeline_that_cannot_be_cut_says_why_and_still_runs_whole(checkpoint, oddity, reason):
    folder = checkpoint(oddity)
    with pytest.raises(CannotSplit, match=reason):
        through_the_stages(folder, Denoiser(folder, **TRUSTED))

    whole = Runner(Model(Checkpoint.find(folder, **TRUSTED), STAGES, Options()), whole=True)
    [run] = whole.complete([Work(REQUEST, 4)])
    assert_matches(run.result[0], stock(folder, REQUEST, 4))


def test_a_sample_continues_in_its_second_loop_and_counts_steps_and_not_schedulers(checkpoint):
    for oddity, pause, steps in ("piece_by_piece", 14, 17), ("two_schedulers", 11, 12):
        folder = checkpoint(oddity)
        runner = Denoiser(folder, **TRUSTED).runner
        [run] = runner.complete([Encoder(folder, **TRUSTED).encode(REQUEST, 0)], steps=pause)

        [run] = runner.complete([run.work()])

        assert run.step == steps
        assert_matches(Decoder(folder, **TRUSTED).decode(run.work()), stock(folder, REQUEST, 0))


def test_a_key_value_cache_that_the_first_step_returns_travels_with_the_cursor(
    checkpoint, tmp_path
):
    components = stock_pipeline(checkpoint("flux2")).components
    diffusers.Flux2KleinKVPipeline(**components).save_pretrained(tmp_path)
    request = arguments("flux2", image=picture(0, (64, 64)), num_inference_steps=9)
    runner = Denoiser(tmp_path).runner
    [run] = runner.complete([Encoder(tmp_path).encode(request, 0)], steps=7)

    [run] = runner.complete([pickle.loads(pickle.dumps(run.work()))])

    assert_matches(Decoder(tmp_path).decode(run.work()), stock(tmp_path, request, 0))


def test_an_estimate_is_decoded_before_the_second_denoiser_has_had_its_turn(checkpoint):
    folder = checkpoint("wan22")
    work, runner = Encoder(folder).encode(arguments("wan22"), 0), Denoiser(folder).runner
    calls = []
    runner.model.interceptors.modules["transformer_2"].register_forward_hook(
        lambda *_: calls.append(1)
    )
    [early] = runner.complete([work], steps=1)
    assert not calls
    [late] = runner.complete([early.work()])
    assert calls

    decoder, expected = Decoder(folder), stock(folder, arguments("wan22"), 0)
    assert decoder.decode(replace(work, cursor=early.estimate())).shape == expected.shape
    assert_matches(decoder.decode(late.work()), expected)


def test_an_estimate_that_would_need_a_later_loop_is_refused(checkpoint):
    folder = checkpoint("piece_by_piece")
    work = Encoder(folder, **TRUSTED).encode(REQUEST, 0)
    [run] = Denoiser(folder, **TRUSTED).runner.complete([work], steps=2)

    with pytest.raises(CannotSplit, match="no earlier step used"):
        Decoder(folder, **TRUSTED).decode(replace(work, cursor=run.estimate()))


def test_a_layer_without_weights_refuses_to_run(checkpoint):
    vae = Encoder(checkpoint("sd")).runner.model.interceptors.modules["vae"]

    with pytest.raises(CannotSplit, match=r"weights: those of vae\.decoder"):
        vae.decoder(torch.zeros(1, 4, 8, 8))


def test_nan_is_an_error_and_not_a_black_image(checkpoint):
    folder = checkpoint("sd")
    encoder, denoiser = Encoder(folder), Denoiser(folder)
    denoiser.denoise([encoder.encode(arguments("sd"), 0)])
    [work] = denoiser.denoise([encoder.encode(arguments("sd", guidance_scale=1e38), 0)])

    with pytest.raises(FloatingPointError, match="NaN"):
        Decoder(folder).decode(work)


def test_unfinished_work_is_not_decoded(checkpoint):
    folder = checkpoint("sd")
    [work] = Denoiser(folder).denoise([Encoder(folder).encode(arguments("sd"), 0)], steps=3)

    with pytest.raises(ValueError, match="only at step 3"):
        Decoder(folder).decode(work)


def test_a_float16_vae_is_upcast_as_in_stock_and_put_back_even_after_an_error(checkpoint):
    folder, options = checkpoint("sdxl"), {"dtype": "float16"}
    request = arguments("sdxl", num_inference_steps=2)
    works = Denoiser(folder, **options).denoise([Encoder(folder, **options).encode(request, 0)])
    decoder = Decoder(folder, **options)
    vae = decoder.runner.model.interceptors.modules["vae"]
    hook = vae.decoder.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        decoder.decode(works[0])
    hook.remove()

    assert vae.dtype == torch.float16
    np.testing.assert_array_equal(
        decoder.decode(works[0]), stock(folder, request, 0, torch.float16)
    )


@pytest.mark.parametrize("steps", [None, 3], ids=["finished", "dropped"])
def test_a_run_that_has_ended_frees_its_tensors_without_the_garbage_collector(checkpoint, steps):
    folder = checkpoint("sd")
    work, runner = Encoder(folder).encode(arguments("sd"), 0), Denoiser(folder).runner
    gc.disable()
    try:
        run = weakref.ref(runner.complete([work], steps=steps)[0])
        assert run() is None
    finally:
        gc.enable()


def test_a_scheduler_whose_state_cannot_be_sent_still_hands_on_to_the_decoder(checkpoint):
    folder = checkpoint("unsendable_scheduler")
    denoiser, work = Denoiser(folder, **TRUSTED), Encoder(folder, **TRUSTED).encode(REQUEST, 0)

    [work] = denoiser.denoise([work])

    assert "cannot be sent" in denoiser.abilities.why_not_resume
    assert_matches(Decoder(folder, **TRUSTED).decode(work), stock(folder, REQUEST, 0))


def test_a_scheduler_still_compares_as_its_own_type(checkpoint):
    scheduler = Encoder(checkpoint("flux")).runner.model.interceptors.pipeline.scheduler

    assert type(scheduler) in {diffusers.FlowMatchEulerDiscreteScheduler}
    assert type(scheduler) != diffusers.DDIMScheduler  # noqa: E721


def test_packing_keeps_dtype_layout_and_values():
    cpu = torch.device("cpu")
    tensors = [
        torch.randn(2, 3, 4).permute(2, 0, 1),
        torch.randn(5).bfloat16()[::2],
        torch.tensor(7),
        torch.zeros(0, 3),
        torch.tensor([True, False]),
    ]

    copies = unpack(pack({"nested": [tensors]}, cpu), cpu)["nested"][0]

    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert copies[0].stride() == tensors[0].stride()


class Logged(dict):
    def __init__(self):
        self.written = []

    def __setitem__(self, key, value):
        self.written.append(key)
        super().__setitem__(key, value)


def test_packing_keeps_a_dict_that_needs_its_attributes_to_take_an_item():
    cpu, logged = torch.device("cpu"), Logged()
    logged["noise"], logged["owner"] = torch.ones(2), logged

    clone = unpack(pack(logged, cpu), cpu)

    assert clone.written == ["noise", "owner"]
    assert clone["owner"] is clone
    assert torch.equal(clone["noise"], torch.ones(2))


@pytest.mark.parametrize(
    ("family", "multiple", "default_side"),
    [
        ("sd", 8, 32),
        ("sd3", 4, 32),
        ("flux", 4, 256),
        ("qwen_image", 4, 256),
        ("pixart", 1, 256),
        ("z_image", 4, None),
    ],
)
def test_the_sizes_that_a_pipeline_can_make_are_found(checkpoint, family, multiple, default_side):
    runner = Encoder(checkpoint(family)).runner

    interface = find_interface(runner)[0]

    assert interface.size_multiple == multiple
    assert interface.default_size == (default_side and (default_side, default_side))
    assert interface.own.parameters["num_inference_steps"] == (int,)
    assert not interface.own.parameters.keys() & {"latents", "generator", "ip_adapter_image"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu_a_resumed_sample_is_exactly_stock(checkpoint, family):
    folder, options = checkpoint(family), {"device": "cuda", "dtype": "bfloat16"}
    denoiser = Denoiser(folder, **options)
    works = [Encoder(folder, **options).encode(arguments(family), 1)]

    [work] = denoiser.denoise(denoiser.denoise(works, steps=7))

    expected = stock(folder, arguments(family), 1, torch.bfloat16, "cuda")
    np.testing.assert_array_equal(Decoder(folder, **options).decode(work), expected)


@pytest.mark.slow
def test_the_stages_do_without_ray_and_the_serving_process_without_torch():
    for statement, absent in [
        ("from stages import Encoder", "ray"),
        ("import launch.serve", "torch"),
    ]:
        script = f"import sys; {statement}; sys.exit({absent!r} in sys.modules)"
        assert subprocess.run([sys.executable, "-c", script]).returncode == 0, statement
