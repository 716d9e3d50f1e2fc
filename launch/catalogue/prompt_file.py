"""Reading a file of prompts: lines of text, a table, a workbook, or lines of JSON."""

import csv
import dataclasses
import difflib
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from engine.requests.request import Request
from engine.validation import OTHER_TOOLS_NAMES
from launch.catalogue.errors import BadLine
from launch.catalogue.workbook import read_sheets

log = logging.getLogger(__name__)

FILENAME = "filename"
_SUBJECTS = {"prompt", "class_label", "image"}
"""A header has one of these."""
_NO_HEADER = "the table needs a header with a column called prompt, class_label or image"
_ALIASES = {
    "prompts": "prompt",
    "classlabels": "class_label",
    "negative": "negative_prompt",
    "guidance": "guidance_scale",
    "frames": "num_frames",
    "mask": "mask_image",
    "filename": FILENAME,
    **{name.replace("_", ""): field for name, field in OTHER_TOOLS_NAMES.items()},
}
_FIELDS = {name.replace("_", ""): name for name in Request.model_fields} | _ALIASES
_MISTYPED = _FIELDS.keys() - {"then", "upscale", "filename"}
"""A name that is near one of these is a typo. The others are too near to everyday words."""
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\0"
_HEADER_WITHIN_LINES = 50
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(\1\d{3})*")

csv.field_size_limit(2**30)


@dataclass(frozen=True)
class PromptRow:
    line: int
    fields: dict[str, Any]
    """These are request fields, and `filename`."""
    own: dict[str, Any] = dataclasses.field(default_factory=dict)
    """These are the user's own columns."""


def read_prompts(path: Path) -> list[PromptRow]:
    """Read the file's rows without checking their values. Raise `BadLine` or `OSError`."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return list(map(_tidy, _workbook(path)))
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise BadLine(1, 'this kind of file cannot be read; save it as .xlsx or "CSV UTF-8"')
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadLine(line, 'is not UTF-8; save the file as "CSV UTF-8" or "UTF-8"') from None
    # Drop the code fences that come along when a list is copied from a chat.
    lines = ["" if re.fullmatch(r"```\w*\s*", line) else line for line in text.split("\n")]
    for number in (number for number, line in enumerate(lines, 1) if "\0" in line):
        raise BadLine(number, 'has a NUL character; save the file as "CSV UTF-8" or "UTF-8"')
    return list(map(_tidy, _rows(lines, path.suffix.lower())))


def _rows(lines: list[str], kind: str) -> Iterable[PromptRow]:
    if kind in (".jsonl", ".ndjson", ".json"):
        return _objects(lines)
    surely_a_table = kind in (".csv", ".tsv")
    if header := _find_header(lines, surely_a_table):
        return _table(_records(lines, *header), f"; a prompt with {header[1]!r} in it needs quotes")
    if surely_a_table:
        raise BadLine(1, _NO_HEADER)
    prompts = enumerate((_unquoted(line.strip()).strip() for line in lines), 1)
    return [PromptRow(number, {"prompt": prompt}) for number, prompt in prompts if prompt]


def _field(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\s_-]", "", name.lower()))


def _known(names: Iterable[str], line: int, ignored: set[str]) -> list[str | None]:
    """Map each name to its request field, or to None. A near match is reported as a typo."""
    fields: list[str | None] = []
    for name in map(str.strip, names):
        field = _field(name)
        if not field and name[:1] not in ("", "#") and name not in ignored:
            for near in difflib.get_close_matches(name.lower(), sorted(_MISTYPED), 1, 0.75):
                advice = f"write {_FIELDS[near]}, or start it with # to keep it as your own"
                raise BadLine(line, f"there is no field called {name!r}; {advice}")
            log.warning(
                "warning: line %d: %r is no field, and goes only into the manifest",
                line,
                name[:100],
            )
            ignored.add(name)
        if field and field in fields:
            raise BadLine(line, f"{field} is given twice")
        fields.append(field)
    return fields


def _tidy(row: PromptRow) -> PromptRow:
    """Normalise accents and spaces, so that the program which saved the file changes no picture."""
    for name, value in row.fields.items():
        if isinstance(value, str):
            row.fields[name] = unicodedata.normalize("NFC", value).replace("\u00a0", " ").strip()
    return row


def _unquoted(line: str) -> str:
    """Remove the quotes that a spreadsheet adds to some cells even when it saves plain text."""
    return line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', line) else line


def _objects(lines: list[str]) -> Iterator[PromptRow]:
    ignored: set[str] = set()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"is not a whole JSON object: {error.msg}, at column {error.colno}"
            raise BadLine(number, problem) from None
        value = {"prompt": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise BadLine(number, 'must be one object, like {"prompt": "a lighthouse"}')
        items = list(zip(_known(value, number, ignored), value, value.values(), strict=True))
        given = {name: item for name, _, item in items if name and item is not None}
        yield PromptRow(number, given, {key: item for name, key, item in items if not name})


def _find_header(lines: list[str], surely_a_table: bool) -> tuple[int, str] | None:
    """Return the header's line index and its delimiter, or None if there is no header.

    The header is the line that names the most fields, because a title may name one too.
    """
    best, found = (0, False, 0), None
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in _ONE_COLUMN + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            # Within a text file, "prompt" by itself could be a prompt.
            first = not "".join(lines[:index]).strip() and len(cells) == 1
            if (score := _header_score(cells)) > best and (surely_a_table or score[0] > 1 or first):
                best, found = score, (index, delimiter)
    return found


def _header_score(cells: list[str]) -> tuple[int, bool, int]:
    fields = list(filter(None, map(_field, cells)))
    if _SUBJECTS.isdisjoint(fields) or (fields == ["image"] and len(cells) == 1):
        return 0, False, 0
    return len(fields), "prompts" not in "".join(cells).lower(), len(cells)


def _workbook(path: Path) -> Iterator[PromptRow]:
    """Read the table on the sheet that was open last, or else on the first sheet that has one."""
    for rows in read_sheets(path):
        scores = [_header_score(cells) for _, cells in rows[:_HEADER_WITHIN_LINES]]
        if any(score[0] for score in scores):
            return _table(iter(rows[scores.index(max(scores)) :]), "")
    raise BadLine(1, _NO_HEADER)


def _table(records: Iterator[tuple[int, list[str]]], advice: str) -> Iterator[PromptRow]:
    """The first record is the header. `advice` is for a row that has too many cells."""
    line, header = next(records)
    fields = _known(header, line, set())
    first = next(index for index, name in enumerate(header) if name)
    for number, cells in records:
        if not any(cells) or cells == header:
            continue
        for index, cell in enumerate(cells[first:], first):
            if cell and not "".join(header[index : index + 1]):
                raise BadLine(number, f"{cell[:40]!r} is in a column without a name{advice}")
        columns = list(zip(fields, header, [*cells, *[""] * len(header)], strict=False))
        given = {name: _value(name, cell, number) for name, _, cell in columns if name and cell}
        own: dict[str, Any] = {}
        for title, cell in ((title, cell) for name, title, cell in columns if title and not name):
            own[title if title not in own else f"{title} ({len(own) + 1})"] = cell
        yield PromptRow(number, given, own)


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each record, with the number of the line where it begins."""
    rest = (line.rstrip(" ") + "\n" for line in lines[start:])
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = start + reader.line_num + 1
    except csv.Error:
        problem = 'a cell that starts with " must end with one, and double those within it'
        raise BadLine(number, problem) from None


def _value(field: str, cell: str, line: int) -> Any:
    if field == FILENAME:
        return cell
    annotation = Request.model_fields[field].annotation
    kinds = get_args(annotation) or (annotation,)
    if int in kinds and float not in kinds and _GROUPED.fullmatch(cell):
        if re.fullmatch(r"\d+[.,]000", cell):
            whole = cell[:-4]
            raise BadLine(line, f"{field}: {cell} is ambiguous; write {whole} or {whole}000")
        return re.sub(r"\D", "", cell)
    if int in kinds or float in kinds:
        return cell.replace(",", ".").replace("\u2212", "-")
    if cell[0] in "{[" and "prompt" not in field and not re.search(r"\.\w+$", cell):
        try:
            return json.loads(cell)
        except json.JSONDecodeError as error:
            raise BadLine(line, f"{field}: is not valid JSON: {error.msg}") from None
    return cell
