"""Writing users' text where a spreadsheet will open it."""

import json
import re
from typing import Any


def as_cell(value: Any) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
    is_formula = re.match(r"\s*[=+@-]|[\t\r]", text) and not re.fullmatch(r"[+-]?[\d.,]+", text)
    return f"'{text}" if is_formula else text
