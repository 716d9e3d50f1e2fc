import pytest

from stages import Decoder, Denoiser, Encoder
from tests.families import FAMILIES, arguments, assert_matches, stock


def test_a_repeated_prompt_is_not_encoded_again(checkpoint):
    folder = checkpoint("sd")
    encoder = Encoder(folder)
    encoder.encode(arguments("sd"), 0)
    encoder.runner.model.interceptors.modules["text_encoder"].register_forward_pre_hook(
        lambda *_: 1 / 0
    )

    work = encoder.encode(arguments("sd", num_inference_steps=5), 1)

    array = Decoder(folder).decode(Denoiser(folder).denoise([work])[0])
    assert_matches(array, stock(folder, arguments("sd", num_inference_steps=5), 1))


@pytest.mark.parametrize(
    "change", [{"prompt": "b"}, {"negative_prompt": "b"}, {"clip_skip": 1}, {"guidance_scale": 0}]
)
def test_every_argument_of_the_encoding_is_in_the_key(checkpoint, change):
    encoder = Encoder(checkpoint("sdxl"))
    encoder.encode(arguments("sdxl"), 0)
    encoder.encode(arguments("sdxl", **change), 0)

    assert encoder.runner.model.prompt_cache.hits == 0


def test_the_cache_stays_within_its_bytes_and_drops_the_least_recently_used(checkpoint):
    folder = checkpoint("sd")
    size = Encoder(folder).encode(arguments("sd"), 0).records[0].result.nbytes
    encoder = Encoder(folder, prompt_cache_bytes=int(2.5 * size))
    cache = encoder.runner.model.prompt_cache

    hits = []
    for prompt in "abacab":
        before = cache.hits
        encoder.encode(arguments("sd", prompt=prompt), 0)
        hits.append(cache.hits > before)
        assert cache.bytes <= cache.max_bytes

    assert hits == [False, False, True, False, True, False]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_that_is_cut_short_leaves_a_warning(checkpoint, family):
    encoder = Encoder(checkpoint(family))

    def warnings(prompt):
        extra = {"max_sequence_length": 200} if family == "qwen_image" else {}
        # Else it warns that the package for cleaning is not installed.
        extra |= {"clean_caption": False} if family == "pixart" else {}
        work = encoder.encode(arguments(family, prompt=prompt, **extra), 0)
        return [warning for record in work.records for warning in record.warnings]

    assert warnings("a cat") == []
    assert "cut short" in warnings("a cat " * 100)[0]
    assert "cut short" in warnings("a cat " * 100)[0], "also from the cache"
