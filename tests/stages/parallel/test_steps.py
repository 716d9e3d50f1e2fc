"""Steps that several denoisers share give stock's pixels, whatever becomes of the team."""

import threading

import numpy as np
import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.checkpoint import STAGES
from stages.features.parallel import peers
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import picture, stock_with, write_lora
from tests.architectures import ARCHITECTURES, controlnet, parts
from tests.families import arguments, assert_matches, stock
from tests.stages.parallel.teams import workers
from tests.styles import styled

QUICK = ["flux", "qwen_image", "sd", "wan", "pag"]
"""They have joint attention, a mask, rows of guidance, cross-attention, and rows that must stay."""


def degrees_of(loan):
    return {1 + len(use.helpers) for use in loan.uses}


def finish(team, works, steps=None):
    return [run.work() for run in team.leader.runner.complete(works, steps=steps)]


@pytest.mark.parametrize(
    "family",
    [
        *QUICK,
        *(pytest.param(n, marks=pytest.mark.thorough) for n in ARCHITECTURES if n not in QUICK),
    ],
)
def test_the_degree_can_change_at_every_step(checkpoint, family):
    folder, request = checkpoint(family), arguments(family, num_inference_steps=8)
    works = [Encoder(folder).encode(request, 0)]
    # These have one row and no tokens, so only a batch of them can be divided.
    works *= 4 if family in ("ddpm", "consistency", "super_resolution") else 1
    with workers(Denoiser, folder, 4, batch_tokens=10**6) as team:
        runner, seen = team.leader.runner, set()
        runs = [runner.start(work) for work in works]
        while runner.waiting:
            loan = team.lend([1, 2, 3, 0][runs[0].step % 4])
            runner.advance()
            assert loan.failure is None
            seen |= degrees_of(loan)

    assert seen == {2, 3, 4} if family in QUICK[:4] else 2 in seen
    assert runs[0].parallel == max(seen) and runner.batcher.parallel.why_alone is None
    assert_matches(Decoder(folder).decode(runs[0].work()), stock(folder, request, 0))


@pytest.fixture(scope="module")
def five_heads(tmp_path_factory):
    torch.manual_seed(0)
    pipeline = ARCHITECTURES["qwen_image"].build()
    pipeline.transformer = parts.amplified(parts.qwen_transformer(num_attention_heads=5))
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("five_heads"))
    return folder


@pytest.mark.parametrize(
    "degree", [3, *(pytest.param(n, marks=pytest.mark.thorough) for n in (2, 4))]
)
def test_tokens_and_heads_need_not_divide_and_padded_prompts_stay_masked(five_heads, degree):
    """The pictures have 35 tokens, and the prompts differ in length."""
    folder, prompts = five_heads, ["a cat", "a photo of a green square with a cat"]
    requests = [arguments("qwen_image", prompt=p, width=28, height=20) for p in prompts]
    # If the rows divided by the degree, they would be shared and not the tokens.
    requests += [{**requests[0], "prompt": "a red circle"}] * (degree != 3)
    works = [Encoder(folder).encode(request, seed) for seed, request in enumerate(requests)]
    with workers(Denoiser, folder, degree, batch_tokens=10**6) as team:
        loan = team.lend(degree - 1)
        done = finish(team, works)

    assert degrees_of(loan) == {degree} and team.leader.runner.batcher.batch_sizes[len(works)]
    for seed, work in enumerate(done):
        assert_matches(Decoder(folder).decode(work), stock(folder, requests[seed], seed))


def test_each_peer_does_its_share_of_the_tokens_and_no_more(checkpoint):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=2)
    with workers(Denoiser, folder, 3) as team:
        seen = [set() for _ in team.models]
        for model, lengths in zip(team.models, seen, strict=True):
            layer = model.interceptors.modules["transformer"].transformer_blocks[0].attn.to_q
            layer.register_forward_pre_hook(lambda _, x, to=lengths: to.add(x[0].shape[1]))
        team.lend(2)
        finish(team, [Encoder(folder).encode(request, 0)])

    assert max(seen[0]) == 64 and 22 in seen[0] and seen[1:] == [{21}, {21}]


@pytest.mark.parametrize("degree", [2, 3])
def test_each_row_keeps_its_lora(checkpoint, tmp_path, degree):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=4)
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"])
    recipes = [None, Recipe(loras=(Lora("a", file, digest_of(file), 0.7),))]
    works = [Encoder(folder).encode(request, seed, recipe) for seed, recipe in enumerate(recipes)]
    with workers(Denoiser, folder, degree, batch_tokens=10**6) as team:
        loan = team.lend(degree - 1)
        plain, adapted = map(Decoder(folder).decode, finish(team, works))

    assert degrees_of(loan) == {degree} and set(team.leader.runner.batcher.batch_sizes) == {2}
    assert_matches(plain, stock(folder, request, 0))
    assert_matches(adapted, stock_with(folder, request, 1, loras=[(file, 0.7, {})]))


@pytest.mark.parametrize(
    ("family", "pipeline", "field"),
    [
        ("flux", "FluxControlNetPipeline", "control_image"),
        ("sd", "StableDiffusionControlNetPipeline", "image"),
    ],
)
def test_a_controlnet_is_shared_too(checkpoint, tmp_path, family, pipeline, field):
    folder, net = checkpoint(family), controlnet(family)
    request = arguments(family, **{field: picture(0)}, num_inference_steps=3)
    net.save_pretrained(tmp_path)
    recipe, nets = Recipe(pipeline, controlnets=("edges",)), (("edges", str(tmp_path)),)
    work = Encoder(folder, controlnets=nets).encode(request, 0, recipe)
    with workers(Denoiser, folder, 2, controlnets=nets) as team:
        loan = team.lend(1)
        [work] = finish(team, [work])

    assert degrees_of(loan) == {2} and len(loan.uses) == 2 * 3
    expected = stock_with(folder, request, 0, pipeline, controlnet=net)
    assert_matches(Decoder(folder, controlnets=nets).decode(work), expected)


def test_a_peer_loads_an_ip_adapter_and_a_loha(checkpoint, tmp_path):
    options, recipe, request, expected = styled(folder := checkpoint("sd"), tmp_path)
    work = Encoder(folder, **options).encode(request, 0, recipe)
    with workers(Denoiser, folder, 2, **options) as team:
        loan = team.lend(1)
        [work] = finish(team, [work])

    assert degrees_of(loan) == {2}
    assert_matches(Decoder(folder, **options).decode(work), expected(0))


def test_every_member_streams_its_own_weights(checkpoint):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=3)
    with workers(Denoiser, folder, 2, memory_limits=dict.fromkeys(STAGES, 1)) as team:
        loan = team.lend(1)
        [work] = finish(team, [Encoder(folder).encode(request, 0)])

    assert degrees_of(loan) == {2} and team.models[1].placer.offloader.streams
    assert_matches(Decoder(folder).decode(work), stock(folder, request, 0))


@pytest.mark.thorough
def test_compiled_blocks_serve_a_lane_and_stand_aside_for_tokens(checkpoint, tmp_path):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=4)
    options = {"compile": True, "compile_dir": tmp_path, "batch_tokens": 10**6}
    works = [Encoder(folder).encode(request, seed) for seed in range(2)]
    with workers(Denoiser, folder, 2, **options) as team:
        for stage in team.stages:
            stage.denoise(works)
            stage.runner.model.compiler.wait()
            stage.denoise(works[:1])
        compiler, loan = team.models[1].compiler, team.lend(1)
        before = compiler.compiled_calls
        done = finish(team, works[:1])
        assert compiler.compiled_calls == before
        done += finish(team, works)[1:]
        assert compiler.compiled_calls > before and degrees_of(loan) == {2}

    for seed, work in enumerate(done):
        assert_matches(Decoder(folder).decode(work), stock(folder, request, seed))


def test_half_precision_passes_the_checks(checkpoint):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=3)
    work, decoder = (
        Encoder(folder, dtype="bfloat16").encode(request, 0),
        Decoder(folder, dtype="bfloat16"),
    )
    with workers(Denoiser, folder, 3, dtype="bfloat16") as team:
        loan = team.lend(2)
        [work] = finish(team, [work])

    assert degrees_of(loan) == {3}
    assert np.abs(decoder.decode(work) - stock(folder, request, 0, torch.bfloat16)).mean() < 2 / 255


def test_a_step_cache_keeps_its_steps_on_one_worker_and_says_so(checkpoint):
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=3)
    with workers(Denoiser, folder, 2, step_cache="first_block") as team:
        loan = team.lend(1)
        finish(team, [Encoder(folder).encode(request, 0)])

    assert degrees_of(loan) == {1} and "step cache" in team.leader.runner.batcher.parallel.why_alone


@pytest.fixture
def flux_team(checkpoint):
    """Three denoisers that have shared a step, and a function that checks another request."""
    folder, request = checkpoint("flux"), arguments("flux", num_inference_steps=3)
    work = Encoder(folder).encode(request, 0)

    def assert_serves():
        loan = team.lend(2)
        assert_matches(Decoder(folder).decode(finish(team, [work])[0]), stock(folder, request, 0))
        return loan

    with workers(Denoiser, folder, 3) as team:
        yield team, assert_serves


def second_block(model):
    return model.interceptors.modules["transformer"].single_transformer_blocks[0]


def test_a_peer_with_work_of_its_own_is_left_out(flux_team):
    team, assert_serves = flux_team
    team.busy.add(1)

    loan = assert_serves()

    assert {use.helpers for use in loan.uses} == {(team.models[2].peers.address,)}


@pytest.mark.parametrize("fault", ["raises", "freezes"])
def test_a_peer_that_fails_between_two_exchanges_costs_that_step(
    flux_team, checkpoint, fault, monkeypatch
):
    (team, assert_serves), thaw = flux_team, threading.Event()
    assert_serves()

    def strike(*_):
        hook.remove()
        if fault == "raises":
            raise torch.OutOfMemoryError("no room")
        thaw.wait()

    hook = second_block(team.models[2]).register_forward_pre_hook(strike)
    with monkeypatch.context() as patch:
        patch.setattr(peers, "SLACK_SECONDS", 0.5 if fault == "freezes" else 60)
        loan = assert_serves()

    assert ("no room" if fault == "raises" else "") in loan.failure and not loan.peers
    # The other peer does not hang, even while the frozen one stays so.
    loan = team.lend(1)
    finish(team, [Encoder(checkpoint("flux")).encode(arguments("flux"), 0)], steps=2)
    assert degrees_of(loan) == {2}
    thaw.set()


def test_a_team_that_gives_another_result_is_never_used(flux_team):
    team, assert_serves = flux_team
    with torch.no_grad():
        second_block(team.models[1]).proj_out.weight.mul_(2)

    loan = assert_serves()

    assert degrees_of(loan) == {1}
    assert "another result" in team.leader.runner.batcher.parallel.why_alone
