"""python -m benchmarks.survey CHECKOUT: how many of diffusers' own miniatures split, and rightly.

Only the checkout's tests are used. The pipelines are those of the installed diffusers.
"""

import os

# Both libraries read this when they are imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import argparse
import contextlib
import json
import multiprocessing
import signal
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.survey import stand_ins
from benchmarks.survey.miniatures import miniatures_in, modules_in
from benchmarks.survey.trial import NOT_STOCK, SPLIT, WRONG, Finding, described, try_out
from stages.runtime.process import collect_seldom, quieten_libraries

TARGET = 0.97
PATIENCE_SECONDS = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of huggingface/diffusers")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of test modules' names")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--out", type=Path, help="a JSON file for every finding")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    modules = [m for m in modules_in(checkout) if any(part in m for part in options.only)]
    if not modules:
        parser.error(f"{checkout}/tests/pipelines has no such miniatures")

    collect_seldom()
    torch.set_num_threads(1)
    quieten_libraries()
    warnings.simplefilter("ignore")
    # The checkout's package is called `tests`, as this project's is.
    sys.path.insert(0, str(checkout))
    findings = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        stand_ins.write(Path(folder))
        with ThreadPoolExecutor(options.jobs) as threads:
            for found in threads.map(_survey_apart, modules):
                findings += found
                for finding in found:
                    print(f"{finding.verdict:<12}{finding.name}  {finding.why or ''}", flush=True)
    if options.out:
        findings.sort(key=lambda finding: finding.name)
        options.out.write_text(json.dumps([*map(asdict, findings)], indent=1))
    run = [finding for finding in findings if finding.verdict != NOT_STOCK]
    print(_summary(findings, run))
    verdicts = Counter(finding.verdict for finding in run)
    raise SystemExit(not run or verdicts[WRONG] > 0 or verdicts[SPLIT] < TARGET * len(run))


def _survey_apart(module: str) -> list[Finding]:
    """A test module may change its process, so each gets one of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_survey, module).result()


def _survey(module: str) -> list[Finding]:
    def give_up(*_: object) -> None:
        raise TimeoutError(f"it took over {PATIENCE_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    findings = []
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        try:
            miniatures = list(miniatures_in(module))
        except ModuleNotFoundError:
            raise  # The survey would otherwise pass on the few modules that can do without it.
        except Exception as error:
            return [Finding(module.removeprefix("tests.pipelines."), NOT_STOCK, described(error))]
        for miniature in miniatures:
            signal.alarm(PATIENCE_SECONDS)
            findings.append(try_out(miniature))
    return findings


def _summary(findings: list[Finding], run: list[Finding]) -> str:
    verdicts, split = Counter(f.verdict for f in run), [f for f in run if f.verdict == SPLIT]
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(f.makes for f in run).items())
    return "\n".join(
        [
            f"\nStock runs {len(run)} of {len(findings)} miniatures: {kinds}.",
            f"Without a prompt: {sum(not finding.has_prompt for finding in run)}.",
            f"Judged in float64: {sum(finding.dtype == 'float64' for finding in run)}.",
            f"Split: {len(split)} ({len(split) / max(len(run), 1):.1%}), "
            f"of which {sum(not finding.why for finding in split)} resume.",
            ", ".join(f"{kind}: {verdicts[kind]}" for kind in ("whole", "refused", WRONG)),
        ]
    )


if __name__ == "__main__":
    main()
