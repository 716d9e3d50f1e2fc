import asyncio
from unittest import mock

import numpy as np
import pytest
import torch

from engine.errors import JobError
from engine.worker.screening import Screening
from stages.media.made import Made
from stages.media.rendering import OutputSpec
from stages.moderation.policy import Classifier, Moderation


class Brightness:
    """Scores a picture by its first level, and fails on a white one."""

    def __init__(self):
        self.passes = []

    def prepare(self, images):
        return {"levels": torch.tensor([[image.getpixel((0, 0))[0] / 255] for image in images])}

    def scores(self, parts):
        self.passes.append(len(levels := torch.cat([part["levels"] for part in parts])))
        if levels.max() == 1:
            raise ValueError("too bright")
        return levels.tolist()


def judged(arrays, spec=OutputSpec(), preview=False):  # noqa: B008
    """The model's thread is busy until each array has something waiting for it."""
    moderator, calls = Brightness(), asyncio.Queue()
    screening = Screening(calls.put_nowait, lambda step: (step(), 6.0))
    with mock.patch("engine.worker.screening.Moderator", return_value=moderator):
        screening.load("m", Moderation(Classifier("", None, False, 0), ((0, "bright", 0.5),)), None)

    async def model_thread():
        for call in [await calls.get() for _ in arrays]:
            call()
        while True:
            (await calls.get())()

    async def judge():
        serving = asyncio.create_task(model_thread())
        asked = (screening.judge("m", Made([array]), spec, preview) for array in arrays)
        verdicts = await asyncio.gather(*asked, return_exceptions=True)
        serving.cancel()
        return verdicts

    return asyncio.run(judge()), moderator.passes


def grey(level, *frames):
    return np.full((*frames, 4, 4, 3), level)


def test_pictures_that_wait_together_share_a_pass_and_its_cost():
    verdicts, passes = judged([grey(0.1), grey(0.9), grey(0.3)])

    assert (verdicts, passes) == ([([None], 2), (["bright"], 2), ([None], 2)], [3])


def test_a_preview_is_held_to_half_the_threshold():
    assert judged([grey(0.2), grey(0.3)], preview=True)[0] == [([None], 3), (["bright"], 3)]


def test_a_picture_that_fails_the_classifier_fails_alone():
    [failure, verdict], _ = judged([grey(1.0), grey(0.1)])

    assert isinstance(failure, JobError) and verdict == ([None], 6)


@pytest.mark.parametrize("second", [0, 7, 29])
def test_any_whole_second_of_a_video_is_seen(second):
    video = grey(0.1, 300)
    video[10 * second :][:10] = 0.9

    [(labels, _)], passes = judged([video], OutputSpec("mp4", fps=10))

    assert labels == ["bright"] and sum(passes) <= 31 and max(passes) == 16
