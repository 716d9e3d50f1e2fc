"""A cancel reaches a sample in the middle of a forward pass."""

import threading
from contextlib import nullcontext

from engine.worker.model_thread import ModelThread
from engine.worker.protocol import Assignment, Failure, LoadSpec, Receipt
from stages.checkpoint import STAGES, Checkpoint
from stages.demo import CHECKPOINT
from stages.media.rendering import OutputSpec
from stages.options import Options
from stages.work import Work


def test_a_cancelled_samples_pass_ends_at_its_next_block_and_the_next_sample_runs():
    thread = ModelThread(lambda _: None, nullcontext())
    began, go_on, ends = threading.Event(), threading.Event(), []
    load_spec = LoadSpec("m", Checkpoint.find(CHECKPOINT), frozenset(STAGES), Options(), False, {})
    thread.call(lambda: thread.load(load_spec)).result()
    unet = thread.runner.model.interceptors.modules["unet"]
    unet.conv_in.register_forward_hook(lambda *_: began.set() or (go_on.wait(60) and None))
    unet.conv_out.register_forward_hook(lambda *_: ends.append(None))

    def begin(attempt):
        work = Work({"prompt": "", "num_inference_steps": 2}, 1)
        assignment = Assignment(
            attempt=attempt,
            model="m",
            load_spec=None,
            arguments={},
            recipe=work.recipe,
            seed=1,
            output_spec=OutputSpec(),
            source_bytes=0,
            threads=None,
        )
        return thread.begin(assignment, work)

    result = begin(1)
    began.wait(60)
    thread.abort(1)
    go_on.set()

    assert isinstance(result.result(60)[1], Failure) and not ends
    assert isinstance(begin(2).result(60)[1], Receipt) and len(ends) == 2
