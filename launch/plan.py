"""Recommend pool sizes for a model, a load and a latency target.

With --gpu-memory and no --rate, only say how the model would be fitted to such cards, without
downloading its weights.
"""

import argparse
import contextlib
import math
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dispatch.planning.profiles import Profile
from dispatch.planning.published import PUBLISHED
from dispatch.planning.search import Goal, fewest_gpus, plan
from engine.config.model import ModelConfig, parse_degrees
from engine.errors import StartError
from engine.models.preflight import find_checkpoint
from engine.validation import describe, suggest
from launch.cards import MOST_GPUS, as_text, foresee_or_fail
from launch.flags import Parser, fail, positive
from launch.plan_report import draw, report
from stages import demo
from stages.errors import CannotSplit, CheckpointError, one_line

_PROFILE = TypeAdapter(Profile)


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse(argv)
    if options.gpus > MOST_GPUS:
        parser.error(f"argument --gpus: must be at most {MOST_GPUS}")
    if not options.rate and (options.profile or not options.gpu_memory):
        parser.error("the following arguments are required: --rate")
    if not options.rate:
        config = _config(parser, options)
        return print(as_text(foresee_or_fail(config, options.gpus, options.gpu_memory)))
    try:
        _plan(parser, options)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _parser() -> Parser:
    parser = Parser("plan", __doc__)
    add = parser.add_argument
    add("--model", help="the folder or hub id to time here; without it, the built-in toy")
    add("--profile", help=f"in place of timing: a JSON file, or one of {', '.join(PUBLISHED)}")
    add("--rate", type=positive(float), help="requests a second")
    add("--p95", type=positive(float), default=math.inf, help="the latency target, in seconds")
    add("--gpus", type=positive(int), default=1, help="how many there are (default: 1)")
    add("--gpu-memory", type=positive(float), help="GB of each; without it, this GPU's or 80")
    add("--price", type=positive(float), help="of one GPU for an hour")
    add("--images", type=positive(int), default=1, help="in each request (default: 1)")
    add("--steps", type=positive(int), help="without it, the pipeline's or the profile's own")
    parser.add_set_flag("a keyword of the pipeline")
    add("--parallel", default="1", help="as for serve; the profile must have its gains")
    add("--device", default="auto")
    add("--dtype", default="auto")
    add("--revision")
    add("--variant")
    add("--quantize")
    add("--component", action="append", default=[], metavar="NAME=SOURCE")
    add("--allow-pickle", action="store_true")
    add("--base-model")
    add("--trust-remote-code", action="store_true")
    add("--save-profile", type=Path, metavar="FILE")
    add("--plot", type=Path, default=Path("plan.png"), metavar="FILE", help="(default: plan.png)")
    return parser


def _plan(parser: Parser, options: argparse.Namespace) -> None:
    named = options.profile
    profile, gpu_bytes = (_read(parser, named), None) if named else _time(parser, options)
    profile = replace(profile, steps=options.steps or profile.steps)
    if options.save_profile:
        options.save_profile.write_bytes(_PROFILE.dump_json(profile, indent=2))
    gpu_bytes = 1e9 * options.gpu_memory if options.gpu_memory else gpu_bytes or 80e9
    gpus = 0 if profile.cores else options.gpus
    goal = Goal(options.rate, options.p95, options.images, _degrees(parser, options, profile))
    made = plan(profile, gpus, gpu_bytes, goal)
    met = made.best and made.best.meets(goal)
    enough = fewest_gpus(profile, gpus, gpu_bytes, goal) if met and gpus else None
    print(report(made, profile, goal, options, enough))
    if not made.best:
        fail("the model fits these GPUs in no way; without --rate, plan says how it is offloaded")
    try:
        draw(made, goal, options.plot)
    except ValueError as error:
        fail(f"--plot: {one_line(error)}")
    print(f"The plot is in {options.plot}")


def _degrees(parser: Parser, options: argparse.Namespace, profile: Profile) -> tuple[int, int]:
    try:
        degrees = parse_degrees(options.parallel)
    except ValueError as error:
        parser.error(f"--parallel: {error}")
    if degrees[1] > 1 and not profile.parallel:
        example = '"parallel": {"2": 1.7, "4": 2.9}'
        parser.error(f"--parallel: the profile has no gains; add them to a saved one, as {example}")
    return degrees


def _read(parser: Parser, name: str) -> Profile:
    if name.lower() in PUBLISHED:
        return PUBLISHED[name.lower()]
    if not Path(name).is_file():
        parser.error(f"--profile: {name!r} is no file and no profile{suggest(name, PUBLISHED)}")
    try:
        return _PROFILE.validate_json(Path(name).read_text("utf-8-sig"))
    except ValidationError as error:
        parser.error(f"--profile {name}: {': '.join(describe(error)).removeprefix('body: ')}")
    except UnicodeError as error:
        parser.error(f"--profile {name}: {error}")


def _config(parser: Parser, options: argparse.Namespace) -> ModelConfig:
    names = ["device", "dtype", "revision", "variant", "base_model", "quantize", "component"]
    names += ["allow_pickle", "trust_remote_code"]
    settings = {name: getattr(options, name) for name in names}
    try:
        return ModelConfig(name="", source=options.model or str(demo.CHECKPOINT), **settings)
    except ValidationError as error:
        parser.error("--{}: {}".format(*describe(error)))


def _time(parser: Parser, options: argparse.Namespace) -> tuple[Profile, float | None]:
    config = _config(parser, options)
    arguments = parser.keywords(options.set)
    arguments |= {"num_inference_steps": options.steps} if options.steps else {}
    try:
        checkpoint = find_checkpoint(config)
        # These imports come late, so that a mistake in the flags is reported before torch loads.
        from engine.profiling import measure
        from stages.runtime.process import quieten_libraries

        quieten_libraries()
        print("timing the stages", file=sys.stderr)
        with contextlib.redirect_stdout(sys.stderr):
            measured = measure(checkpoint, config.options, arguments)
    except (StartError, CheckpointError) as error:
        fail(error)
    except CannotSplit as reason:
        fail(f"this pipeline runs whole, so give each GPU one denoiser: {reason}")
    except Exception as error:
        fail(f"the model cannot be timed: {type(error).__name__}: {one_line(error)}")
    return measured.profile, measured.gpu_bytes


if __name__ == "__main__":
    main()
