"""The folders keep to the order on the architecture page."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLE = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.MULTILINE)
RANK = {folder: rank for rank, cell in enumerate(TABLE) for folder in re.findall(r"`(\w+)/`", cell)}


def imports():
    for path in (ROOT / "unitlik").rglob("*.py"):
        part = path.relative_to(ROOT / "unitlik").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    yield path.name, part, f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")


def rank(part):
    return -1 if part in ("errors", "wording") else RANK.get(part, len(TABLE) - 1)


def test_the_page_lists_every_folder():
    assert {path.parent.name for path in ROOT.glob("unitlik/*/__init__.py")} == set(RANK)


def test_each_folder_imports_only_from_those_above():
    assert [(file, name) for file, part, name in imports() if name[0] == "unitlik" and rank(name[1]) > rank(part)] == []


def test_only_adapters_know_statsmodels_and_the_formula_engines():
    foreign = ("statsmodels", "patsy", "formulaic")
    assert [file for file, part, name in imports() if name[0] in foreign and part != "adapters"] == []
