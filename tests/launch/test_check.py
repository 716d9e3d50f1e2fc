"""`triptych check`."""

import importlib.util
import json
import shutil
import sys
import weakref

import pytest

from launch.__main__ import main as triptych
from launch.check import main
from stages.demo import CHECKPOINT
from stages.media.made import Made
from stages.model.model import Model
from stages.probe import check
from stages.probe.stock import Stock

pytestmark = pytest.mark.usefixtures("quick_collections")


def checked(capsys, folder, *flags):
    main(["--model", str(folder), "--trust-remote-code", *flags])
    return capsys.readouterr().out


def test_the_command_prints_a_report_as_json(capsys, monkeypatch):
    small = ["--set", "width=16", "--set", "height=16"]
    monkeypatch.setattr(sys, "argv", ["triptych", "check", "--json", *small])

    triptych()

    report = json.loads(capsys.readouterr().out)
    assert report["errors"].keys() == {"split", "resumed", "batched"} and not report["wrong"]
    unet = (CHECKPOINT / "unet" / "diffusion_pytorch_model.safetensors").stat().st_size
    assert report["weights"]["denoiser"]["unet"] >= 0.9 * unet


@pytest.mark.parametrize(
    ("oddity", "line"),
    [
        ("plain", "batches   yes, "),
        ("momentum", "resumes   no: continuing from a middle step changes the result"),
        ("shared_state", "batches   no: taking turns with another sample"),
        ("decodes_in_the_loop", "batches   no: it runs whole\n  whole "),
    ],
)
def test_a_model_that_can_be_served_somehow_passes_and_says_how(checkpoint, capsys, oddity, line):
    assert line in checked(capsys, checkpoint(oddity))


def test_pixels_that_are_not_stocks_fail_the_check(checkpoint, capsys, monkeypatch):
    make = Stock.make
    monkeypatch.setattr(Stock, "make", lambda *call: Made([make(*call).pictures[0] + 2 / 255]))

    with pytest.raises(SystemExit, match="not stock's when the model runs split or resumed"):
        checked(capsys, checkpoint("plain"))
    assert "splits    yes, 2 of 255 from stock" in capsys.readouterr().out


def test_a_model_that_cannot_be_served_gets_one_line(checkpoint, capsys):
    with pytest.raises(SystemExit, match=r"^error: model '/no/such' not found"):
        checked(capsys, "/no/such")
    with pytest.raises(SystemExit, match=r"^error: the model cannot be served: .*'colour'$"):
        checked(capsys, checkpoint("plain"), "--set", "colour=red")


@pytest.mark.parametrize("oddity", ["plain", "decodes_in_the_loop"])
def test_no_stage_is_in_memory_with_another_or_with_stock(checkpoint, capsys, monkeypatch, oddity):
    loaded, alive = [], []

    def watched(cls):
        def load(*arguments):
            alive.append(sum(reference() is not None for reference in loaded))
            model = cls(*arguments)
            loaded.extend([weakref.ref(model.interceptors.modules["unet"])] if cls is Model else [])
            return model

        return load

    monkeypatch.setattr(check, "Model", watched(Model))
    monkeypatch.setattr(check, "Stock", watched(check.Stock))

    checked(capsys, checkpoint(oddity))

    assert len(alive) >= 4 and not any(alive)


@pytest.mark.parametrize(
    ("package", "name", "before", "after"),
    [
        ("sentencepiece", "sd", "StableDiffusionPipeline", "KolorsPipeline"),
        ("torchvision", "qwen_image_edit", "PaddleOCRVLProcessor", "Qwen2VLProcessor"),
    ],
)
def test_a_missing_package_is_named(checkpoint, tmp_path, capsys, package, name, before, after):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    index = shutil.copytree(checkpoint(name), tmp_path / "model") / "model_index.json"
    index.write_text(index.read_text().replace(before, after))
    for processor in index.parent.glob("processor"):
        config = {"video_processor_type": "Qwen2VLVideoProcessor"}
        (processor / "video_preprocessor_config.json").write_text(json.dumps(config))

    with pytest.raises(SystemExit, match=f"^error: .*run `pip install {package}`$"):
        checked(capsys, index.parent)


def test_a_package_that_is_missed_only_while_generating_is_named(checkpoint, capsys, monkeypatch):
    folder = checkpoint("wan_i2v")
    monkeypatch.delattr("diffusers.pipelines.wan.pipeline_wan_i2v.ftfy", raising=False)
    monkeypatch.setitem(sys.modules, "ftfy", None)

    with pytest.raises(SystemExit, match="run `pip install ftfy`"):
        checked(capsys, folder)
