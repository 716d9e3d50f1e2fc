"""What a first start on a GPU needs, as far as a CPU can show it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stages.batching.batch_limit import FIRST_PATIENCE, BatchLimit
from stages.errors import CheckpointError
from stages.runtime import devices


@pytest.mark.parametrize("name", ["auto", "gpu", "cuda"])
def test_a_gpu_that_torch_cannot_use_is_an_error_that_names_both_sides(monkeypatch, tmp_path, name):
    (driver := tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64  535.104.05  Sat")
    monkeypatch.setattr(devices, "_DRIVER", driver)
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)

    with pytest.raises(CheckpointError, match=r"535\.104\.05.*CUDA 13\.0.*--device cpu"):
        devices.choose_device(name)
    assert devices.choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({"USE_HUB_KERNELS": "YES"}, "YES")])
def test_kernels_from_the_hub_are_off_unless_asked_for(given, expected):
    program = "import os, stages; print(os.environ['USE_HUB_KERNELS'], end='')"

    done = subprocess.run(
        [sys.executable, "-c", program], env=given, capture_output=True, text=True
    )

    assert done.stdout == expected


def passes_until_it_changes(limit):
    before, passes = limit.tokens, 0
    while limit.tokens == before:
        limit.note_pass()
        passes += 1
    return passes


def test_a_lowered_batch_limit_comes_back_and_more_slowly_each_time():
    limit = BatchLimit(800)
    assert limit.lower(200) and not limit.lower(400)

    assert (passes_until_it_changes(limit), limit.tokens) == (FIRST_PATIENCE, 400)
    assert limit.lower(200)
    assert [passes_until_it_changes(limit) for _ in range(2)] == [2 * FIRST_PATIENCE] * 2
    assert limit.tokens == 800


NF4 = """
import pathlib, sys
import bitsandbytes
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer as Quantizer
from benchmarks.gpu import bench, checklist, parity
from stages.model import loading

# Bitsandbytes computes on a CPU, but diffusers asks for a GPU.
Quantizer.validate_environment = lambda *_, **__: None
Quantizer.update_device_map = lambda *_: {"": "cpu"}
# On some processors it would switch to a kernel of their own, which rounds to bfloat16.
bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
bench.Bench.require = lambda *_: None
loading.best_dtype = lambda _: "bfloat16"
tried = bench.Bench(checklist.Settings(pathlib.Path(sys.argv[1]), "cpu", tiny=True))
tried.begin("shallow-flux")
parity.nf4(tried)
sys.exit(f"{tried.problems} {tried.figures}" if tried.problems else 0)
"""


@pytest.mark.thorough
def test_an_nf4_folder_counts_what_it_takes_and_wears_a_lora_as_in_stock(tmp_path):
    optional = Path(sys.prefix) / "optional"
    if not (optional / "bitsandbytes").exists():
        pytest.skip("`make install` puts bitsandbytes where only this test finds it")
    environment = {**os.environ, "PYTHONPATH": str(optional), "HF_HUB_OFFLINE": "1"}

    assert subprocess.run([sys.executable, "-c", NF4, tmp_path], env=environment).returncode == 0
