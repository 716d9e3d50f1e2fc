"""Say whether a model splits, resumes and batches, and how far its pixels are from stock's.

With --gpu-memory, only say how it would be fitted to such cards, without downloading its weights.
"""

import contextlib
import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Any

from engine import Config, StartError
from engine.config.model import ModelConfig
from engine.models.preflight import find_checkpoint
from launch.cards import as_text, foresee_or_fail
from launch.flags import Parser, fail, positive
from stages.errors import CheckpointError, one_line
from stages.options import Options
from stages.runtime.process import collect_seldom

if TYPE_CHECKING:
    from stages.probe.check import CheckReport


def main(argv: list[str] | None = None) -> None:
    parser = Parser("check", __doc__)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--gpu-memory", type=positive(float), metavar="GB", help="a card's size")
    parser.add_argument("--gpus", type=positive(int), default=1, help="how many (default: 1)")
    parser.add_set_flag("a keyword of the pipeline")
    parser.add_settings(Config)
    options = parser.parse(argv)
    arguments = parser.keywords(options.set)
    config = parser.settings(Config, options)
    if options.gpu_memory:
        lines = foresee_or_fail(config.served[0], options.gpus, options.gpu_memory)
        return print(json.dumps({"fit": lines[1:]}, indent=2) if options.json else as_text(lines))
    try:
        # Some pipelines print, and standard output must hold only the report.
        with contextlib.redirect_stdout(sys.stderr):
            report = run_check(config.served[0], arguments)
    except (StartError, CheckpointError) as error:
        fail(error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        fail(f"the model cannot be served: {type(error).__name__}: {one_line(error)}")
    print(json.dumps(dataclasses.asdict(report), indent=2) if options.json else describe(report))
    if report.wrong:
        fail(f"the pixels are not stock's when the model runs {' or '.join(report.wrong)}")


def run_check(config: ModelConfig, arguments: dict[str, Any]) -> "CheckReport":
    checkpoint = find_checkpoint(config)
    # These imports come late, so that a mistake in the flags is reported before torch loads.
    collect_seldom()
    import diffusers
    import transformers

    from stages.probe.check import check

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    settings = Options(config.device, config.dtype, attention_backend=config.attention_backend)
    return check(checkpoint, settings, arguments)


def describe(report: "CheckReport") -> str:
    def verdict(way: str, why_not: str | None, yes: str = "yes") -> str:
        return f"no: {why_not}" if why_not else f"{yes}, {error(way)}"

    def error(way: str) -> str:
        return f"{report.errors[way]:.2g} of 255 from stock"

    batches = "yes" if report.batches_any_prompts else "if prompts have the same number of tokens"
    rows = {
        "splits": verdict("split", report.why_not_split),
        "resumes": verdict("resumed", report.why_not_resume),
        "batches": verdict("batched", report.why_not_batch, batches),
    }
    if report.why_not_split:
        rows["whole"] = error("whole")
    rows["parallel"] = ", ".join(report.parallel) or f"no: {report.why_not_parallel}"
    for stage, parts in report.weights.items():
        rows[stage] = f"{sum(parts.values()) / 1e6:,.1f} MB  {', '.join(parts)}".rstrip()
    lines = [f"  {name:<9} {text}" for name, text in rows.items()]
    makes = {"sound": "sound", "video with sound": "videos with sound"}.get(report.makes)
    return "\n".join([f"{report.pipeline} makes {makes or report.makes + 's'}", *lines])


if __name__ == "__main__":
    main()
