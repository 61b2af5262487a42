"""Rules about the source tree that no linter holds."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for top in ("cli", "runtime", "templates") for path in (ROOT / top).rglob("*.py")]


def test_a_class_name_means_one_thing():
    bodies = (ast.parse(path.read_bytes()).body for path in SOURCES)
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
