import pytest

from dispatch.admission.admission import Admission
from dispatch.messages import JobId, Submitted


@pytest.fixture
def admission():
    """Two jobs are running at 10 units of work a second, with 80 s and 8 s to go."""
    admission = Admission(10_000, 10**6)
    for name, work in [("long", 900), ("short", 180)]:
        admission.admit(Submitted(job := JobId("", name), work=work), None, 0)
        admission.start(job, 0)
        admission.forecast.advance(job, 0, 0)
        admission.forecast.advance(job, 100 / work, 10)
    return admission


def waits(admission, works):
    jobs = [JobId("", str(number)) for number in range(len(works))]
    for job, work in zip(jobs, works, strict=True):
        admission.admit(Submitted(job, work=work), None, 10)
    return [admission.estimated_wait(job, admission.position(job), 10) for job in jobs]


def test_a_job_waits_for_the_first_place_that_the_work_ahead_leaves_free(admission):
    assert waits(admission, [1000, 10, 10]) == pytest.approx([8, 80, 81])


def test_far_back_the_jobs_ahead_count_as_average_ones(admission):
    assert waits(admission, [100] * 1000)[-1] == pytest.approx((88 + 999 * 10) / 2, rel=0.01)


def test_a_job_that_has_ended_holds_nobody_up(admission):
    admission.release(JobId("", "short"))

    assert waits(admission, [10]) == pytest.approx([80])
