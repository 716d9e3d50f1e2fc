import functools
import gc
import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.harness.services import Missing, PostgresServer, Rabbit
from stages.checkpoint import single_file
from stages.checkpoint.converting import conversion
from stages.runtime.process import collect_seldom
from tests import families, forking, odd_pipelines, offloading
from tests.architectures.parts import amplified
from tests.mock_hub import mock_hub

collect_seldom()
# Tests run side by side, and threads that compete for a core are far slower than one.
torch.set_num_threads(1)
os.environ.setdefault("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')
# The README's own server learns this, as users' do.
os.environ.setdefault("TRIPTYCH_BATCH_TOKENS", "16384")

LONGEST = [
    "engine/executors/test_staying_up.py",
    "engine/executors/test_cluster.py",
    "simulated/test_on_the_device.py",
    "engine/chains/test_chains.py",
    "stages/features/test_compiling.py",
    "engine/broker/test_fleet.py",
    "engine/media/test_video_and_sound.py",
    "engine/http/test_jobs.py",
    "engine/runtime/test_failover.py",
    "stages/probe/test_architectures.py",
    "engine/runtime/test_parallel.py",
    "engine/runtime/test_offloading.py",
    "launch/test_commands.py",
    "engine/test_tasks.py",
    "engine/models/test_replacing.py",
    "engine/outputs/test_moderation.py",
    "engine/test_fidelity.py",
    "benchmarks/test_benchmarks.py",
    "benchmarks/test_suite.py",
    "benchmarks/test_gpu.py",
    "engine/runtime/test_elastic.py",
    "launch/test_bulk.py",
    "test_docs.py",
    "stages/cut/test_cut.py",
    "engine/console/test_console.py",
    "engine/job_service/test_durability.py",
    "engine/models/test_models.py",
    "stages/cut/test_families.py",
    "released/test_stored.py",
    "engine/console/test_truthfulness.py",
    "engine/test_demo_server.py",
]
"""A file runs in one process. These start first, so that none is left running alone at the end."""


THROUGH_A_BROKER_IN_CI = ("test_access.py",)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """The files of the chains run in one process, as their server takes half a minute to start."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "chains" if "/chains/" in nodeid else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        door = hasattr(item, "callspec") and item.callspec.params.get("door")
        if door == "broker":
            item.add_marker("slow" if item.path.name in THROUGH_A_BROKER_IN_CI else "thorough")
    if config.getoption("random_order_enabled"):
        return
    places = {Path(__file__).parent / file: place for place, file in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a family's or an odd pipeline's checkpoint, built on first use."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "faulty":
            return odd_pipelines.build_faulty(build("sd"), folder)
        if name == "deep_flux":
            torch.manual_seed(0)
            offloading.deep_flux().save_pretrained(folder)
            return folder
        if name == "keen_flux":
            # The plain miniature's picture hardly depends on its attention or its prompt.
            pipeline = families.stock_pipeline.__wrapped__(build("flux"))
            torch.manual_seed(0)
            amplified(pipeline.transformer)
            pipeline.save_pretrained(folder)
            return folder
        if name in odd_pipelines.ODDITIES:
            return odd_pipelines.build(name, build("sd"), folder)
        return families.build(name, folder)

    return build


def started(service):
    with ExitStack() as stack:
        try:
            running = stack.enter_context(service)
        except Missing as reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
        yield running


@pytest.fixture(scope="session")
def rabbit():
    yield from started(Rabbit())


@pytest.fixture(scope="session")
def postgres():
    yield from started(PostgresServer())


@pytest.fixture(scope="module", params=["plain", "broker"])
def door(request):
    """The flags for a plain server, and then for one whose requests go through a broker."""
    if request.param == "plain":
        return []
    return ["--broker", request.getfixturevalue("rabbit").url, "--queue-name", secrets.token_hex(4)]


@pytest.fixture
def forked(monkeypatch):
    """For servers that `serving` does not start."""
    for name, value in forking.environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "huggingface", monkeypatch) as server:
        yield server


@pytest.fixture
def conversions(tmp_path, monkeypatch, hub):
    """Single files are converted in this process, which has imported torch already."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(single_file, "_convert_apart", mock.Mock(wraps=conversion.convert))
    return single_file._convert_apart


@pytest.fixture
def quick_collections():
    """A check collects garbage after each stage, and would go through every imported module."""
    gc.freeze()
    yield
    gc.unfreeze()
