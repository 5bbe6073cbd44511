"""Rules for the source that import-linter cannot state."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_class_name_means_two_things():
    files = [*(ROOT / "collector").rglob("*.py"), *(ROOT / "server_plugin").rglob("*.py")]
    nodes = [node for path in files for node in ast.parse(path.read_text()).body]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
