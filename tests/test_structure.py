"""Rules for the source tree that import-linter's layers do not cover."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
HOOKS = "gradsmith.ir.hooks"  # the one place where the IR may point upward


@pytest.fixture(scope="module")
def trees():
    """Each file's syntax tree, by the name of its module."""
    found = {}
    for path in sorted(SOURCE.rglob("*.py")):
        name = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    assert HOOKS in found
    return found


def imports_in(tree, modules):
    """What `tree` imports anywhere, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in modules else node.module


def test_no_files_import_each_other_in_a_circle(trees):
    imports = {name: set(imports_in(tree, trees)) - {HOOKS} for name, tree in trees.items()}
    TopologicalSorter(imports).prepare()  # its CycleError lists the circle


def test_no_public_class_name_is_defined_twice(trees):
    homes = defaultdict(list)
    for module, tree in trees.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
