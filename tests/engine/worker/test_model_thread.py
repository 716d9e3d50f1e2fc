"""A cancel reaches a sample in the middle of a forward pass."""

import threading

from engine.worker.model_thread import ModelThread
from engine.worker.protocol import Assignment, LoadSpec
from stages.checkpoint import STAGES, Checkpoint
from stages.demo import CHECKPOINT
from stages.media.rendering import OutputSpec
from stages.options import Options
from stages.work import Work


def test_a_cancelled_samples_pass_ends_at_its_next_block_and_the_next_sample_runs():
    thread, began, go_on, ends = (
        ModelThread(lambda _: None),
        threading.Event(),
        threading.Event(),
        [],
    )
    load_spec = LoadSpec("m", Checkpoint.find(CHECKPOINT), frozenset(STAGES), Options(), False, {})
    thread.call(lambda: thread.load(load_spec)).result()
    unet = thread.runner.model.interceptors.modules["unet"]
    unet.conv_in.register_forward_hook(lambda *_: began.set() or (go_on.wait(60) and None))
    unet.conv_out.register_forward_hook(lambda *_: ends.append(None))

    def begin(attempt):
        work = Work({"prompt": "", "num_inference_steps": 2}, 1)
        assignment = Assignment(attempt, "m", None, {}, work.recipe, 1, OutputSpec(), 0, (), None)
        return thread.begin(assignment, work)

    result = begin(1)
    began.wait(60)
    thread.abort(1)
    go_on.set()

    assert result.result(60)[1].error and not ends
    assert not begin(2).result(60)[1].error and len(ends) == 2
