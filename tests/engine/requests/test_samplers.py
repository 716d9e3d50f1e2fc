"""Samplers' usual names on flow-matching models, whose schedulers are of other classes."""

import pytest

from engine import JobError
from engine.requests.samplers import find_scheduler
from stages import Encoder
from stages.probe.interface import find_interface


@pytest.fixture(scope="module")
def interface(checkpoint):
    return find_interface(Encoder(checkpoint("flux")).runner)[0]


def test_a_name_gives_the_samplers_form_for_flows_with_the_models_own_shift(interface):
    euler, options = find_scheduler("Euler", interface, "scheduler")
    assert (euler, options["shift"]) == ("FlowMatchEulerDiscreteScheduler", interface.flow_shift)
    assert find_scheduler("dpmpp_2m", interface, "scheduler")[1]["use_flow_sigmas"]


def test_one_that_has_no_such_form_is_refused(interface):
    with pytest.raises(JobError, match="no Euler a for a flow-matching model"):
        find_scheduler("Euler a", interface, "scheduler")


def test_flux_is_known_to_take_a_step_at_any_strength_above_0(interface):
    assert interface.tasks["image"].strength_rounding == "up"
