"""A program that was written against a release finds every name that it could have used."""

import inspect
import json
import pkgutil
import re

import pytest

from engine.errors import HTTP_STATUS
from tests.serving import FUSED, serving


@pytest.fixture
def names(release):
    return json.loads((release / "names.json").read_text())


@pytest.fixture(scope="module")
def client():
    with serving(*FUSED) as client:
        client.generate(prompt="a red circle", num_inference_steps=2)
        yield client


def test_classes_and_methods_take_their_arguments_in_the_same_order(names):
    for name, released in names["python"].items():
        found = pkgutil.resolve_name(name)
        if released and hasattr(found, "model_fields"):
            assert found.model_fields.keys() >= set(released), name
        elif released:
            taken = [p for p in inspect.signature(found).parameters if p != "self"]
            assert taken[: len(released)] == released, name


def test_commands_keep_their_flags(names, capsys):
    for command, flags in names["flags"].items():
        with pytest.raises(SystemExit):
            pkgutil.resolve_name(f"launch.{command}:main")(["--help"])

        assert set(re.findall(r"--[\w-]+", capsys.readouterr().out)) >= set(flags), command


def test_routes_and_the_schemas_of_their_answers_stay(names, client):
    reference = client.json("/openapi.json")
    routes = {
        f"{verb.upper()} {path}" for path, item in reference["paths"].items() for verb in item
    }

    assert routes >= set(names["routes"])
    for name, fields in names["schemas"].items():
        assert set(reference["components"]["schemas"][name].get("properties", ())) >= set(fields)


def test_error_codes_metrics_and_the_status_keep_their_names(names, client):
    status, metrics = client.json("/status"), client.get("/metrics").text

    assert HTTP_STATUS.items() >= names["error_codes"].items()
    assert set(re.findall(r"^# TYPE (\S+)", metrics, re.M)) >= set(names["metrics"])
    for part, fields in names["status"].items():
        assert set(status[part][0] if part else status) >= set(fields), part
