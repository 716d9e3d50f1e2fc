import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from benchmarks.harness.server import announced, running
from stages.demo import CHECKPOINT
from tests.serving import FUSED, Client

ROOT = Path(__file__).parents[1]
PACKAGES = ("dispatch", "engine", "launch", "stages")


@pytest.mark.thorough
def test_the_wheel_is_whole_and_serves_the_demo_and_the_console_from_an_empty_folder(tmp_path):
    source, home, empty = tmp_path / "source", tmp_path / "venv", tmp_path / "empty"
    leave = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "results")
    shutil.copytree(ROOT, source, ignore=leave)
    files = [file for name in PACKAGES for file in (source / name).rglob("*") if file.is_file()]
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source], check=True)

    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {n for n in names if "dist-info" not in n} == {str(f.relative_to(source)) for f in files}
    assert any(name.endswith("/LICENSE") for name in names)

    # It borrows this environment's libraries, but not the hook that finds the checkout.
    venv.create(home)
    python = ["--python", home / "bin" / "python"]
    subprocess.run([*pip, *python, "install", "-I", *offline, wheel], check=True)
    [packages] = home.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    empty.mkdir()
    command = [home / "bin" / "triptych", "serve", "--port", "0", *map(str, FUSED)]
    variables = {"XDG_STATE_HOME": str(tmp_path), "PYTHONPATH": ""}
    with (
        running(command, variables, cwd=empty, stdout=subprocess.PIPE) as process,
        Client(announced(process, r"console is at (\S+)/")) as client,
    ):
        request = {"prompt": "a red circle on a blue background", "num_inference_steps": 3}
        client.assert_stock(client.generate(**request)["outputs"][0], CHECKPOINT, request)
        assert client.json("/status")["models"][0]["source"].startswith(str(packages))
        links = re.findall(r'"(console/.*?)"', client.get("/").text)
        assert links and all(client.get(link).is_success for link in links)
    assert not any(empty.iterdir())
