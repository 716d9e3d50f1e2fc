import subprocess
import sys

DRIVE_FROM_EVERY_DEPTH = """
import torch
from greenlet import getcurrent, greenlet
from stages.runtime.stacks import launch, under_root

def at_depth(depth, function):
    # Through `map`, because a call from Python to Python takes no C stack.
    return next(map(at_depth, [depth - 1], [function])) if depth else function()

def fail_in_torch():
    while True:
        getcurrent().parent.switch()
        try:
            torch.empty(2**50)
        except RuntimeError:
            print("raised")

def drive():
    for started_at in range(6):
        sample = greenlet(fail_in_torch)
        at_depth(started_at, lambda: launch(sample))
        for depth in range(10):
            at_depth(depth, lambda: (torch.ones(8).softmax(0), sample.switch()))

under_root(drive)
"""


def test_an_error_in_torch_is_an_exception_wherever_its_greenlet_is_resumed_from():
    ended = subprocess.run([sys.executable, "-c", DRIVE_FROM_EVERY_DEPTH], capture_output=True)

    assert (ended.returncode, ended.stdout.count(b"raised")) == (0, 60)
