"""Prompts in AUTOMATIC1111's syntax, and textual inversions, against embeddings made by hand."""

import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.requests.prompt_syntax import read_prompts
from engine.requests.request import Request
from stages import Decoder, Denoiser, Encoder
from stages.cut.chunks import Token, in_chunks
from stages.recipe import Embedding, Recipe, digest_of
from tests.adapting import called, loaded
from tests.families import arguments, assert_matches, stock
from tests.styles import write_embedding

FEW = {"num_inference_steps": 3}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """A new CLIP's states have a mean of zero, unlike a trained one's."""

    @functools.cache
    def with_a_mean(family):
        pipeline = loaded(checkpoint(family))
        for name, weight in pipeline.text_encoder.named_parameters():
            weight.data += 0.3 * ("final_layer_norm.bias" in name or "position_embedding" in name)
        pipeline.save_pretrained(made := tmp_path_factory.mktemp(family))
        return made

    return with_a_mean


@pytest.fixture(scope="module")
def served(folder):
    stages = functools.cache(lambda f: [stage(folder(f)) for stage in (Encoder, Denoiser, Decoder)])

    def served(family, syntax="a1111", embeddings=(), **fields):
        wording = read_prompts(Request(prompt_syntax=syntax, **fields))
        given = wording.request.model_dump(include=set(fields))
        found = tuple(Embedding(file.stem, file, digest_of(file)) for file in embeddings)
        encoder, denoiser, decoder = stages(family)
        recipe = Recipe(prompts=wording.prompts, embeddings=found)
        [work] = denoiser.denoise([encoder.encode(arguments(family, **FEW, **given), 1, recipe)])
        [run] = decoder.runner.complete([work])
        return run.result[0], run.warnings

    return served


@torch.no_grad()
def by_hand(tokenizer, states_of, *chunks):
    """Each chunk is a list of (text, weight)."""
    encoded = []
    for chunk in chunks:
        pairs = [(id, w) for text, w in chunk for id in tokenizer(text).input_ids[1:-1]]
        pairs = [(tokenizer.bos_token_id, 1), *pairs, *[(tokenizer.eos_token_id, 1)] * 77][:77]
        ids, weights = map(torch.tensor, zip(*pairs, strict=True))
        states = states_of(ids[None])
        weighted = states * weights[None, :, None]
        encoded.append(weighted * states.mean() / weighted.mean())
    return torch.cat(encoded, dim=1)


def from_embeddings(pipeline, family, **embeddings):
    request = {k: v for k, v in arguments(family, **FEW).items() if "prompt" not in k}
    return called(pipeline, 1, **request, **embeddings)


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "keen_flux", "qwen_image"])
def test_a_prompt_without_weights_gives_the_plain_picture(folder, served, family):
    pixels, warnings = served(family, prompt=r"a \(red\) cat, on blue", negative_prompt="green")

    plain = arguments(family, **FEW, prompt="a (red) cat, on blue", negative_prompt="green")
    assert_matches(pixels, stock(folder(family), plain, 1))
    assert not [text for text in warnings if text.startswith("prompt")]


@pytest.mark.parametrize("clip_skip", [None, 1])
def test_weights_multiply_states_and_keep_their_mean(folder, served, clip_skip):
    pipeline = loaded(folder("sd"))

    def states(ids, skip=clip_skip):
        hidden = pipeline.text_encoder(ids, output_hidden_states=True).hidden_states
        return pipeline.text_encoder.final_layer_norm(hidden[-1 - (skip or 0)])

    words = "(red:2.5) [[cat]] ((on) blue:0.5)"
    fields = {"clip_skip": clip_skip} if clip_skip else {}
    pixels, warnings = served("sd", prompt=words, negative_prompt="(red:0.2) cat on blue", **fields)

    pieces = [("red", 2.5), ("cat", 1 / 1.21), ("on", 0.55), ("blue", 0.5)]
    positive = by_hand(pipeline.tokenizer, states, pieces)
    # Diffusers skips no layer for the negative prompt.
    last = functools.partial(states, skip=0)
    negative = by_hand(pipeline.tokenizer, last, [("red", 0.2), ("cat on blue", 1)])
    expected = from_embeddings(
        pipeline, "sd", prompt_embeds=positive, negative_prompt_embeds=negative
    )
    assert_matches(pixels, expected)
    assert warnings == []
    plain, _ = served("sd", prompt="red cat on blue", negative_prompt="red cat on blue", **fields)
    assert np.abs(pixels - plain).max() > 2 / 255


def test_prompts_of_unlike_lengths_act_as_if_the_unet_were_called_for_each(folder, served):
    pipeline, long = loaded(folder("sd")), "cat " * 70 + ", " + "red " * 10
    encode = functools.partial(
        by_hand, pipeline.tokenizer, lambda ids: pipeline.text_encoder(ids)[0]
    )
    positive = encode([("cat " * 70 + ",", 1)], [("red " * 10, 1)], [("blue", 3)])
    negative = encode([("green", 1)], [("square", 1)])
    unet = pipeline.unet.forward

    def apart(sample, timestep, **_):
        pairs = zip(sample.chunk(2), (negative, positive), strict=True)
        return (torch.cat([unet(half, timestep, prompt).sample for half, prompt in pairs]),)

    pipeline.unet.forward = apart

    pixels, warnings = served(
        "sd", prompt=f"{long} BREAK (blue:3)", negative_prompt="green BREAK square"
    )

    assert_matches(pixels, called(pipeline, 1, **arguments("sd", **FEW)))
    assert warnings == []


def test_sdxl_weights_each_encoder_and_pools_the_first_chunk(folder, served):
    pipeline = loaded(folder("sdxl"))
    chunks = [("red", 3), ("cat", 1)], [("blue", 1)]
    halves = [
        by_hand(
            pipeline.tokenizer,
            lambda ids, e=e: e(ids, output_hidden_states=True).hidden_states[-2],
            *chunks,
        )
        for e in (pipeline.text_encoder, pipeline.text_encoder_2)
    ]
    pooled = pipeline.encode_prompt("red cat")[2].detach()

    pixels, _ = served("sdxl", prompt="(red:3) cat BREAK blue")

    embeddings = {"prompt_embeds": torch.cat(halves, dim=-1), "pooled_prompt_embeds": pooled}
    assert_matches(pixels, from_embeddings(pipeline, "sdxl", **embeddings))


def test_t5_is_weighted_in_one_piece(folder, served):
    pipeline = loaded(folder("keen_flux"))
    with torch.no_grad():
        states, pooled, _ = pipeline.encode_prompt("red cat blue", max_sequence_length=24)
    weighted = states * torch.tensor([1, 4, *[1] * 22])[:, None]
    weighted *= states.mean() / weighted.mean()

    pixels, warnings = served("keen_flux", prompt="red (cat:4) BREAK blue")

    assert_matches(
        pixels,
        from_embeddings(pipeline, "keen_flux", prompt_embeds=weighted, pooled_prompt_embeds=pooled),
    )
    assert np.abs(pixels - served("keen_flux", prompt="red cat blue")[0]).max() > 2 / 255
    assert warnings == ["prompt: BREAK was left out, as this model reads a prompt in one piece"]


def test_a_language_model_gets_the_plain_words_with_a_warning(folder, served):
    pixels, warnings = served("qwen_image", prompt="a (red:2) cat")

    assert_matches(
        pixels, stock(folder("qwen_image"), arguments("qwen_image", **FEW, prompt="a red cat"), 1)
    )
    assert any("weights were left out" in text for text in warnings)


@pytest.mark.parametrize("syntax", ["plain", "a1111"])
@pytest.mark.parametrize(
    ("family", "keys"), [("sd", ["emb_params"]), ("sdxl", ["clip_l", "clip_g"])]
)
def test_an_embedding_gives_stocks_picture(folder, served, tmp_path, family, keys, syntax):
    files = [tmp_path / f"{name}.safetensors" for name in ("<ink>", "ugly")]
    pipeline = loaded(folder(family))
    for seed, file in enumerate(files):
        for key, vectors in write_embedding(file, keys, 3 - 2 * seed, seed=seed).items():
            second = (
                {"tokenizer": pipeline.tokenizer_2, "text_encoder": pipeline.text_encoder_2}
                if key == "clip_g"
                else {}
            )
            pipeline.load_textual_inversion(vectors, file.stem, **second)
    fields = {"prompt": "a <ink> cat, red", "negative_prompt": "ugly"}

    pixels, warnings = served(family, syntax, files, **fields)

    assert_matches(pixels, called(pipeline, 1, **arguments(family, **FEW, **fields)))
    assert np.abs(pixels - served(family, syntax, **fields)[0]).max() > 2 / 255
    assert warnings == []


def test_automatic1111s_own_file_loads_and_one_of_another_width_is_a_word(served, tmp_path):
    write_embedding(safe := tmp_path / "ink.safetensors", ["emb_params"])
    vectors = torch.nn.Parameter(load_file(safe)["emb_params"])
    torch.save(
        {"string_to_param": {"*": vectors}, "name": "x", "step": 9}, pickled := tmp_path / "ink.pt"
    )
    expected, _ = served("sd", "plain", [safe], prompt="INK cat")

    assert_matches(served("sd", "plain", [pickled], prompt="ink cat")[0], expected)
    save_file({"emb_params": torch.ones(2, 768)}, safe)
    pixels, [warning] = served("sd", "plain", [safe], prompt="ink cat")
    assert_matches(pixels, served("sd", "plain", prompt="ink cat")[0])
    assert "'ink' has no vectors for text_encoder" in warning


@pytest.mark.parametrize(
    ("sections", "lengths"),
    [
        ([""], [0]),
        (["w" * 75], [75]),
        (["w" * 76], [75, 1]),
        (["w" * 55 + "," + "w" * 20], [56, 20]),
        (["w" * 54 + "," + "w" * 21], [75, 1]),
        (["w" * 70 + ",wwww,"], [75, 1]),
        (["w" * 73 + "E"], [73, 3]),
        (["w", "", "w", ""], [1, 0, 1]),
    ],
)
def test_chunks_end_at_a_near_comma_and_never_within_an_embedding(sections, lengths):
    groups = {"w": [Token(1)], ",": [Token(0)], "E": [Token(2)] * 3}

    chunks = in_chunks([[groups[letter] for letter in text] for text in sections], 75, comma=0)

    assert list(map(len, chunks)) == lengths
