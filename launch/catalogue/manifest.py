"""The table that says what became of each row."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine.spreadsheets import as_cell
from launch.catalogue.bulk import Outcome, Prompt

COLUMNS = ("line", "file", "seed", "status", "error", "warnings", "prompt")


def write_manifest(file: Path, prompts: Sequence[Prompt], outcomes: Mapping[int, Outcome]) -> None:
    """Write a row for each output: the user's own columns, and then `COLUMNS`."""
    own = list(dict.fromkeys(name for prompt in prompts for name in prompt.own))
    titles = [f"{name} (yours)" if name.lower() in COLUMNS else name for name in own]
    part = file.with_name(f".{file.name}.part")
    # Excel needs the byte order mark to take the file for UTF-8.
    with part.open("w", encoding="utf-8-sig", errors="replace", newline="") as opened:
        table = csv.writer(opened)
        table.writerow(map(as_cell, (*titles, *COLUMNS)))
        for prompt in prompts:
            outcome = outcomes.get(prompt.line, Outcome("pending"))
            notes = outcome.error, "; ".join(outcome.warnings), prompt.fields.get("prompt")
            for seed, stem in enumerate(prompt.stems, prompt.fields["seed"]):
                # A sample can have several outputs, such as the layers of a picture.
                for name in [n for n in outcome.files if n.startswith(f"{stem}.")] or [""]:
                    ours = prompt.line, name, seed, outcome.status, *notes
                    table.writerow(map(as_cell, (*map(prompt.own.get, own), *ours)))
    part.replace(file)
