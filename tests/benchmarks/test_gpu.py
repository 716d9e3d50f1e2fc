"""The command for a first GPU, on a CPU. The checks of memory run in `tests/simulated`."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from benchmarks import gpu
from benchmarks.gpu import command
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.checklist import CHECKLIST, Check, Settings
from benchmarks.gpu.trying import attempt
from stages import Decoder

TINY = ["--device", "cpu", "--tiny", "--steps", "2", "--batch", "2"]


def attempted(name, model, folder):
    [check] = [check for check in CHECKLIST if (check.name, check.model) == (name, model)]
    return attempt(check, Bench(Settings(folder, "cpu", tiny=True, steps=2, batch=2)))


@pytest.mark.thorough
def test_parity_passes_and_then_fails_on_a_wrong_image(tmp_path, monkeypatch):
    assert attempted("parity", "flux.1", tmp_path)["outcome"] == "passed"

    decode = Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda self, work: decode(self, work) + 0.01)

    assert attempted("parity", "flux.1", tmp_path)["why"] == "not the stock image"


@pytest.mark.thorough
def test_every_check_runs_or_says_that_it_needs_a_gpu(tmp_path, monkeypatch):
    untimed = [check for check in CHECKLIST if check.name != "host_time"]
    monkeypatch.setattr(command, "CHECKLIST", untimed)

    gpu.main([*TINY, "--out", str(tmp_path)])

    rows = json.loads((tmp_path / "gpu.json").read_text())
    assert [(row["check"], row["model"]) for row in rows] == [(c.name, c.model) for c in untimed]
    passed = {row["check"] for row in rows if row["outcome"] == "passed"}
    assert passed == {"driver", "hub_kernels", "parity", "engine", "preview"}


@pytest.mark.thorough
def test_the_hosts_time_is_measured(tmp_path):
    assert attempted("host_time", "thin-sdxl", tmp_path)["stock_ms"] > 0


def raises(bench):
    bench.note(before=1)
    raise ValueError("broken")


def dies(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(_):
    threading.Event().wait()


def passes(bench):
    bench.note(pid=os.getpid())


@pytest.mark.thorough
def test_it_carries_on_past_a_check_that_raises_dies_or_hangs(tmp_path):
    names = ["raises", "dies", "passes", "passes", "hangs", "passes"]
    checks = [Check(name, f"{__name__}:{name}", seconds=5) for name in names]

    raised, died, first, second, hung, last = command.run(checks, Settings(tmp_path, "cpu"), 600)

    assert (raised["why"], raised["before"]) == ("ValueError: broken", 1)
    assert "status -9" in died["why"] and "too long" in hung["why"]
    assert first["pid"] == second["pid"] != last["pid"]


def test_when_the_time_is_up_every_check_still_has_its_row(tmp_path):
    with pytest.raises(SystemExit, match="the time was up"):
        gpu.main([*TINY, "--seconds", "0.1", "--out", str(tmp_path)])

    assert len(json.loads((tmp_path / "gpu.json").read_text())) == len(CHECKLIST)


@pytest.mark.thorough
def test_without_a_gpu_it_says_so_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    with pytest.raises(SystemExit, match=r"(?s)torch cannot use the GPU.*the device is of no use"):
        gpu.main(["--out", str(tmp_path)])


@pytest.mark.thorough
def test_it_needs_none_of_the_servers_packages():
    absent = "sys.modules.update(dict.fromkeys(['ray', 'fastapi', 'aiohttp', 'av', 'matplotlib']))"
    modules = ", ".join({check.function.partition(":")[0] for check in CHECKLIST})
    program = f"import sys; {absent}; import benchmarks.gpu.trying, {modules}"

    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
