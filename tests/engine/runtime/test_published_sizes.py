"""Placement of models with the published sizes, whose weights are never read."""

import asyncio
import functools
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest

from dispatch.cluster.placement import DeviceId, Node, Placement
from dispatch.messages import Stage
from dispatch.scheduling.loads import Load
from engine.config import ServerConfig
from engine.runtime.deployment import Deployment
from engine.runtime.fitting import adjust_limits
from engine.runtime.pools import Pools
from launch.cards import plan_for
from launch.flags import Parser
from stages.checkpoint import Checkpoint
from stages.options import Options
from stages.probe.footprint import find_footprint
from tests.architectures import full_size

CARDS = {12: 12.6e9, 24: 25.4e9, 48: 47.7e9, 80: 85e9}
"""The bytes that CUDA offers on an RTX 4070, an RTX 4090, an L40S and an H100."""
BILLIONS = {
    "flux": {"encoder": 4.88, "denoiser": 11.9, "decoder": 0.08},
    "sdxl": {"encoder": 0.82, "denoiser": 2.57, "decoder": 0.08},
    "qwen_image": {"encoder": 8.29, "denoiser": 20.43, "decoder": 0.13},
    "wan": {"encoder": 5.68, "denoiser": 28.58, "decoder": 0.13},
}
"""The published numbers of parameters."""
MODELS = ["flux", *(pytest.param(name, marks=pytest.mark.thorough) for name in list(BILLIONS)[1:])]
AUTOMATIC = ServerConfig().served[0]
HD = "--default size=1280x720"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Gives the model, and what the engine decides: the workers on each GPU, or its refusal."""
    find = functools.cache(lambda name: Checkpoint.find(full_size.build(name, folder(name))))
    folder = tmp_path_factory.mktemp

    @functools.cache
    def footprint(name, dtype, size):
        return find_footprint(find(name), Options(dtype=dtype, best_dtype="bfloat16"), size)

    async def decide(name, card, gpus, flags):
        parser = Parser("serve", "")
        parser.add_settings(ServerConfig)
        config = parser.settings(ServerConfig, parser.parse(shlex.split(flags)))
        model, pools = (
            Deployment(config.served[0], find(name), best_dtype="bfloat16"),
            Pools(config),
        )
        model.footprint = footprint(name, config.dtype, model.default_size)
        pools.placement.nodes["a"] = Node("a", "a", 64, 100, gpus, {"GPU": gpus})
        pools.placement.memory["a", True] = CARDS[card]
        pools.add(model)
        pools.decide(defaultdict(Load))
        if pools.why_never_serves(model) and (fitted := pools.refitted(model)):
            for leaving in pools.remove(model):
                pools.scaler.note_gone(leaving.worker)
            pools.add(model := fitted)
            pools.decide(defaultdict(Load))
        if refusal := pools.why_never_serves(model):
            return model, refusal
        assert not pools.scaler.unplaced
        tenants = defaultdict(list)
        for worker, device in pools.placement.devices.items():
            tenants[device.gpu].append(worker.stage)
        return model, {gpu: stages for gpu, stages in tenants.items() if gpu is not None}

    def place(name, card, gpus, flags=""):
        return asyncio.run(decide(name, card, gpus, f"--offload none {flags}"))

    return place


def assert_leaves_room(name, model, card, tenants):
    """By the published sizes, with half a gigabyte for each process's context."""
    for stages in tenants.values():
        taken = 0
        for pool in stages:
            limits, held = model.memory_limits(pool, True), model.stages[pool]
            each = {s: 1 if model.config.quantize and s == "denoiser" else 2 for s in held}
            weights = sum(1e9 * BILLIONS[name][stage] * each[stage] for stage in held)
            # A decode that has no room at all goes in tiles.
            running = (stage for stage in held if limits.get(stage, 1) > 0)
            activations = model.footprint.activations
            taken += 0.5e9 + max(
                min(limits.get(s, weights), weights) + activations[s] for s in running
            )
        assert taken < CARDS[card]


@pytest.mark.parametrize("name", MODELS)
def test_the_configs_have_the_published_sizes(place, name):
    model, _ = place(name, 80, 4)

    for stage in Stage:
        parts = (model.checkpoint.components[n] for n in model.checkpoint.weighted(stage))
        count = sum(part.parameters for part in parts) / 1e9
        assert count == pytest.approx(BILLIONS[name][stage], abs=0.011)
    assert 0.3e9 < model.footprint.activations["denoiser"] < model.footprint.activations["decoder"]


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", MODELS)
def test_what_is_accepted_has_room_and_what_a_refusal_names_would_start(place, name, card):
    for gpus in (1, 2, 4):
        for flags in ("", "--denoisers 4", "--encoders 0 --decoders 0", f"--denoisers 2 {HD}"):
            model, verdict = place(name, card, gpus, flags)
            if isinstance(verdict, dict):
                assert_leaves_room(name, model, card, verdict)
                continue
            here, _, more = verdict.partition("; on ")
            tries = [(gpus, named) for named in re.findall(r"`(.*?)`", here)]
            assert tries or "no setting would start it" in verdict
            tries += re.findall(r"(\d+) such GPUs it would start with `(.*?)`", more)
            tries += re.findall(r"as it is, it needs (\d+) such GPUs()", verdict)
            for count, named in tries:
                model, then = place(name, card, int(count), f"{flags} {named}")
                assert isinstance(then, dict), (verdict, then)
                assert_leaves_room(name, model, card, then)


def test_one_h100_takes_two_flux_denoisers_and_not_three(place):
    assert place("flux", 80, 1, "--denoisers 2")[1][0].count("denoiser") == 2

    refusal = place("flux", 80, 1, "--denoisers 3")[1]

    assert "more to work in" in refusal and "with `--denoisers 2`" in refusal


def test_flux_on_24_gb_is_told_how_it_would_start(place):
    refusal = place("flux", 24, 1)[1]

    assert "with `--offload auto`" in refusal
    assert "--quantize int8` (" in refusal and "as it is, it needs 2 such GPUs" in refusal


@pytest.mark.thorough
def test_wan_has_room_to_decode_on_two_cards_of_80_gb(place):
    assert "more to work in" in place("wan", 80, 1, HD)[1]
    assert len(place("wan", 80, 2, HD)[1]) == 2


def test_flux_starts_on_any_card_and_its_denoiser_gets_a_card_of_its_own_if_there_is_one(place):
    for card in CARDS:
        model, tenants = place("flux", card, 1, "--offload auto")
        assert_leaves_room("flux", model, card, tenants)
        assert len(model.route) == (1 if card < 48 else 3)

    model, tenants = place("flux", 12, 3, "--offload auto")
    assert list(tenants.values()) == [["denoiser"], ["encoder"], ["decoder"]]
    assert list(model.offloaded) == ["denoiser"]
    assert "start with `--denoisers 1`" in place("flux", 24, 1, "--offload auto --denoisers 2")[1]


@pytest.mark.parametrize("name", [name for name in MODELS if name != MODELS[1]])
def test_the_manuals_table_has_the_plans(place, name):
    found, _ = place(name, 80, 4)
    page = (Path(__file__).parents[3] / "docs/reference/offloading.md").read_text()

    for card in CARDS:
        lines = asyncio.run(plan_for(AUTOMATIC, found.checkpoint, found.footprint, 1, card))[1:]
        said = (line.partition(": ")[2] for line in lines[:3])
        cells = [re.sub(" with the denoiser, .* batch| while it computes", "", s) for s in said]
        assert f"| {card} | {' | '.join(cells)} |" in page


def test_a_limit_follows_another_programs_memory_down_and_back(place):
    model, _ = place("flux", 24, 1, "--offload auto")
    placement, first = Placement({}), model.offloaded[Stage.DENOISER]
    placement.nodes["a"] = Node("a", "a", 64, 100, 1, {"GPU": 1})
    placement.memory["a", True] = CARDS[24]

    for foreign in (5e9, 0):
        placement.note_free(DeviceId("a", 0), CARDS[24] - foreign, contexts=0, now=0)
        adjust_limits(model, placement, can_grow=False)

        assert model.offloaded[Stage.DENOISER] == pytest.approx(first - foreign, rel=1e-4)
