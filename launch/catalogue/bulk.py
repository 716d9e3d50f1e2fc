"""Runs a file of prompts. The output folder is the only record of how far the run has come."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from tqdm import tqdm

from engine import Job, JobError
from engine.errors import invalid
from engine.requests.prompt_syntax import read_prompts
from engine.requests.request import Request, inputs_in, settings_of, with_inputs
from launch.catalogue.errors import BadLine
from launch.catalogue.files import FORMATS, find_picture, folded, output_name
from launch.catalogue.prompt_file import FILENAME, PromptRow
from stages.media.rendering import CONTENT_TYPES
from stages.recipe import digest_of

LEAST_IN_FLIGHT = 32
RECORDS = ".triptych"
_FIRST_IN_DIGEST = ("image", "mask_image", "control_image")
"""Outputs are named by their digests, so those must not change."""
_AFFECTS_EVERY_ROW = ("unavailable", "unauthorized", "quota_exceeded")
LONGEST_QUOTA_WAIT = 60
"""A run waits out a quota by the minute, and stops at one by the day."""


@dataclass(frozen=True)
class Prompt:
    """A row of the file, checked and filled in."""

    line: int
    fields: dict[str, Any]
    from_flags: frozenset[str]
    """The fields that came from the command's flags, because the row leaves them out."""
    stems: tuple[str, ...]
    """The names of the output files, without the suffix, which may depend on the model."""
    suffix: str = ""
    digest: str | None = None
    """A row that has a `filename` has this digest of its settings, which is not in that name."""
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    status: str
    files: Sequence[str] = ()
    warnings: Sequence[str] = ()
    error: str | None = None


def plan(
    rows: Sequence[PromptRow],
    shared: Mapping[str, Any],
    model: str,
    lora_digest: Callable[[str, str | None], str | None] = lambda *_: None,
    beside: Path = Path(),
) -> list[Prompt]:
    """Check the rows and name their output files, or raise `BadLine`.

    `shared` has the fields for rows that leave them out, and pictures are files `beside` the table.
    A row is made again if the digest of its settings has changed. That covers its pictures' files,
    and `lora_digest(name, model)` of its LoRAs.
    """
    prompts, outputs, taken = [], 0, dict[str, int]()
    shared = {name: value for name, value in shared.items() if value is not None}
    first_seed = Request.parse(with_inputs(shared, lambda *_: ""), {}).seed or 0
    # If no row has a prompt, the file is for a model that takes none.
    prompted = any("prompt" in row.fields for row in rows)
    pictures = _PictureFiles(beside)
    for number, row in enumerate(rows, 1):
        given = dict(row.fields)
        try:
            name, suffix = output_name(given.pop(FILENAME)) if FILENAME in given else (None, "")
            given |= {"output_format": FORMATS[suffix.lower()]} if suffix else {}
            # A named row's seed comes from its name, so that no other row can change it.
            seed = first_seed + (zlib.crc32(folded(name).encode()) >> 1 if name else outputs)
            fields = with_inputs(given, pictures.as_digest)
            request = Request.parse(
                fields, with_inputs(shared, pictures.as_digest) | {"seed": seed}
            )
            if prompted and request.prompt is None:
                raise invalid("prompt", "field required")
            digest = _digest(request, model, lora_digest)
        except JobError as error:
            raise BadLine(row.line, error) from None
        words = re.sub(r"[^a-z0-9]+", "-", (request.prompt or "").lower())[:40].strip("-")
        stem = name or "-".join(filter(None, (f"{number:05}", words, digest)))
        stems = tuple(f"{stem}-{i}" for i in range(request.n)) if request.n > 1 else (stem,)
        for stem in stems:
            if (line := taken.setdefault(folded(stem), row.line)) != row.line:
                raise BadLine(row.line, f"filename: line {line} has {stem!r} too")
        # `n` is sent even when it is 1, because a server's own default could add outputs.
        fields = request.model_dump(exclude_defaults=True) | {"n": request.n}
        fields = with_inputs(fields, pictures.as_file)
        from_flags = frozenset(shared.keys() - given.keys())
        prompts.append(
            Prompt(row.line, fields, from_flags, stems, suffix, name and digest, row.own)
        )
        outputs += 0 if name else request.n
    return prompts


class _PictureFiles:
    """While a row is checked, a digest stands for each file, so that none is held in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._digest_of = folder, functools.cache(digest_of)
        self._files: dict[str, Path] = {}

    def as_digest(self, field: str, value: Any) -> Any:
        if not isinstance(file := find_picture(self._folder, field, value), Path):
            return value
        self._files[key := f"{self._digest_of(file)}:{len(self._files)}"] = file
        return key

    def as_file(self, _: str, value: Any) -> Any:
        return self._files.get(value, value) if isinstance(value, str) else value


def _digest(
    request: Request, model: str, lora_digest: Callable[[str, str | None], str | None]
) -> str:
    settled = request.settled().model_dump(exclude_defaults=True)
    settled = with_inputs(
        settled, lambda _, p: re.sub(r":\d+$", "", p) if isinstance(p, str) else p
    )
    decisive = [settings_of(settled, request.model or model), *map(settled.get, _FIRST_IN_DIGEST)]
    decisive += (
        lora_digest(lora.name, request.model) for lora in read_prompts(request).request.lora or ()
    )
    decisive += (
        p for number, field, p in inputs_in(settled) if number or field not in _FIRST_IN_DIGEST
    )
    for phase in request.then or ():
        own = phase.get("model") or request.model
        decisive += (lora_digest(lora["name"], own) for lora in phase.get("lora") or ())
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:8]


def refuse_overwriting(prompts: Sequence[Prompt], folder: Path) -> None:
    """Raise `BadLine` if an output could take the place of a picture that some row starts from."""
    files = (p for prompt in prompts for *_, p in inputs_in(prompt.fields) if isinstance(p, Path))
    inputs = {file.resolve() for file in files}
    for prompt in prompts:
        for stem in prompt.stems:
            for suffix in (
                [prompt.suffix] if prompt.suffix else (f".{name}" for name in CONTENT_TYPES)
            ):
                if (file := folder / f"{stem}{suffix}").resolve() in inputs:
                    raise BadLine(prompt.line, f"filename: {file} is an input; give another --out")


def finished(prompts: Iterable[Prompt], folder: Path) -> dict[int, Outcome]:
    """Give the outcome, by line, of each row whose outputs are in the folder."""
    present = {file.stem: file.name for file in folder.iterdir() if file.stat().st_size}
    outcomes = {}
    for prompt in prompts:
        if not prompt.digest:
            if present.keys() >= set(prompt.stems):
                outcomes[prompt.line] = Outcome("succeeded", [present[s] for s in prompt.stems])
            continue
        with contextlib.suppress(OSError, ValueError, KeyError):
            record = json.loads(_record_of(prompt, folder).read_bytes())
            is_whole = all((folder / name).stat().st_size for name in record["files"])
            if is_whole and record["digest"] == prompt.digest + prompt.suffix:
                outcomes[prompt.line] = Outcome("succeeded", record["files"], record["warnings"])
    return outcomes


def _record_of(prompt: Prompt, folder: Path) -> Path:
    """This file says with which settings a named row's outputs were made."""
    return folder / RECORDS / f"{prompt.stems[0]}.json"


def in_flight(status: Mapping[str, Any]) -> int:
    """Return enough jobs to fill every denoiser slot twice, as far as the queue has room."""
    slots = sum(worker["slots"] for worker in status["workers"] if worker["stage"] == "denoiser")
    return int(min(max(2 * slots, LEAST_IN_FLIGHT), slots + status["queue"]["capacity"]))


def run(
    prompts: list[Prompt], make: Callable[..., Job], folder: Path, threads: int, bar: "tqdm[Any]"
) -> Iterator[tuple[int, Outcome]]:
    """Yield each row's line and outcome as it ends. Raise a `JobError` that would fail them all."""

    def attempt(prompt: Prompt) -> tuple[Prompt, Job | JobError]:
        while True:
            try:
                return prompt, make(**prompt.fields)
            except JobError as error:
                too_long = (error.retry_after or 0) > LONGEST_QUOTA_WAIT
                if not error.retry_after or (too_long and error.code == "quota_exceeded"):
                    return prompt, error
                time.sleep(error.retry_after)

    warned = set[str]()
    # A ThreadPool does not wait for its threads as an executor does, so Ctrl-C ends their jobs at
    # once.
    with ThreadPool(min(threads, len(prompts))) as pool:
        for prompt, result in pool.imap_unordered(attempt, prompts):
            if isinstance(result, Job):
                outcome = _save(result, prompt, folder)
                notes = [f"warning: {text}" for text in result.warnings if text not in warned]
                warned.update(result.warnings)
            elif result.code in _AFFECTS_EVERY_ROW or result.param in prompt.from_flags:
                raise result
            else:
                outcome, notes = Outcome("failed", error=str(result)), [str(result)]
            for note in notes:
                bar.write(f"line {prompt.line}: {note}", sys.stderr)
            bar.update()
            yield prompt.line, outcome


def _save(job: Job, prompt: Prompt, folder: Path) -> Outcome:
    """Write the outputs. A file gets its final name only once it is complete."""
    record, names = _record_of(prompt, folder), []
    record.unlink(missing_ok=True)
    samples = itertools.groupby(job.outputs, lambda output: output.seed)
    for stem, (_, outputs) in zip(prompt.stems, samples, strict=True):
        for place, output in enumerate(outputs):
            names.append(f"{stem}{f'.{place}' * bool(place)}{prompt.suffix or output.suffix}")
            _write(folder / names[-1], output.data)
    if prompt.digest:
        noted = {"digest": prompt.digest + prompt.suffix, "files": names, "warnings": job.warnings}
        _write(record, json.dumps(noted).encode())
    return Outcome("succeeded", names, job.warnings)


def _write(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    part = file.with_name(f".{file.stem}.part")
    part.write_bytes(data)
    part.replace(file)
