import json
import shlex

import pytest
from PIL import Image

from engine.config import ServerConfig
from launch import check, plan
from launch.flags import Parser
from tests.offloading import size_of


def settings_of(output):
    [command] = [line for line in output.splitlines() if "triptych serve" in line]
    parser = Parser("serve", "")
    parser.add_settings(ServerConfig)
    return parser.settings(ServerConfig, parser.parse(shlex.split(command)[2:]))


@pytest.mark.thorough
def test_a_published_profile_gives_a_command_that_serve_takes_and_a_plot(tmp_path, capsys):
    flags = ["--profile", "Z-Image-Turbo-H100", "--model", "my model", "--gpu-memory", "16"]
    flags += ["--gpus", "3", "--rate", "1", "--p95", "5", "--price", "2"]
    flags += ["--variant", "fp16", "--quantize", "int8", "--component", "vae=a b", "--allow-pickle"]

    plan.main([*flags, "--plot", str(tmp_path / "plot.png")])

    output = capsys.readouterr().out
    assert "is published" in output and "Splitting wins" in output and "does not fit" in output
    assert output.splitlines()[6].split()[-1] == f"{3 * 2 / 3.6:.3g}"
    config = settings_of(output)
    assert (config.model, config.encoders, config.denoisers) == (("my model",), 1, 2)
    loaded = config.variant, config.quantize, config.component, config.allow_pickle
    assert loaded == ("fp16", "int8", ("vae=a b",), True)
    assert Image.open(tmp_path / "plot.png").format == "PNG"


@pytest.mark.thorough
def test_sharing_steps_meets_a_target_that_one_gpu_cannot(tmp_path, capsys):
    flags = ["--profile", "flux.1-dev-h100", "--gpus", "2", "--rate", "0.001", "--steps", "4"]
    flags += ["--p95", "0.65", "--plot", str(tmp_path / "plot.png")]

    plan.main(flags)
    assert "cannot be met" in " ".join(capsys.readouterr().out.split())
    plan.main([*flags, "--parallel", "2"])

    output = capsys.readouterr().out
    assert "target is met" in " ".join(output.split()) and settings_of(output).parallel == 2


@pytest.mark.thorough
def test_a_model_is_timed_here_and_its_profile_can_be_used_again(checkpoint, tmp_path, capsys):
    file, plot = tmp_path / "profile.json", ["--plot", str(tmp_path / "plot.svg")]
    flags = ["--rate", "0.1", "--p95", "0.0001", "--steps", "3", *plot]
    flags += ["--set", "height=32", "--set", "width=32", "--set", "max_sequence_length=16"]

    plan.main([*flags, "--model", str(checkpoint("flux")), "--save-profile", str(file)])
    measured = capsys.readouterr().out
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    plan.main([*flags, "--model", str(checkpoint("flux")), "--profile", str(file)])

    assert capsys.readouterr().out == measured
    assert "is measured on" in measured and "even alone" in " ".join(measured.split())
    profile = json.loads(file.read_text("utf-8-sig"))
    assert profile["steps"] == 3 and min(profile["weights"].values()) > 0


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--rate", "0"], "--rate: must be more than 0"),
        (["--profile", "flux-dev-h100"], "did you mean flux.1-dev-h100"),
        (["--profile", "FILE"], "step must have the seconds for a batch of 1"),
        (["--model", "/nowhere"], "not found"),
        (
            ["--profile", "qwen-image-h100", "--parallel", "2"],
            "--parallel: the profile has no gains",
        ),
        (["--dtype", "float7"], "--dtype"),
        (["--profile", "flux.1-dev-h100", "--gpu-memory", "8"], "fits these GPUs in no way"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(flags, says, tmp_path, capsys):
    file = tmp_path / "profile.json"
    file.write_text('{"origin": "", "encode": 1, "step": {"2": 1}, "decode": 1, "steps": 1}')

    with pytest.raises(SystemExit) as stopped:
        plan.main(["--rate", "1", *(str(file) if flag == "FILE" else flag for flag in flags)])

    assert says in f"{stopped.value.code} {capsys.readouterr().err}"


@pytest.mark.parametrize("command", [plan, check])
def test_a_cards_size_gives_the_plan_and_downloads_no_weights(command, checkpoint, hub, capsys):
    folder = checkpoint("deep_flux")
    hub.publish("owner/name", folder)
    flags = ["--model", "owner/name", "--dtype", "float32", "--gpu-memory"]

    command.main([*flags, "12"])

    heading, denoiser, _, _ = capsys.readouterr().out.splitlines()
    assert heading == "FluxPipeline on 1 GPU of 12 GB, as computed from its configs:"
    assert denoiser == f"  denoiser, {size_of(folder) / 1e9:.3g} GB: resident"
    assert hub.downloads and not [name for name in hub.downloads if name.endswith("safetensors")]
    with pytest.raises(SystemExit, match=r"does not fit 1 GPU of 0\.5 GB"):
        command.main([*flags, "0.5"])


def test_a_components_file_on_the_hub_counts_at_its_size(checkpoint, hub, tmp_path, capsys):
    folder, size = checkpoint("deep_flux"), size_of(checkpoint("deep_flux"))
    (files := tmp_path / "files").mkdir()
    (files / "q4.gguf").write_bytes(bytes(size // 8))
    (files / "whole.safetensors").write_bytes(bytes(2 * size))
    hub.publish("owner/files", files)

    def denoiser_with(component):
        flags = ["--model", str(folder), "--dtype", "float32", "--gpu-memory", "12"]
        check.main([*flags, "--component", component])
        return capsys.readouterr().out.splitlines()[1]

    assert f" {size // 8 / 1e9:.3g} GB" in denoiser_with("transformer=owner/files/q4.gguf")
    assert f" {size / 1e9:.3g} GB" in denoiser_with("transformer=owner/files/whole.safetensors")
    with pytest.raises(SystemExit, match="--component unet: the model has only"):
        denoiser_with("unet=owner/files/q4.gguf")
    with pytest.raises(SystemExit, match="--component transformer: owner/files has no file q5"):
        denoiser_with("transformer=owner/files/q5.gguf")
    assert not hub.downloads


def test_the_activations_of_a_model_with_thresholding_are_counted(capsys):
    check.main(["--gpu-memory", "12"])

    assert capsys.readouterr().out.splitlines()[-1].startswith("  VAE")
