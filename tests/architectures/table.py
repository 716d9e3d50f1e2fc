"""`python -m tests.architectures.table` writes the table in docs/reference/model-support.md."""

import re
import tempfile
from pathlib import Path

from stages.checkpoint import Checkpoint
from stages.options import Options
from stages.probe.check import check
from tests import families
from tests.architectures import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "model-support.md"
HEAD = "| Model | Denoiser | Makes | Splits | Resumes | Batches | Parallel |\n" + "|---" * 7 + "|\n"
_TABLE = re.compile(re.escape(HEAD) + r"((?:\|.*\n)*)")


def report_on(name, folder):
    arguments = families.arguments(name)
    arguments.pop("prompt", None)
    return check(Checkpoint.find(folder), Options(device="cpu"), arguments)


def row(name, report):
    batches = "yes" if report.batches_any_prompts else "equal lengths"
    cells = (
        ARCHITECTURES[name].title,
        ", ".join(f"`{denoiser}`" for denoiser in report.denoisers),
        report.makes,
        "no" if report.why_not_split else "yes",
        "no" if report.why_not_resume else "yes",
        "no" if report.why_not_batch else batches,
        ", ".join(report.parallel).replace("ulysses", "Ulysses") or "no",
    )
    return f"| {' | '.join(cells)} |"


def documented_rows():
    return _TABLE.search(PAGE.read_text())[1].splitlines()


def main():
    rows = []
    for name in sorted(ARCHITECTURES, key=lambda name: ARCHITECTURES[name].title.lower()):
        with tempfile.TemporaryDirectory() as folder:
            report = report_on(name, families.build(name, Path(folder)))
        if report.wrong:
            raise SystemExit(f"{name} does not match stock: {report.errors}")
        rows.append(row(name, report) + "\n")
    PAGE.write_text(_TABLE.sub(lambda _: HEAD + "".join(rows), PAGE.read_text()))


if __name__ == "__main__":
    main()
