"""A stand-in behaves like the Python that it stands for, whatever becomes of its server."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness.faults import until
from engine.executors.ray.fork_server import ADDRESS, STAND_IN, fork_server, works_in_a_fork
from tests.serving import survivors

SCRIPT = """
import os, sys
print(os.getpid(), "colorsys" in sys.modules, os.environ["WORD"], sys.argv[1], flush=True)
sys.exit(int(input()))
"""
PRELOADS = """
def working():
    import colorsys
    return lambda: None

def refusing():
    raise RuntimeError
"""


@pytest.fixture
def preloads(tmp_path, monkeypatch):
    (tmp_path / "preloads.py").write_text(PRELOADS)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("preloads")
    del sys.modules["preloads"]


@pytest.fixture
def start(tmp_path):
    def start(address):
        (script := tmp_path / "script.py").write_text(SCRIPT)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        variables = {**os.environ, ADDRESS: address, "WORD": "own"}
        stand_in = subprocess.Popen([*STAND_IN, script, "a b"], env=variables, **pipes)
        pid, said = stand_in.stdout.readline().split(maxsplit=1)
        return stand_in, psutil.Process(int(pid)), said.strip()

    return start


def test_a_fork_has_the_imports_outlives_its_server_and_gives_its_exit_status(preloads, start):
    with fork_server(preloads.working) as address:
        stand_in, _, said = start(address)
        assert os.stat(os.path.dirname(address)).st_mode & 0o077 == 0

    stand_in.communicate("7\n")

    assert (said, stand_in.returncode) == ("True own a b", 7)


def test_a_frozen_fork_dies_with_its_stand_in(preloads, start):
    with fork_server(preloads.working) as address:
        stand_in, forked, _ = start(address)
        forked.send_signal(signal.SIGSTOP)

        stand_in.kill()

        until(lambda: not survivors([forked]))
        stand_in.communicate()


def test_without_its_server_a_stand_in_is_an_ordinary_python(preloads, start):
    with fork_server(preloads.refusing) as address:
        started = [start(address)]
    started.append(start(address))

    for stand_in, process, said in started:
        stand_in.communicate("0\n")
        assert (process.pid, said) == (stand_in.pid, "False own a b")


def test_an_attempt_in_a_fork_changes_nothing_here():
    items = [1]

    assert works_in_a_fork(items.pop) and items == [1]
    assert not works_in_a_fork([].pop)
