"""Imports point one way, so that each part can be read without those above it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "fusemoe_kernels"
BELOW = {
    "runtime": [],
    "data": ["runtime"],
    "ops": ["runtime"],
    "nn": ["ops", "runtime"],
    "compat": ["nn", "ops", "runtime"],
    "distributed": ["nn", "ops", "runtime"],
    "monitor": ["data", "nn", "ops", "runtime"],
    "training": ["data", "monitor", "nn", "ops", "runtime"],
    "demo": ["training", "data", "monitor", "nn", "ops", "runtime"],
}


def imported_by(folder):
    """The dotted name of everything that the folder's files import, inside functions too."""
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(prefix + alias.name for alias in node.names)
    return names


@pytest.mark.parametrize("part", BELOW)
def test_a_part_imports_only_those_below_it(part):
    inside = [name for name in imported_by(f"{PACKAGE}/{part}") if name.startswith(f"{PACKAGE}.")]
    used = {name.split(".")[1] for name in inside} & set(BELOW)
    assert used <= {part, *BELOW[part]}


@pytest.mark.parametrize("folder", ["tests", "benchmarks", "fixtures"])
def test_tests_and_benchmarks_do_not_import_each_other(folder):
    used = {name.partition(".")[0] for name in imported_by(folder)}
    assert used & {"tests", "benchmarks", "tools"} <= {folder}
