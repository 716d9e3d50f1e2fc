import json

import pytest

from launch.catalogue.bulk import plan
from launch.catalogue.errors import BadLine
from launch.catalogue.prompt_file import read_prompts

FIRST, SECOND = 'a café, with a "sign"; at night', "007"
EXPECTED = [
    {"prompt": FIRST, "guidance_scale": 7.5, "seed": 1234, "n": 1},
    {"prompt": SECOND, "num_inference_steps": 4, "seed": 1, "n": 1},
]
QUOTED = '"a café, with a ""sign""; at night"'
CLEAN = f"prompt,guidance_scale,num_inference_steps,seed\n{QUOTED},7.5,,1234\n007,,4,\n"


def orders(tmp_path, name, content, **shared):
    (file := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return plan(read_prompts(file), shared, "default")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "```csv\n" + CLEAN.replace("é, ", "e\u0301,\u00a0") + "```"),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r").strip()),
        ("a.csv", f"Prompts\nFor the prompt, 2026\n\n{CLEAN}\n,,,\n \n"),
        ("a.csv", f"sep=;\nPROMPT;Guidance Scale;Steps;Seed\n{QUOTED};7,5;;1.234\n;;;\n007;;4,0;"),
        ("a.csv", f'Prompt, Guidance, NumInferenceSteps, seed\n{QUOTED}, 7.5, , "1,234"\n007, , 4'),
        ("a.csv", f",prompt,guidance,steps,seed,# note,\n0,{QUOTED},7.5,,1234,x,\n1,007,,4.0,,,"),
        ("a.csv", CLEAN.replace("007", CLEAN.partition("\n")[0] + "\n007")),
        ("a.txt", f"Title\nprompt\tguidance\tsteps\tseed\n{QUOTED}\t7.5\t\t1\u00a0234\n007\t\t4"),
        (
            "a.jsonl",
            "\ufeff"
            + json.dumps({"Prompt": FIRST, "guidance": 7.5, "seed": "1234", "steps": None})
            + '\r\n\r\n{"prompt": "007", "STEPS": 4}',
        ),
    ],
)
def test_a_table_gives_the_same_jobs_and_names_however_it_is_saved(tmp_path, name, text):
    read = orders(tmp_path, name, text)

    assert [order.fields for order in read] == EXPECTED
    assert [o.stems for o in read] == [o.stems for o in orders(tmp_path, "clean.csv", CLEAN)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"\ufeff {FIRST}\r\n\r\n{SECOND} "),
        ("a.txt", f"{QUOTED}\n{SECOND}"),
        ("a.txt", f"Prompt\n{FIRST}\n{SECOND}"),
        ("a.csv", f"Prompts\n\nprompt\n{FIRST}\n{SECOND}"),
        ("a.jsonl", f'{json.dumps(FIRST)}\n"007"'),
    ],
)
def test_a_single_column_keeps_its_commas(tmp_path, name, text):
    assert [order.fields["prompt"] for order in orders(tmp_path, name, text)] == [FIRST, SECOND]


def test_a_column_of_the_users_own_is_ignored_with_one_warning(tmp_path, caplog):
    read = orders(tmp_path, "a.jsonl", '{"prompt": " a cat ", "Remarks": "good"}\n' * 2)

    assert read[0].fields == {"prompt": "a cat", "seed": 0, "n": 1}
    assert caplog.messages == [
        "warning: line 1: 'Remarks' is no field, and goes only into the manifest"
    ]


def test_the_word_prompt_within_a_text_file_is_a_prompt(tmp_path):
    assert len(orders(tmp_path, "a.txt", "a cat\nprompt\nprompt, on a screen\na dog")) == 4


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.csv", "prompt\nplain\ncafé".encode("cp1252"), "line 3: is not UTF-8"),
        ("a.txt", "a cat".encode("utf-16"), "line 1: is not UTF-8"),
        ("a.txt", "a cat".encode("utf-16-le"), "line 1: has a NUL"),
        ("a.csv", "a cat,4\na dog,5", "line 1: the table needs a header"),
        (
            "a.csv",
            "x\nprompt,sede\na,1",
            "line 2: there is no field called 'sede'; write seed",
        ),
        (
            "a.csv",
            "prompt,steps,Num Inference Steps\na,1,2",
            "line 1: num_inference_steps is given",
        ),
        ("a.csv", "seed,prompt\n1,a cat, a dog", "line 2: 'a dog' is in a column without a name"),
        ("a.csv", 'prompt,seed\n"two\nlines",1\n"open,2\nb,3', 'line 4: a cell that starts with "'),
        ("a.csv", "prompt;seed\na;1.000", "line 2: seed: 1.000 is ambiguous"),
        ("a.csv", "prompt,seed\na,1.23E+11", "line 2: seed: "),
        ("a.csv", "prompt,seed\na,1\n\n,2", "line 4: prompt: field required"),
        ("a.csv", "prompt,size\na,big", "line 2: size: "),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b",}', "line 2: is not a whole JSON object"),
        ("a.jsonl", '["a", "b"]', "line 1: must be one object"),
    ],
)
def test_a_mistake_is_told_with_its_line_and_cause(tmp_path, name, content, says):
    with pytest.raises(BadLine) as caught:
        orders(tmp_path, name, content)
    assert str(caught.value).startswith(says)


def test_flags_fill_in_and_no_two_outputs_share_a_seed_or_a_name(tmp_path):
    text = "prompt,n,width\n../a,2,\n../a,,32\n" + "猫" * 500
    first, second, third = orders(tmp_path, "a.csv", text, seed="10", size="64x48", n=None)

    assert first.fields == {"prompt": "../a", "n": 2, "seed": 10, "size": "64x48"}
    assert second.fields == {"prompt": "../a", "n": 1, "seed": 12, "width": 32}
    stems = {*first.stems, *second.stems, *third.stems}
    assert len(stems) == 4 and all("/" not in stem and len(stem.encode()) < 200 for stem in stems)
    assert orders(tmp_path, "a.csv", text, seed="11")[0].stems != first.stems


def test_other_tools_columns_are_understood_and_a_rate_keeps_its_point(tmp_path):
    [row] = orders(tmp_path, "a.csv", "Prompt,CFG,Sampler,FPS\na cat,6.5,Euler a,23.976\n")

    expected = {"guidance_scale": 6.5, "scheduler": {"name": "Euler a"}, "fps": 23.976}
    assert row.fields.items() >= expected.items()
