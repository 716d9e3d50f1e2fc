"""The batcher joins only what it has seen to be right, and only while that pays."""

import pytest
import torch

from benchmarks.harness.models import thin_flux
from stages import Decoder, Denoiser, Encoder
from stages.batching.joining import find_plan
from stages.cut import calls
from stages.probe.results import Capabilities
from tests.families import arguments, assert_matches, stock


def denoise(folder, requests, denoiser):
    encoder = Encoder(folder)
    works = [encoder.encode(request, seed) for seed, request in enumerate(requests)]
    denoiser.denoise(works[:1])
    denoiser.runner.batcher.batch_sizes.clear()
    return denoiser.denoise(works)


def assert_all_match(folder, requests, works):
    decoder = Decoder(folder)
    for seed, (request, work) in enumerate(zip(requests, works, strict=True)):
        assert_matches(decoder.decode(work), stock(folder, request, seed))


def test_pag_requests_and_plain_ones_do_not_share_attention_processors(checkpoint):
    folder = checkpoint("pag")
    requests = [
        arguments("pag", pag_scale=3.0),
        arguments("pag", pag_scale=0.0, num_inference_steps=16),
        arguments("pag", pag_scale=5.0, guidance_scale=0, num_inference_steps=4),
        arguments("pag", pag_scale=1.0, prompt="a red circle"),
    ]
    denoiser = Denoiser(folder, batch_tokens=10**6)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert max(denoiser.runner.batcher.batch_sizes) == 2


def test_joining_pag_end_to_end_would_be_wrong_and_is_caught(checkpoint, monkeypatch, caplog):
    def naive_stack(rows, dim):
        return torch.stack(rows)

    def naive_split(self, output, count):
        return [(part,) for part in output[0].chunk(count)]

    naive_torch = type("torch", (), {**vars(torch), "stack": staticmethod(naive_stack)})
    monkeypatch.setattr(calls, "torch", naive_torch)
    monkeypatch.setattr(calls.Splitter, "split", naive_split)
    folder = checkpoint("pag")
    requests = [arguments("pag"), arguments("pag", prompt="a red circle")]
    denoiser = Denoiser(folder, batch_tokens=10**6)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert set(denoiser.runner.batcher.batch_sizes) == {1}
    assert "a joined call gives another result" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "leak",
    [
        lambda out, inputs: out + 0.1 * (out.mean(0) - out),
        lambda out, inputs: out + 0.1 * (inputs["timestep"][0] - inputs["timestep"])[:, None, None],
        lambda out, inputs: out * (1 + 0.02 * torch.arange(len(out)))[:, None, None].to(out),
    ],
    ids=["mixes rows", "reads one timestep", "depends on the row"],
)
def test_a_model_that_is_slightly_wrong_in_batches_runs_singly(checkpoint, leak, dtype):
    folder = checkpoint("flux")
    denoiser = Denoiser(folder, dtype=dtype, batch_tokens=10**6)
    denoiser.runner.model.interceptors.modules["transformer"].register_forward_hook(
        lambda _, args, inputs, output: (leak(output[0], inputs),), with_kwargs=True
    )
    # The same prompt at the same step, which by itself would hide a timestep that is shared.
    encoder = Encoder(folder, dtype=dtype)

    denoiser.denoise([encoder.encode(arguments("flux"), seed) for seed in range(2)])

    assert set(denoiser.runner.batcher.batch_sizes) == {1}


def test_a_sound_model_batches_in_half_precision(checkpoint):
    folder = checkpoint("flux")
    encoder = Encoder(folder, dtype="bfloat16")
    denoiser = Denoiser(folder, dtype="bfloat16", batch_tokens=10**6)

    denoiser.denoise([encoder.encode(arguments("flux"), seed) for seed in range(3)])

    assert denoiser.runner.batcher.batch_sizes[3] == 12


def summing_in_another_order(layer, inputs, output):
    """As a GPU's kernels may, for the rows of a batch after the first."""
    if len(x := inputs[0]) > 1 and x.ndim == 3:
        weight, half = layer.weight.float(), x.shape[-1] // 2
        late = x[1:, :, half:].float() @ weight[:, half:].T + layer.bias.float()
        output[1:] = (x[1:, :, :half].float() @ weight[:, :half].T).to(x.dtype) + late


@pytest.mark.parametrize(("leak", "batch"), [(0, 2), (0.02, 1)], ids=["sound", "mixes rows"])
def test_a_deep_model_is_judged_by_its_own_rounding(tmp_path, leak, batch):
    torch.manual_seed(0)
    thin_flux().save_pretrained(tmp_path)
    denoiser = Denoiser(tmp_path, dtype="bfloat16", batch_tokens=10**6)
    denoiser.abilities = Capabilities()
    transformer = denoiser.runner.model.interceptors.modules["transformer"]
    for block in transformer.single_transformer_blocks:
        block.proj_out.register_forward_hook(summing_in_another_order)
    transformer.register_forward_hook(lambda *call: (call[2][0].lerp(call[2][0].mean(0), leak),))
    encoder = Encoder(tmp_path, dtype="bfloat16")
    request = arguments("flux", num_inference_steps=1)

    denoiser.denoise([encoder.encode(request, seed) for seed in range(2)])

    assert set(denoiser.runner.batcher.batch_sizes) == {batch}


def test_a_batch_as_long_as_the_channel_count_is_taken_apart_rightly(checkpoint):
    folder = checkpoint("z_image")
    requests = [arguments("z_image", guidance_scale=0)] * 4
    denoiser = Denoiser(folder, batch_tokens=10**6)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert set(denoiser.runner.batcher.batch_sizes) == {4}


def of_three_lengths(family):
    prompts = "a cat", "a photo of a red circle on blue", "a big cat " * 4
    return [arguments(family, prompt=prompt, num_inference_steps=4) for prompt in prompts]


@pytest.mark.parametrize("family", ["qwen_image", "z_image"])
def test_prompts_of_different_lengths_share_every_pass(checkpoint, family):
    folder, requests = checkpoint(family), of_three_lengths(family)
    denoiser = Denoiser(folder, batch_tokens=10**6)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert set(denoiser.runner.batcher.batch_sizes) == {3}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("heeds_mask", [True, False])
def test_prompts_are_padded_only_where_the_mask_works(checkpoint, caplog, dtype, heeds_mask):
    folder = checkpoint("qwen_image")
    encoder = Encoder(folder, dtype=dtype)
    denoiser = Denoiser(folder, dtype=dtype, batch_tokens=10**6)
    if not heeds_mask:
        denoiser.runner.model.interceptors.modules["transformer"].register_forward_pre_hook(
            lambda _, args, inputs: (args, {**inputs, "encoder_hidden_states_mask": None}),
            with_kwargs=True,
        )
    requests = [{**request, "true_cfg_scale": 1} for request in of_three_lengths("qwen_image")]

    denoiser.denoise([encoder.encode(request, 0) for request in requests])

    assert max(denoiser.runner.batcher.batch_sizes) == (3 if heeds_mask else 1)
    assert ("prompts are equally long" in caplog.text) != heeds_mask


def test_a_padded_batch_that_does_not_fit_is_halved(checkpoint):
    folder, requests = checkpoint("qwen_image"), of_three_lengths("qwen_image")
    denoiser = Denoiser(folder, batch_tokens=10**6)

    def two_at_most(_, args, inputs):
        if len(inputs["hidden_states"]) > 2:
            raise torch.OutOfMemoryError("no room")

    transformer = denoiser.runner.model.interceptors.modules["transformer"]
    transformer.register_forward_pre_hook(two_at_most, with_kwargs=True)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert max(denoiser.runner.batcher.batch_sizes) == 2


def test_an_argument_that_a_model_takes_only_once_must_be_equal_in_a_batch(checkpoint):
    folder = checkpoint("flux")
    denoiser = Denoiser(folder, batch_tokens=10**6)

    def spread(_, args, inputs):
        guidance = inputs["guidance"].view(1).repeat(len(inputs["hidden_states"]))
        return args, {**inputs, "guidance": guidance}

    transformer = denoiser.runner.model.interceptors.modules["transformer"]
    transformer.register_forward_pre_hook(spread, with_kwargs=True)
    requests = [arguments("flux", guidance_scale=scale) for scale in (2, 7, 2)]

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert denoiser.runner.batcher.batch_sizes == {2: 12, 1: 12}


def test_a_model_that_reads_one_row_of_its_positions_is_joined_only_where_they_are_equal(
    checkpoint,
):
    folder = checkpoint("flux2")
    sizes = (64, 16), (16, 64), (64, 16)
    requests = [arguments("flux2", width=w, height=h, num_inference_steps=3) for w, h in sizes]
    denoiser = Denoiser(folder, batch_tokens=10**6)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert set(denoiser.runner.batcher.batch_sizes) == {1, 2}


@pytest.mark.parametrize("per_frame", [True, False], ids=["frames", "a table of that length"])
def test_an_input_with_a_multiple_of_the_rows_is_joined_as_the_model_reads_it(
    checkpoint, per_frame
):
    def forward(_, inputs):
        latents, extra = inputs[0]
        return latents + (extra.view(-1, 3, 5, 4).sum(1) if per_frame else extra[:2].sum(0))

    state = Denoiser(checkpoint("sd")).runner.model.states.initial
    a, b = (
        calls.Call("unet", ((torch.randn(2, 5, 4), torch.randn(6, 5, 4)), {}), state)
        for _ in range(2)
    )

    plan = find_plan(forward, a)

    assert plan.equal == (set() if per_frame else {1})
    other = b if per_frame else b.with_leaves([b.leaves[0], a.leaves[1]])
    alone = [forward(call, call.inputs) for call in (a, other)]
    torch.testing.assert_close(plan.run(forward, [a, other]), alone)


def test_equal_shapes_with_different_positions_are_not_joined(checkpoint):
    folder = checkpoint("flux")
    requests = [arguments("flux", width=64, height=16), arguments("flux", width=16, height=64)]
    denoiser = Denoiser(folder, batch_tokens=10**6)

    assert_all_match(folder, requests, denoise(folder, requests, denoiser))
    assert set(denoiser.runner.batcher.batch_sizes) == {1}


def test_a_batch_holds_no_more_tokens_than_pay(checkpoint):
    folder = checkpoint("flux")
    denoiser = Denoiser(folder, batch_tokens=2 * (64 + 24))

    denoise(folder, [arguments("flux")] * 4, denoiser)

    assert set(denoiser.runner.batcher.batch_sizes) == {2}


@pytest.mark.parametrize("fills_at", [1, 4])
def test_real_passes_show_where_the_device_is_full(checkpoint, monkeypatch, fills_at):
    folder = checkpoint("flux")
    denoiser = Denoiser(folder)
    clock = [0.0]

    def spend(_, args, inputs):
        clock[0] += max(1, len(inputs["hidden_states"]) / fills_at) / 100

    transformer = denoiser.runner.model.interceptors.modules["transformer"]
    transformer.register_forward_pre_hook(spend, with_kwargs=True)
    monkeypatch.setattr("time.thread_time", lambda: clock[0])
    requests = [arguments("flux", num_inference_steps=30)] * 8

    works = denoise(folder, requests, denoiser)

    assert denoiser.runner.batcher.batch_tokens == fills_at * (64 + 24)
    assert_all_match(folder, requests[:2], works[:2])
    denoise(folder, [arguments("flux")] * 8, denoiser)
    assert set(denoiser.runner.batcher.batch_sizes) == {fills_at}
