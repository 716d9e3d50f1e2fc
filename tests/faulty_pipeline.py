"""Stable Diffusion with faults on demand. This file is copied into a checkpoint as its own code.

A fault is armed by a file in the checkpoint's `faults` folder, named for the component in which it
is to happen. The prompt `die` kills every denoiser that it meets, and `unpicklable` spoils its
own cursors.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline

SLOW_SECONDS = 6
"""It is twice the stall timeout of the tests that use it."""


class FaultyPipeline(StableDiffusionPipeline):
    @classmethod
    def from_pretrained(cls, folder, **options):
        pipeline = super().from_pretrained(folder, **options)
        faults = Path(folder) / "faults"
        if (faults / "load").exists():
            raise OSError("the disk is on fire")
        parts = {
            "encoder": pipeline.text_encoder,
            "unet": pipeline.unet,
            "vae": pipeline.vae.decoder,
        }
        for name, part in parts.items():
            part.register_forward_pre_hook(functools.partial(strike, faults / name, []))
        return pipeline

    def __call__(
        self,
        prompt: str,
        num_inference_steps: int = 12,
        width: int = 32,
        height: int = 32,
        generator=None,
        output_type="np",
    ):
        def after_step(_, step, timestep, tensors):
            if prompt == "die" and step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            if prompt == "unpicklable":
                self.scheduler.lock = threading.Lock()
            return tensors

        return super().__call__(
            prompt,
            height,
            width,
            num_inference_steps,
            generator=generator,
            output_type=output_type,
            callback_on_step_end=after_step,
        )


def strike(file, calls, module, inputs):
    """The file holds a fault's name, and a number whose meaning depends on the fault."""
    try:
        fault, number = file.read_text().split()
    except FileNotFoundError:
        return calls.clear()
    calls.append(None)
    if fault == "memory":
        if inputs[0].numel() > int(number):
            raise torch.OutOfMemoryError("CUDA out of memory")
    elif fault == "wait":
        while file.exists():
            time.sleep(0.02)
    elif len(calls) < int(number):
        time.sleep(0.005)
    else:
        with contextlib.suppress(FileNotFoundError):
            file.unlink()  # so that it happens once, to one worker
            ONCE[fault](module)


def poison(_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def crawl(unet):
    """A slow step, in which no block takes more than a quarter of the time."""
    blocks = [*unet.down_blocks, *unet.up_blocks]
    hooks = []

    def dawdle(*_):
        hooks.pop(0).remove()
        time.sleep(SLOW_SECONDS / len(blocks))

    hooks += [block.register_forward_pre_hook(dawdle) for block in blocks]


def compile_slowly(_):
    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(SLOW_SECONDS) or graph)(
        torch.ones(1)
    )


ONCE = {
    "die": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda _: time.sleep(10**6),
    "poison": poison,
    "crawl": crawl,
    "compile": compile_slowly,
}
