"""Make images, videos or sound: on a server if --url is given, else with an engine of its own."""

import argparse
import base64
import functools
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from engine import Client, Config, Job, JobError
from engine.models.loras import Loras
from engine.requests.request import INPUT_FIELDS, Request, with_inputs
from engine.telemetry import job_log
from launch.catalogue import bulk
from launch.catalogue.errors import BadLine
from launch.catalogue.files import FORMATS
from launch.catalogue.manifest import write_manifest
from launch.catalogue.prompt_file import read_prompts
from launch.flags import Parser, fail, flag_of, positive
from launch.process import failing_in_one_line, interrupt_once, show_log
from stages.media.fields import FURTHER_INPUTS

if TYPE_CHECKING:
    from engine.engine import Engine

_FIELDS = ["seed", "n", "size", "width", "height", "num_inference_steps", "guidance_scale"]
"""The request fields that have a flag of the same name."""
_FIELDS += ["negative_prompt", "class_label", "strength", "num_frames", "fps", "duration"]
_FIELDS += ["upscale", "prompt_syntax"]
_SHORT_FLAGS = {"n": ["-n"], "num_inference_steps": ["--steps"], "num_frames": ["--frames"]}


def main(argv: list[str] | None = None) -> None:
    parser = Parser("generate", __doc__)
    add = parser.add_argument
    add("prompt", nargs="?", help="if the model takes one")
    add("-o", "--output", type=Path, metavar="FILE", help="out.png, out.mp4 or out.wav")
    add("--prompts", type=Path, metavar="FILE", help="text, CSV, .xlsx or JSONL")
    add("--out", type=Path, metavar="DIR", help="for the outputs of --prompts")
    add("--manifest", type=Path, metavar="FILE", help="a CSV of what became of each row")
    add("--concurrency", type=positive(int), metavar="N", help="jobs at once; by default, plenty")
    picture = functools.partial(add, type=_as_base64, metavar="FILE")
    picture("--image", action="append", help="to start from, or to edit")
    picture("--mask", "--mask-image", dest="mask_image", help="white or transparent repaints")
    picture("--control-image", action="append", help="for a ControlNet")
    picture("--ip-adapter-image", action="append", help="for an IP-Adapter")
    for name in FURTHER_INPUTS:
        add(
            flag_of(name),
            type=_readable,
            metavar="FILE",
            help=Request.model_fields[name].description,
        )
    add("--url", help="a running server")
    add("--api-key", help="for that server; or set TRIPTYCH_API_KEY")
    for name in _FIELDS:
        add(*_SHORT_FLAGS.get(name, ()), flag_of(name), dest=name, metavar="VALUE")
    parser.add_set_flag("any other request field")
    parser.add_settings(Config)
    options = parser.parse(argv)

    config = None if options.url else parser.settings(Config, options)
    # Only the demo is known to need a prompt. For any other model, the engine decides.
    lacking = config and not (config.model or config.models) and options.prompt is None
    if options.prompt is not None if options.prompts else lacking:
        parser.error("give either a prompt, or --prompts FILE")
    if bool(options.prompts) != bool(options.out) or (options.prompts and options.output):
        parser.error("--prompts FILE goes with --out DIR, and one prompt with -o FILE")

    names = [*_FIELDS, *INPUT_FIELDS]
    fields = {name: getattr(options, name) for name in names} | parser.pairs("--set", options.set)
    if options.url and options.model:
        fields["model"] = options.model[-1]
    try:
        (_make_many if options.prompts else _make_one)(options, fields, config)
    except JobError as error:
        fail(error)
    except OSError as error:
        fail(f"{error.filename or options.out or options.output}: {error.strerror}")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _as_base64(path: str) -> str:
    return base64.b64encode(_readable(path).read_bytes()).decode()


def _readable(name: str) -> Path:
    try:
        # Opening a pipe would use it up.
        if not (path := Path(name).absolute()).is_fifo():
            path.open("rb").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error.strerror}") from None
    return path


@contextmanager
def _maker(options: argparse.Namespace, config: Config | None) -> Iterator["Client | Engine"]:
    if config is None:
        with Client(options.url, options.api_key) as client:
            yield client
        return
    from engine.engine import Engine

    show_log()
    job_log.log.setLevel(logging.WARNING)
    # Nobody is left to wait for a job once this command stops.
    engine = Engine(config=config.model_copy(update={"grace": 0}))
    interrupt_once(then=engine.hurry)
    with failing_in_one_line(), engine:
        yield engine


def _make_one(options: argparse.Namespace, fields: dict[str, Any], config: Config | None) -> None:
    output: Path = options.output or Path("out.png")
    if output.suffix.lower() not in FORMATS:
        fail(f"--output: the name must end in {', '.join(FORMATS)}")
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        fail(f"--output: cannot write to {output}")
    fields = {**fields, "prompt": options.prompt}
    if options.output:
        fields["output_format"] = FORMATS[output.suffix.lower()]
    unread = with_inputs(fields, lambda _, file: "" if isinstance(file, Path) else file)
    Request.parse(unread, {}).settled()
    if config:
        # For one request, a single worker starts sooner than three and runs as fast.
        fused = {"encoders", "decoders"} - config.model_fields_set
        config = config.model_copy(update=dict.fromkeys(fused, 0))

    with _maker(options, config) as maker, tqdm(unit="step") as bar:

        def move(step: int, steps: int) -> None:
            bar.total, bar.desc = steps, ""
            bar.update(step - bar.n)

        if isinstance(maker, Client):
            fields["on_queued"] = lambda place: bar.set_description(f"number {place} in the queue")
        job = maker.generate(**fields, on_progress=move)
    _save(job, options.output or output.with_suffix(job.outputs[0].suffix))


def _save(job: Job, path: Path) -> None:
    for warning in job.warnings:
        print(f"warning: {warning}")
    for index, output in enumerate(job.outputs):
        file = path.with_stem(f"{path.stem}-{index}") if len(job.outputs) > 1 else path
        file.write_bytes(output.data)
        size = f"{output.width}x{output.height}, " if output.width else ""
        length = f"{output.duration:.3g} s, " if output.duration else ""
        print(f"{file} ({size}{length}seed {output.seed})")


def _make_many(options: argparse.Namespace, fields: dict[str, Any], config: Config | None) -> None:
    model, folder = config.served[0].name if config and config.model else "default", options.out
    lora_digest = functools.cache(functools.partial(_lora_digest, options, config))
    try:
        rows = read_prompts(options.prompts)
        prompts = bulk.plan(rows, fields, model, lora_digest, options.prompts.parent)
        bulk.refuse_overwriting(prompts, folder)
    except BadLine as error:
        fail(f"{options.prompts}, {error}")
    if not prompts:
        fail(f"{options.prompts} has no prompts")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        fail(f"--out: cannot write to {folder}")
    # A file of bare prompts gets no manifest unasked, so that its folder holds only outputs.
    is_a_catalogue = any(prompt.digest or prompt.own for prompt in prompts)
    manifest = options.manifest or (folder / "manifest.csv" if is_a_catalogue else None)
    if manifest and manifest.resolve() == options.prompts.resolve():
        fail(f"the manifest would take the place of {manifest}; give another --manifest")
    outcomes = bulk.finished(prompts, folder)
    try:
        if left := [prompt for prompt in prompts if prompt.line not in outcomes]:
            with _maker(options, config) as maker:
                threads = options.concurrency or bulk.in_flight(maker.status())
                with tqdm(total=len(prompts), initial=len(outcomes), unit="prompt") as bar:
                    outcomes.update(bulk.run(left, maker.generate, folder, threads, bar))
    finally:
        if manifest:
            write_manifest(manifest, prompts, outcomes)
    if failed := sum(outcome.status == "failed" for outcome in outcomes.values()):
        fail(f"{failed} of {len(prompts)} prompts failed; this command tries only those again")
    print(f"{sum(len(prompt.stems) for prompt in prompts)} outputs are in {folder}")


def _lora_digest(
    options: argparse.Namespace, config: Config | None, name: str, model: str | None
) -> str | None:
    """Return the LoRA's digest. An unknown name gives None, and its rows fail like any bad row."""
    try:
        if config is None:
            with Client(options.url, options.api_key) as client:
                return client.lora_digest(name, model)
        served = next((m for m in config.served if model in (m.name, m.source)), config.served[0])
        with failing_in_one_line(), tempfile.TemporaryDirectory() as empty:
            return Loras(served, (config.state_dir or Path(empty)).expanduser()).find(name).digest
    except JobError as error:
        if error.code in ("unavailable", "unauthorized"):
            raise
        return None


if __name__ == "__main__":
    main()
