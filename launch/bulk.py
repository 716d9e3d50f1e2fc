"""Runs a file of prompts. The output folder is the only record of how far the run has come."""

import hashlib
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from tqdm import tqdm

from engine import Job, JobError
from engine.requests.request import PICTURE_FIELDS, Request, settings_of
from launch.prompt_file import BadLine, PromptRow

LEAST_IN_FLIGHT = 32
_AFFECTS_EVERY_ROW = ("unavailable", "unauthorized")


@dataclass(frozen=True)
class Prompt:
    """A row of the file, checked and filled in."""

    line: int
    fields: dict[str, Any]
    from_flags: frozenset[str]
    """The fields that came from the command's flags, because the row leaves them out."""
    stems: tuple[str, ...]
    """The names of the output files, without the suffix, which depends on the model."""


def plan(
    rows: Sequence[PromptRow],
    shared: Mapping[str, Any],
    model: str,
    lora_digest: Callable[[str, str | None], str | None] = lambda *_: None,
) -> list[Prompt]:
    """Check the rows and name their output files, or raise `BadLine`.

    `shared` has the fields for rows that leave them out. A file name ends in a digest of the
    settings, so that a changed row is made again. The digest includes `lora_digest(name, model)`,
    so a row is also made again if its LoRA file has changed.
    """
    prompts, outputs = [], 0
    shared = {name: value for name, value in shared.items() if value is not None}
    first_seed = Request.parse(shared, {}).seed or 0
    # If no row has a prompt, the file is for a model that takes none.
    prompted = any("prompt" in row.fields for row in rows)
    for number, row in enumerate(rows, 1):
        try:
            request = Request.parse(row.fields, {**shared, "seed": first_seed + outputs})
            settled = request.settled().model_dump(exclude_defaults=True)
        except JobError as error:
            raise BadLine(row.line, error) from None
        if prompted and request.prompt is None:
            raise BadLine(row.line, "prompt: field required")
        decisive = settings_of(settled, request.model or model), *map(settled.get, PICTURE_FIELDS)
        decisive += tuple(lora_digest(lora.name, request.model) for lora in request.lora or ())
        digest = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:8]
        words = re.sub(r"[^a-z0-9]+", "-", (request.prompt or "").lower())[:40].strip("-")
        stem = "-".join(filter(None, (f"{number:05}", words, digest)))
        stems = tuple(f"{stem}-{i}" for i in range(request.n)) if request.n > 1 else (stem,)
        # `n` is sent even when it is 1, because a server's own default could add outputs.
        fields = request.model_dump(exclude_defaults=True) | {"n": request.n}
        from_flags = frozenset(shared.keys() - row.fields.keys())
        prompts.append(Prompt(row.line, fields, from_flags, stems))
        outputs += request.n
    return prompts


def unfinished(prompts: Iterable[Prompt], folder: Path) -> list[Prompt]:
    present = {file.stem for file in folder.iterdir() if file.stat().st_size}
    return [prompt for prompt in prompts if not present.issuperset(prompt.stems)]


def in_flight(status: Mapping[str, Any]) -> int:
    """Return enough jobs to fill every denoiser slot twice, as far as the queue has room."""
    slots = sum(worker["slots"] for worker in status["workers"] if worker["stage"] == "denoiser")
    return int(min(max(2 * slots, LEAST_IN_FLIGHT), slots + status["queue"]["capacity"]))


def run(
    prompts: list[Prompt], make: Callable[..., Job], folder: Path, threads: int, bar: "tqdm[Any]"
) -> int:
    """Run the prompts and return how many failed. Raise a `JobError` that would fail them all."""

    def attempt(prompt: Prompt) -> tuple[Prompt, Job | JobError]:
        while True:
            try:
                return prompt, make(**prompt.fields)
            except JobError as error:
                if not error.retry_after:
                    return prompt, error
                time.sleep(error.retry_after)

    failed, warned = 0, set[str]()
    # A ThreadPool does not wait for its threads as an executor does, so Ctrl-C ends their jobs at
    # once.
    with ThreadPool(min(threads, len(prompts))) as pool:
        for prompt, result in pool.imap_unordered(attempt, prompts):
            if isinstance(result, Job):
                _save(result, prompt, folder)
                notes = [f"warning: {text}" for text in result.warnings if text not in warned]
                warned.update(result.warnings)
            elif result.code in _AFFECTS_EVERY_ROW or result.param in prompt.from_flags:
                raise result
            else:
                failed, notes = failed + 1, [str(result)]
            for note in notes:
                bar.write(f"line {prompt.line}: {note}", sys.stderr)
            bar.update()
    return failed


def _save(job: Job, prompt: Prompt, folder: Path) -> None:
    """Write the outputs. A file gets its final name only once it is complete."""
    for stem, output in zip(prompt.stems, job.outputs, strict=True):
        part = folder / f".{stem}.part"
        part.write_bytes(output.data)
        part.replace(folder / f"{stem}{output.suffix}")
