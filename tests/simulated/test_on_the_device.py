"""Runs the cases, for which the simulated device must be the only accelerator of a process."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CASES = ["tests/simulated/cases.py", "tests/simulated/offloading_cases.py"]


def run_cases(*options, root=ROOT):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *CASES]
    return subprocess.run([*command, *options], cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize(
    "marks",
    [
        pytest.param("not thorough", marks=pytest.mark.slow),
        pytest.param("thorough", marks=pytest.mark.thorough),
    ],
)
def test_the_stages_work_on_a_second_device(marks):
    done = run_cases("-m", marks)

    assert done.returncode == 0, done.stdout[-8000:]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("file", "line", "planted"),
    [
        ("batching/forward.py", "        return cloned(output)", "        output[0].sum().item()"),
        ("cut/resume_state.py", "        self.step += not", "        output[0].sum().item()"),
    ],
    ids=["after a pass", "after a scheduler's step"],
)
def test_an_item_that_is_planted_in_the_step_loop_is_found(tmp_path, file, line, planted):
    for folder in ("stages", "dispatch", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / "stages" / file
    assert source.read_text().count(line) == 1
    source.write_text(source.read_text().replace(line, f"{planted}\n{line}"))

    done = run_cases("-k", "no_step_waits and flux", root=tmp_path)

    assert "1 failed" in done.stdout and f"stages/{file}" in done.stdout
