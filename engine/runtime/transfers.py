"""Moving large files between the serving machine and a worker, a piece at a time."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.errors import JobError, invalid
from engine.executors.executor import WorkerClient, WorkerRaised
from engine.worker.protocol import Assignment, Failure, Header, Lacking
from engine.worker.worker import Worker
from stages.media.files import PIECE_BYTES, LocalFile
from stages.media.rendering import Rendered
from stages.recipe import Lora

log = logging.getLogger(__name__)

_trials = itertools.count(-1, -1)
"""A worker keeps its copies by attempt, and no attempt has a negative number."""


async def run(
    worker: WorkerClient, assignment: Assignment, source: list[Any]
) -> tuple[Any, Header]:
    """Have the worker run a hand-out. It is sent the inputs that it cannot open by their paths."""
    while True:
        payload, header = await worker.request(Worker.run, assignment, source)
        if not isinstance(header, Lacking):
            return payload, header
        try:
            for file in header.files:
                await _send(worker, assignment.attempt, file)
        except (OSError, WorkerRaised) as error:
            worker.send(Worker.release, assignment.attempt)
            if isinstance(error, WorkerRaised):
                raise
            return None, Failure(
                invalid(None, f"an upload or a LoRA cannot be read: {error.strerror}")
            )


async def try_lora(worker: WorkerClient, model: str, lora: Lora) -> list[str] | JobError:
    trial = next(_trials)
    try:
        while isinstance(answer := await worker.call(Worker.try_lora, trial, model, lora), Lacking):
            await _send(worker, trial, answer.files[0])
    finally:
        worker.send(Worker.release, trial)
    return answer


async def collect(
    worker: WorkerClient, attempt: int, reference: Any, folder: Path, is_wanted: Callable[[], bool]
) -> Rendered:
    """Fetch a sample's outputs. Those that the worker has on its disk go into `folder`."""
    rendered: Rendered = await worker.fetch(reference)
    if not any(media.file for media in rendered.outputs):
        return rendered
    outputs = list(rendered.outputs)
    for index, media in enumerate(rendered.outputs):
        while media.file and is_wanted():
            try:
                outputs[index] = replace(media, file=await _fetch(worker, attempt, index, folder))
                break
            except OSError as error:
                log.error("cannot keep an output, and will keep trying: %s", error.strerror)
                await asyncio.sleep(5)
    worker.send(Worker.release, attempt)
    return Rendered(tuple(outputs))


async def _send(worker: WorkerClient, attempt: int, file: LocalFile) -> None:
    for start in itertools.count(0, PIECE_BYTES):
        piece = await asyncio.to_thread(file.read, start, PIECE_BYTES)
        await worker.call(Worker.receive, attempt, file, start, piece)
        if len(piece) < PIECE_BYTES:
            return


async def _fetch(worker: WorkerClient, attempt: int, index: int, folder: Path) -> LocalFile:
    file, start = LocalFile.temporary(folder), 0
    while piece := await worker.call(Worker.read, attempt, index, start):
        await asyncio.to_thread(file.write, start, piece)
        start += len(piece)
    return file
