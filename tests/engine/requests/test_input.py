"""What becomes of input before any model sees it."""

import asyncio
import base64
import json
from types import SimpleNamespace

import httpx
import pytest
from fastapi import Request as HttpRequest
from PIL import Image, ImageFile

from engine.config import Config
from engine.errors import JobError
from engine.http import bodies
from engine.http.bodies import Bodies, parse_json
from engine.http.v1.forms import read_fields
from engine.http.v1.translation import Translation
from engine.requests.reader import InputReader
from engine.requests.request import Request
from tests.pictures import encoded, photo, region, saved

PNG = saved(photo())
MB = bytes(2**20)


def read_pictures(request, config):
    return InputReader(config).read(request)


def parse(**fields):
    return Request.parse({"prompt": "a cat", **fields}, {})


def refusal(call, *args, **kwargs):
    with pytest.raises(JobError) as raised:
        call(*args, **kwargs)
    return raised.value


@pytest.mark.parametrize(
    "size",
    [
        "1024 X 768",
        "1024\u00d7768",
        "1024*768",
        "1024, 768",
        "1024 by 768",
        "1024px x 768px",
        "1024\u00a0x\u00a0768 pixels",
        "\uff11\uff10\uff12\uff14\uff58\uff17\uff16\uff18",
        [1024, 768],
    ],
)
def test_sizes_are_read_as_people_type_them(size):
    request = parse(size=size).settled()
    assert (request.width, request.height) == (1024, 768)


@pytest.mark.parametrize(("size", "side"), [("512", 512), (512, 512), ("Auto ", None), ("", None)])
def test_one_number_is_a_square_and_none_is_the_default(size, side):
    request = parse(size=size).settled()
    assert request.width == request.height == side


@pytest.mark.parametrize("size", ["16:9", "1,280", "1080p", "0x0", "1.024x768", "8x8x8"])
def test_a_size_is_not_guessed(size):
    assert refusal(parse(size=size).settled).param == "size"


def test_short_forms_are_spelled_out_and_survive_being_stored():
    request = parse(image="AAAA", lora=["a", {"name": "b", "scale": 0}], controlnet="c")
    request = request.model_copy(update={"scheduler": parse(scheduler="DDIM").scheduler})

    stored = json.loads(json.dumps(request.model_dump(exclude_defaults=True)))

    assert stored == {
        "prompt": "a cat",
        "image": ["AAAA"],
        "lora": [{"name": "a"}, {"name": "b", "scale": 0}],
        "controlnet": [{"name": "c"}],
        "scheduler": {"name": "DDIM"},
    }
    assert Request.parse(stored, {}) == request


@pytest.mark.parametrize(
    ("field", "value", "says"),
    [
        ("lora", {"name": "a", "path": "a.safetensors"}, "path"),
        ("lora", {"name": "a", "scale": "much"}, "scale"),
        ("lora", {"name": "a", "scale": True}, "true or false"),
        ("lora", list("abcdefghi"), "8"),
        ("image", ["AAAA"] * 17, "16"),
        ("image", True, ""),
        ("scheduler", {"use_karras_sigmas": True}, "name"),
        ("scheduler", {"name": "x" * 5000}, "4096"),
        ("guidance_scale", 1e38, "100"),
        ("previews", 9, "8"),
    ],
)
def test_a_bad_field_is_named(field, value, says):
    error = refusal(parse, **{field: value})
    assert error.param == field and says in error.message


@pytest.mark.parametrize(
    "text",
    [
        base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/jpeg;base64," + encoded(photo()),
        " DATA:application/octet-stream;charset=utf-8;base64," + encoded(photo()) + "\n",
    ],
    ids=["wrapped", "url-safe", "mislabelled", "untyped"],
)
def test_base64_is_read_as_tools_write_it(text):
    pictures = read_pictures(parse(image=text, mask_image=encoded(region())), Config())

    assert [(p.data, p.width, p.height) for p in pictures.images] == [(PNG, 48, 32)]
    assert pictures.mask.open().tobytes() == region().tobytes()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("photos/cat.png", "never read"),
        ("https://example.invalid/cat.png", "never read"),
        ("", "PNG, JPEG"),
        (base64.b64encode(b"<svg/>").decode(), "PNG, JPEG"),
        (encoded(photo(), "EPS"), "PNG, JPEG"),
        (base64.b64encode(PNG[:-60]).decode(), "damaged"),
    ],
    ids=["path", "url", "empty", "svg", "eps", "cut short"],
)
def test_what_is_no_picture_is_refused_with_the_reason(text, says):
    error = refusal(read_pictures, parse(image=encoded(photo()), control_image=text), Config())
    assert error.param == "control_image" and says in error.message


def test_too_many_pixels_in_all_are_refused_before_any_is_decoded(monkeypatch):
    request = parse(image=[encoded(photo())] * 2, mask_image=encoded(region()))
    assert read_pictures(request, Config(max_input_pixels=3 * 48 * 32)).mask
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))

    error = refusal(read_pictures, request, Config(max_input_pixels=3 * 48 * 32 - 1))

    assert error.param == "mask_image" and "--max-input-pixels" in error.message


def test_a_small_file_of_a_vast_picture_names_the_limit():
    request = parse(image=encoded(Image.new("1", (14_000, 14_000))))
    assert "--max-input-pixels" in refusal(read_pictures, request, Config()).message


def arriving(chunks, headers=(), shared=None):
    """A request whose body comes from a queue, and ends with an empty chunk."""

    async def receive():
        chunk = await chunks.get()
        chunks.task_done()
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    app = SimpleNamespace(state=SimpleNamespace(bodies=shared or Bodies(64)))
    headers = [(name.lower(), value) for name, value in headers]
    return HttpRequest({"type": "http", "headers": headers, "app": app}, receive)


def queued(*chunks):
    queue = asyncio.Queue()
    for chunk in chunks:
        queue.put_nowait(chunk)
    return queue


def test_uploads_share_a_cap_that_small_bodies_pass_and_that_is_given_back():
    shared = Bodies(max_mb=2)

    async def read(chunks):
        return len(await shared.read(arriving(chunks), 64))

    async def story():
        slow = queued(MB, MB)
        reading = asyncio.create_task(read(slow))
        await slow.join()
        with pytest.raises(JobError, match="--max-upload-mb") as busy:
            await read(queued(MB, b""))
        assert (busy.value.http_status, busy.value.retry_after) == (429, 1)
        assert await read(queued(b"{}", b"")) == 2

        slow.put_nowait(b"")
        assert await reading == await read(queued(MB, MB, b"")) == 2 * len(MB)
        with pytest.raises(JobError, match="at most 2 MB"):
            await read(queued(MB, MB, b"!", b""))

    asyncio.run(story())


def test_a_client_that_falls_silent_is_given_up(monkeypatch):
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0)
    assert "no more" in refusal(asyncio.run, Bodies(2).read(arriving(queued(MB)), 64)).message


def test_json_that_would_swell_or_is_in_a_windows_code_page_says_so():
    assert "parts" in refusal(parse_json, b"[" + b"[]," * 2**20 + b"[]]").message
    assert "send it as UTF-8" in refusal(parse_json, '{"prompt": "café"}'.encode("cp1252")).message


def sent(**body):
    request = httpx.Request("POST", "http://localhost", **body)
    return asyncio.run(
        read_fields(arriving(queued(request.read(), b""), request.headers.raw), 64, {"image"})
    )


@pytest.mark.parametrize("files", [None, {"unused": ("", b"")}], ids=["urlencoded", "multipart"])
@pytest.mark.parametrize(
    ("form", "meant"),
    [
        ({"prompt": "[1, 2] é", "seed": "7"}, {"prompt": "[1, 2] é", "seed": "7"}),
        ({"prompt": "null", "seed": "", "n": "None"}, {"prompt": "null"}),
        ({"lora": '{"name": "a"}'}, {"lora": {"name": "a"}}),
        ({"lora": ["a", "b"]}, {"lora": ["a", "b"]}),
        ({"lora[]": "7"}, {"lora": ["7"]}),
        ({"lora[1]": "b", "lora[0][name]": "a"}, {"lora": [{"name": "a"}, "b"]}),
        (
            {"lora[][name]": ["a", "b"], "lora[][scale]": ["1", "2"]},
            {"lora": [{"name": "a", "scale": "1"}, {"name": "b", "scale": "2"}]},
        ),
        (
            {"pipeline_args[sigmas][]": ["1", "0.5"], "pipeline_args[prompt_2]": "7"},
            {"pipeline_args": {"sigmas": [1, 0.5], "prompt_2": "7"}},
        ),
        ({"metadata[order]": "007"}, {"metadata": {"order": "007"}}),
    ],
)
def test_a_form_means_the_same_as_json(form, files, meant):
    assert sent(data=form, files=files) == meant


def test_a_forms_files_are_pictures_or_text_by_their_field():
    files = [("image[]", ("a.txt", PNG)), ("image[]", ("b", PNG)), ("prompt", ("p.txt", b"a cat"))]
    assert sent(files=files) == {"image": [encoded(photo())] * 2, "prompt": "a cat"}


def test_json_is_read_although_curl_calls_it_a_form():
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert sent(content=b'{"prompt": "a=b"}', headers=headers) == {"prompt": "a=b"}


def test_a_form_that_is_ambiguous_or_broken_is_refused():
    assert refusal(sent, data={"lora[][name]": ["a", "b"], "lora[][scale]": "2"}).param == "lora"
    assert refusal(sent, files={"image": ("a.png", b"")}).param == "image"
    headers = {"Content-Type": "multipart/form-data"}
    assert "boundary" in refusal(sent, content=b"a", headers=headers).message


def test_a_field_given_under_two_names_leaves_a_warning_if_they_differ():
    translation = Translation({"prompt": "a cat", "n": 1, "num_outputs_per_prompt": 2})

    assert translation.parse({}) == parse(n=2)
    assert translation.warnings == ["n: ignored, since num_outputs_per_prompt is given too"]


def test_nan_is_refused_under_the_clients_name():
    translation = Translation({"prompt": "", "diffusers_kwargs": {"guidance_scale": float("nan")}})
    assert refusal(translation.parse, {}).param == "diffusers_kwargs.guidance_scale"


def test_a_flood_of_unknown_fields_leaves_few_warnings():
    translation = Translation({"prompt": "a cat", **{f"field_{i}": 1 for i in range(1000)}})

    assert translation.parse({}) == parse()
    assert len(translation.warnings) == 21 and "980 more" in translation.warnings[-1]
