"""The rules of `contributing.md` that import-linter cannot state."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [
    file
    for name in ("dispatch", "engine", "launch", "stages")
    for file in (ROOT / name).rglob("*.py")
]


def test_no_folder_has_more_than_15_modules():
    counts = Counter(file.parent for file in SOURCES if file.name != "__init__.py")

    assert max(counts.values()) <= 15, counts.most_common(1)


def test_no_two_public_classes_share_a_name():
    statements = (node for file in SOURCES for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in statements if isinstance(node, ast.ClassDef))

    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
