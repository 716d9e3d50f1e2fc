"""A worker's first requests: one small one for each task, handed on from stage to stage."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from stages.batching.runner import Runner
from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.errors import CannotSplit, CheckpointError, one_line
from stages.features import tiling
from stages.media.made import Made
from stages.probe.capabilities import find_unused, probe_capabilities, shrink
from stages.probe.examples import default_request, sample_rate
from stages.probe.interface import NOT_MEDIA, find_interface, first_work
from stages.probe.results import Capabilities, DefaultSize, Interface, ProbeResults, size_arguments
from stages.runtime.devices import release_memory
from stages.runtime.faults import is_out_of_memory, poisons_device
from stages.work import Work

log = logging.getLogger(__name__)

Works = Mapping[str, Work]

_SIZES = ("width", "height", "max_area", "num_frames")
_SOUND_MAKERS = ("vocoder", "sound_tokenizer", "audio_vae", "vae")
"""The first of these components that a model has decides the rate of its sound."""
FULL_SIZE = "full size"
"""The work of the default size has this key, beside the works of the tasks."""


def warm_up(
    runner: Runner, works: Works, known: ProbeResults, first: bool, size: DefaultSize | None = None
) -> tuple[Works, ProbeResults]:
    """Probe the `works` that the stage before gave. Only a stage's `first` worker probes them all.

    A task that fails is removed from the interface. The first task is the model's own, and its
    failure is raised. With a `size`, a request of the default size is probed too.
    """
    full, works = works.get(FULL_SIZE), {t: work for t, work in works.items() if t != FULL_SIZE}
    interface, capabilities = known.interface, known.capabilities
    if ENCODER in runner.model.stages and interface:
        works = {next(iter(interface.tasks)): first_work(runner)}
    elif ENCODER in runner.model.stages:
        interface, works = find_interface(runner)
    assert interface
    (own, work), *others = works.items()
    work, capabilities, made = _take_through(runner, work, capabilities)
    interface, done = (
        _with_output(runner, interface, work, made) if made else interface,
        {own: work},
    )
    small = {name: work.arguments[name] for name in _SIZES if name in work.arguments}
    for task, work in others if first else ():
        # A task that fails at the size which suits the model is not tried again at its full size.
        taken = runner.model.interceptors_for(work.recipe).parameters
        sizes = {name: value for name, value in small.items() if name in taken}
        work = replace(work, arguments={**sizes, **work.arguments})
        try:
            done[task], found, _ = _take_through(runner, work, None)
            _require_no_less(found or Capabilities(), capabilities or Capabilities())
        except Exception as error:
            if poisons_device(error):
                raise
            done.pop(task, None)
            interface = interface.without(task, one_line(error))
    if first and ENCODER not in runner.model.stages:
        for task, work in done.items():
            interface = _with_unused(runner, interface, task, work)
    if size and (full := _probe_full_size(runner, full, interface, size)):
        done[FULL_SIZE] = full
    release_memory(runner.model.device)
    return done, ProbeResults(interface, capabilities)


def _take_through(
    runner: Runner, work: Work, capabilities: Capabilities | None
) -> tuple[Work, Capabilities | None, Made | None]:
    """Run the work through this worker's stages. Also give what it made, if it is decoded."""
    stages = runner.model.stages
    if runner.whole:
        work, run = shrink(runner, work)
        capabilities = Capabilities("it runs whole", "it runs whole")
    elif DENOISER in stages and capabilities:
        work = shrink(runner, work, stages - {DECODER})[1].work()
    elif DENOISER in stages:
        capabilities, work = probe_capabilities(runner, work)
    if DECODER not in stages:
        return work, capabilities, None
    run = run if runner.whole else runner.complete([work])[0]
    made = Made.of(run.result)
    for pixels in map(np.asarray, made.pictures):
        if pixels.ndim not in (3, 4) or pixels.shape[-1] > 4:
            raise CheckpointError(NOT_MEDIA)
        if pixels.min() < -0.01 or pixels.max() > 1.01:
            raise CheckpointError(f"{NOT_MEDIA}: its values are not between 0 and 1")
    return work, capabilities, made


def _with_output(runner: Runner, interface: Interface, work: Work, made: Made) -> Interface:
    """Add what only the output shows, such as the size of a pipeline that takes no size."""
    if made.sound is not None:
        rate = sample_rate(runner.model.interceptors, _SOUND_MAKERS)
        if not rate:
            raise CheckpointError("it makes sound, and none of its configs has a sampling rate")
        interface = replace(interface, sample_rate=rate, sound_only=not made.pictures)
    if not made.pictures:
        return interface
    (name, own), shape = next(iter(interface.tasks.items())), made.pictures[0].shape
    if not size_arguments(own.parameters, 0, 0):
        if not own.keywords:
            interface = interface.with_task(name, default_size=(shape[-2], shape[-3]))
        # A pipeline that takes a `resolution` makes that, however large its picture is.
        elif "image" in own.keywords and "resolution" not in own.parameters:
            factor = shape[-2] // work.arguments[own.keywords["image"]].width
            interface = interface.with_task(name, enlarges=max(1, factor))
    return replace(interface, video=len(shape) == 4)


def _with_unused(runner: Runner, interface: Interface, name: str, finished: Work) -> Interface:
    task, stage = interface.tasks[name], DENOISER if DENOISER in runner.model.stages else DECODER
    # Only one of the ControlNets is tried, and the others may heed their pictures more.
    tried = [
        k for field, k in task.keywords.items() if (field, stage) != ("control_image", DENOISER)
    ]
    unused = find_unused(runner, finished, tried)
    return interface.with_task(name, unused={**task.unused, stage: unused}) if unused else interface


def _require_no_less(found: Capabilities, promised: Capabilities) -> None:
    """Refuse a task with fewer capabilities: a denoiser batches and pauses all tasks alike."""
    for name, reason in vars(found).items():
        if reason and not vars(promised)[name]:
            raise CannotSplit(reason)


def _probe_full_size(
    runner: Runner, work: Work | None, interface: Interface, size: DefaultSize
) -> Work | None:
    """Take one step and decode once at the default size, so that too small a GPU is never ready.

    `work` is what the stage before gave back. None, there or as the result, means that the probe
    could not be made.
    """
    if ENCODER in runner.model.stages:
        multiples = interface.size_multiple, interface.frame_multiple
        task, steps = next(iter(interface.tasks)), 2 if runner.whole else None
        arguments = default_request(runner.model.interceptors, task, size, steps, *multiples)
        work = Work(arguments, seed=0)
    try:
        return work and _step_and_decode(runner, work)
    except Exception as error:
        if poisons_device(error):
            raise
        if is_out_of_memory(error):
            raise CheckpointError(
                "its GPU has no room for a request of the default size; use fewer workers on it, "
                f"or a smaller --default size=WIDTHxHEIGHT: {one_line(error)}"
            ) from None
        log.warning("a request of the default size could not be tried: %s", one_line(error))
        return None


def _step_and_decode(runner: Runner, work: Work) -> Work:
    stages = runner.model.stages
    if not runner.whole and stages != {DECODER}:
        [run] = runner.complete([work], stages - {DECODER}, steps=1)
        # The estimate is a cursor past every step, from which a decoder can go on.
        work = replace(run.work(), cursor=run.estimate() if DENOISER in stages else None)
    if DECODER in stages and tiling.WARNING in runner.complete([work])[0].warnings:
        log.warning("at the default size there is only room to decode in tiles")
    return work
