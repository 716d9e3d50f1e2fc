import pytest

from engine.errors import JobError
from engine.requests.prompt_syntax import parse_weights, read_prompts
from engine.requests.request import Request


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("plain: words", [("plain: words", 1)]),
        ("a (b) [c]", [("a ", 1), ("b", 1.1), (" ", 1), ("c", 1 / 1.1)]),
        ("(a (b: 2 ) c:0.5)", [("a ", 0.5), ("b", 1), (" c", 0.5)]),
        ("((a))(b)(c)", [("a", 1.21), ("bc", 1.1)]),
        ("(a:-1) (never closed", [("a", -1), (" ", 1), ("never closed", 1.1)]),
        ("a) b] c:2)", [("a) b] c:2)", 1)]),
        (r"\(a\) \[b\] \\", [("(a) [b] \\", 1)]),
        ("(a [b) c]", [("a ", 1.1), ("b", 1), (" c", 1 / 1.1)]),
        ("BREAKfast", [("BREAKfast", 1)]),
    ],
)
def test_brackets_give_weights(text, pieces):
    [section] = parse_weights("prompt", text).sections

    assert list(section) == [(words, pytest.approx(weight)) for words, weight in pieces]


def test_loras_leave_the_prompt_with_their_scales():
    prompt = "a <lora:one> b<lyco:two 2:0.5><lora:c:0.1:0.2> <lora:d:unet=3> BREAK c"

    wording = read_prompts(Request(prompt=prompt, lora="own", prompt_syntax="A1111"))

    scales = [(c.name, c.scale, c.text_encoder_scale) for c in wording.request.lora]
    assert scales[1:] == [("one", 1, 1), ("two 2", 0.5, 0.5), ("c", 0.2, 0.1), ("d", 3, 1)]
    assert wording.request.prompt.split() == ["a", "b", "c"] and wording.warnings == []
    assert len(wording.prompts[0].sections) == 2


@pytest.mark.parametrize(
    "prompt", ["(" * 9000 + "a", "(a:.)", "<lora:a:nan>", "<lora:a:dyn=3>", "<lora:a>" * 9]
)
def test_a_prompt_that_makes_no_sense_is_refused(prompt):
    with pytest.raises(JobError) as refused:
        read_prompts(Request(prompt=prompt, prompt_syntax="a1111"))

    assert refused.value.param in ("prompt", "lora")


@pytest.mark.parametrize(
    ("prompt", "looks_like_it"),
    [
        *((text, True) for text in ("(red:1.3)", "((red))", "a BREAK b", "<lora:a:1>", "(a:.5)")),
        *((text, False) for text in ("a cat (asleep)", "wide (16:9)", "at (10:30)", "a break :)")),
    ],
)
def test_a_plain_prompt_that_looks_like_it_gets_a_warning(prompt, looks_like_it):
    wording = read_prompts(Request(prompt=prompt))

    assert wording.request.prompt == prompt and bool(wording.warnings) == looks_like_it
