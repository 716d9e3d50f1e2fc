"""Reading an Excel workbook as the rows of text that its CSV would have."""

import datetime
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch.catalogue.errors import BadLine


def read_sheets(path: Path) -> Iterator[list[tuple[int, list[str]]]]:
    """Yield each visible sheet's rows with their numbers, starting with the active sheet."""
    import openpyxl

    try:
        # It warns of styles and rules that it does not keep.
        with warnings.catch_warnings(action="ignore"):
            values, formulas = (
                openpyxl.load_workbook(path, data_only=only) for only in (True, False)
            )
    except OSError:
        raise
    except Exception as error:  # Zip and XML have errors of their own.
        raise BadLine(1, f"is not an .xlsx workbook, or has a password: {error}") from None
    for sheet in sorted(values.worksheets, key=lambda sheet: sheet is not values.active):
        if sheet.sheet_state == "visible":
            written = formulas[sheet.title]
            yield [
                (number, [_text(cell, written[cell.coordinate], number) for cell in row])
                for number, row in enumerate(sheet.iter_rows(), 1)
            ]


def _text(cell: Any, written: Any, line: int) -> str:
    match cell.value:
        case None if written.data_type == "f" and cell.data_type == "n":
            problem = "has a formula without its result; open the file in a spreadsheet and save it"
            raise BadLine(line, f"{cell.coordinate} {problem}")
        case None:
            return ""
        case bool():
            return str(cell.value).lower()
        case int() if re.fullmatch("0+", cell.number_format):
            # An article's number keeps the zeros that it is shown with.
            return f"{cell.value:0{len(cell.number_format)}}"
        case float():
            return f"{cell.value:.15g}"
        case datetime.datetime():
            return cell.value.isoformat(" ").removesuffix(" 00:00:00")
    return str(cell.value).strip()
