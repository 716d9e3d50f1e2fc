"""LoRAs and schedulers that one sample chooses, against stock diffusers."""

import functools
from dataclasses import replace
from itertools import starmap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages import Decoder, Denoiser, Encoder
from stages.errors import BadRequest
from stages.recipe import Lora, Recipe, digest_of
from tests.adapting import stock_with, write_kohya_lora, write_lora
from tests.families import arguments, assert_matches, stock, stock_pipeline


@pytest.fixture(scope="module")
def stages(checkpoint):
    @functools.cache
    def load(family):
        folder = checkpoint(family)
        encoder, denoiser = Encoder(folder), Denoiser(folder, batch_tokens=10**6)
        denoiser.denoise([encoder.encode(arguments(family), 0)], steps=0)
        return encoder, denoiser, Decoder(folder)

    return load


def lora(file, scale=1.0, target=None):
    return Lora(file.stem, file, digest_of(file), scale, target)


def make(stages, family, *recipes):
    """All at once, and resumed after the seventh step."""
    encoder, denoiser, decoder = stages(family)
    works = [encoder.encode(arguments(family), 1, recipe) for recipe in recipes]
    return [decoder.decode(work) for work in denoiser.denoise(denoiser.denoise(works, steps=7))]


@pytest.mark.parametrize(
    ("family", "components"),
    [
        ("sd", ["unet", "text_encoder"]),
        ("sdxl", ["text_encoder_2"]),
        ("sd3", ["transformer", "text_encoder"]),
        ("flux", ["transformer", "text_encoder"]),
        ("qwen_image", ["transformer"]),
        ("wan", ["transformer"]),
    ],
)
def test_a_lora_changes_its_own_sample_as_in_stock_and_no_other(
    checkpoint, stages, tmp_path, family, components
):
    folder = checkpoint(family)
    file = write_lora(folder, tmp_path / "a.safetensors", components)
    full, half = (Recipe(loras=(lora(file, scale),)) for scale in (1, 0.5))

    arrays = make(stages, family, full, Recipe(), half, full)

    for array, scale in zip(arrays[::2], (1, 0.5), strict=True):
        assert_matches(array, stock_with(folder, arguments(family), 1, loras=[(file, scale, {})]))
    assert_matches(arrays[1], stock(folder, arguments(family), 1))
    assert_matches(arrays[3], arrays[0])
    assert np.abs(arrays[0] - arrays[1]).max() > 2 / 255


@pytest.mark.parametrize("family", ["sdxl", "flux", "qwen_image", "wan", "pag"])
def test_different_loras_ranks_and_scales_share_every_pass(checkpoint, stages, tmp_path, family):
    folder, target = checkpoint(family), "unet" if family in ("sdxl", "pag") else "transformer"
    a, b = (write_lora(folder, tmp_path / f"{r}.safetensors", [target], r, r) for r in (1, 6))
    chosen = [[(a, 1.0)], [], [(b, 0.5), (a, -0.7)], [(a, 0.3)]]
    batches = stages(family)[1].runner.batcher.batch_sizes
    batches.clear()

    arrays = make(stages, family, *(Recipe(loras=tuple(starmap(lora, own))) for own in chosen))

    # PAG gives its layers a part of the rows at a time, which the check of mixing finds out.
    assert set(batches) == ({1} if family == "pag" else {4})
    for array, own in zip(arrays, chosen, strict=True):
        loras = [(file, scale, {}) for file, scale in own]
        assert_matches(array, stock_with(folder, arguments(family), 1, loras=loras))


def test_a_layer_with_rows_in_another_order_keeps_loras_apart(checkpoint, tmp_path, caplog):
    folder = checkpoint("flux")
    encoder, denoiser, decoder = (
        Encoder(folder),
        Denoiser(folder, batch_tokens=10**6),
        Decoder(folder),
    )
    transformer = denoiser.runner.model.interceptors.modules["transformer"]
    layer = transformer.transformer_blocks[0].attn.to_v
    layer.register_forward_pre_hook(lambda _, args: args[0].flip(0))
    layer.register_forward_hook(lambda _, args, output: output.flip(0))
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"])
    adapted = Recipe(loras=(lora(file),))

    arrays = make(lambda _: (encoder, denoiser, decoder), "flux", adapted, Recipe(), adapted)

    assert max(denoiser.runner.batcher.batch_sizes) == 2 and "the same LoRAs" in caplog.text
    assert_matches(arrays[0], stock_with(folder, arguments("flux"), 1, loras=[(file, 1, {})]))
    assert_matches(arrays[1], stock(folder, arguments("flux"), 1))


def test_a_lora_on_a_convolution_runs_in_its_wrappers_beside_plain_ones(
    checkpoint, stages, tmp_path
):
    folder, file = checkpoint("sd"), tmp_path / "conv.safetensors"
    plain = write_lora(folder, tmp_path / "plain.safetensors", ["unet"])
    outputs, inputs, *_ = stock_pipeline(folder).unet.mid_block.resnets[0].conv1.weight.shape
    shapes, generator = {"A": (4, inputs, 3, 3), "B": (outputs, 4, 1, 1)}, torch.manual_seed(0)
    convolution = {
        f"unet.mid_block.resnets.0.conv1.lora_{half}.weight": torch.randn(
            shape, generator=generator
        )
        / 4
        for half, shape in shapes.items()
    }
    save_file(load_file(plain) | convolution, file)

    arrays = make(stages, "sd", *(Recipe(loras=(lora(one),)) for one in (file, plain)))

    for array, one in zip(arrays, (file, plain), strict=True):
        assert_matches(array, stock_with(folder, arguments("sd"), 1, loras=[(one, 1, {})]))
    assert np.abs(arrays[0] - arrays[1]).max() > 2 / 255


def test_a_lora_reaches_a_layer_whose_forward_a_hook_has_captured(checkpoint, tmp_path):
    folder = checkpoint("flux")
    three = Encoder(folder), Denoiser(folder), Decoder(folder)
    layer = (
        three[1].runner.model.interceptors.modules["transformer"].transformer_blocks[0].attn.to_v
    )
    layer.forward = functools.partial(torch.nn.Linear.forward, layer)
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"])

    [array] = make(lambda _: three, "flux", Recipe(loras=(lora(file),)))

    assert_matches(array, stock_with(folder, arguments("flux"), 1, loras=[(file, 1, {})]))


def test_a_scale_among_the_attentions_keywords_applies_as_in_stock(checkpoint, stages, tmp_path):
    folder, request = checkpoint("flux"), arguments("flux", joint_attention_kwargs={"scale": 0.3})
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"])
    encoder, denoiser, decoder = stages("flux")

    [work] = denoiser.denoise([encoder.encode(request, 1, Recipe(loras=(lora(file),)))])

    assert_matches(decoder.decode(work), stock_with(folder, request, 1, loras=[(file, 1, {})]))


def test_a_lone_lora_is_exact_in_half_precision(checkpoint, tmp_path):
    folder, request = checkpoint("flux"), arguments("flux")
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"])
    encoder, denoiser, decoder = (s(folder, dtype="bfloat16") for s in (Encoder, Denoiser, Decoder))

    [work] = denoiser.denoise([encoder.encode(request, 1, Recipe(loras=(lora(file, 0.7),)))])

    expected = stock_with(folder, request, 1, loras=[(file, 0.7, {})], dtype=torch.bfloat16)
    assert (decoder.decode(work) == expected).all()


def test_kohya_files_and_several_loras_at_once(checkpoint, stages, tmp_path):
    folder, prefixes = checkpoint("sd"), {"unet": "lora_unet", "text_encoder": "lora_te"}
    kohya = write_kohya_lora(folder, tmp_path / "k.safetensors", prefixes, rank=2)
    other = write_lora(folder, tmp_path / "o.safetensors", ["unet"], rank=8, seed=1)

    [array] = make(stages, "sd", Recipe(loras=(lora(kohya, 0.8), lora(other, -0.4))))

    loras = [(kohya, 0.8, {}), (other, -0.4, {})]
    assert_matches(array, stock_with(folder, arguments("sd"), 1, loras=loras))


def test_a_target_keeps_a_lora_to_one_component(checkpoint, stages, tmp_path):
    folder = checkpoint("wan22")
    file = write_lora(folder, tmp_path / "a.safetensors", ["transformer"])

    first, second = make(
        stages, "wan22", *(Recipe(loras=(lora(file, 1, t),)) for t in (None, "transformer_2"))
    )

    for array, keywords in ((first, {}), (second, {"load_into_transformer_2": True})):
        expected = stock_with(folder, arguments("wan22"), 1, loras=[(file, 1, keywords)])
        assert_matches(array, expected)
    assert np.abs(first - second).max() > 2 / 255


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weights: {key.replace("attn", "other"): value for key, value in weights.items()},
        lambda weights: {key.replace("transformer.", "unet."): v for key, v in weights.items()},
        lambda weights: {key: value.repeat(2, 2) for key, value in weights.items()},
        lambda weights: {
            **weights,
            "transformer.transformer_blocks.0.attn.norm_q.weight": torch.zeros(16),
        },
    ],
    ids=["no such layers", "another component", "other sizes", "the model's own weights"],
)
def test_a_lora_that_does_not_fit_is_an_error_and_leaves_the_model_alone(
    checkpoint, stages, tmp_path, spoil
):
    folder = checkpoint("flux")
    weights = load_file(write_lora(folder, tmp_path / "good.safetensors", ["transformer"]))
    save_file(spoil({k: v for k, v in weights.items() if "attn" in k}), tmp_path / "a.safetensors")

    with pytest.raises(BadRequest, match=r"^lora: "):
        make(stages, "flux", Recipe(loras=(lora(tmp_path / "a.safetensors"),)))

    assert_matches(make(stages, "flux", Recipe())[0], stock(folder, arguments("flux"), 1))


def test_the_cache_is_bounded_and_goes_by_content(checkpoint, tmp_path):
    folder = checkpoint("flux")
    adapters = Denoiser(folder, lora_cache_bytes=2 * 2**16).runner.model.adapters
    files = [
        write_lora(folder, tmp_path / f"{n}.safetensors", ["transformer"], 1, n) for n in (0, 1, 2)
    ]
    a, b, c = (Recipe(loras=(lora(file),)) for file in files)

    for recipe in (a, b, Recipe(loras=(replace(a.loras[0], name="twin", scale=2),)), c):
        adapters.choose(recipe)

    assert list(adapters.held) == [a.adapters, c.adapters]
    files[1].write_bytes(files[0].read_bytes())
    with pytest.raises(BadRequest, match="has changed"):
        adapters.choose(b)


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("sd", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        ("sd", "EulerAncestralDiscreteScheduler", {}),
        ("sd", "HeunDiscreteScheduler", {}),
        ("sd", "PNDMScheduler", {"skip_prk_steps": True}),
        ("sd", "UniPCMultistepScheduler", {"solver_order": 3}),
        ("sd", "DDIMScheduler", {}),
        ("sd", "LCMScheduler", {}),
        ("sd3", "FlowMatchEulerDiscreteScheduler", {"shift": 5.0}),
        ("sd3", "FlowMatchHeunDiscreteScheduler", {}),
    ],
)
def test_a_sample_has_the_scheduler_that_it_asks_for(checkpoint, stages, family, name, options):
    folder, recipe = (
        checkpoint(family),
        Recipe(scheduler=name, scheduler_options=(*options.items(),)),
    )

    chosen, plain = make(stages, family, recipe, Recipe())

    assert_matches(chosen, stock_with(folder, arguments(family), 1, scheduler=(name, options)))
    assert_matches(plain, stock(folder, arguments(family), 1))
