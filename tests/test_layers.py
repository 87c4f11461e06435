"""Each package imports only from those before it."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_ORDER = """errors signals user_code cache machine_code openmp cuda keys descriptions
network_settings team functional modules losses learners envs data run config launch build recipes
commands experiments cli __main__ __init__"""
LAYERS = _ORDER.split()
FILES = sorted([*(ROOT / "trl_marl").rglob("*.py"), *(ROOT / "recipes").glob("*.py")])


def layer_of(path):
    return next(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "trl_marl")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "trl_marl" and parts[1:] and parts[1] in LAYERS:
                    yield parts[1]


def test_imports_point_backwards():
    upward = [
        f"{path.relative_to(ROOT)} imports {other}"
        for path in FILES
        for other in imported_layers(path)
        if LAYERS.index(other) > LAYERS.index(layer_of(path))
    ]
    assert upward == []


@pytest.mark.parametrize("layer", ["envs", "run"])
def test_some_layers_know_no_algorithm(layer):
    imported = {other for p in FILES if layer_of(p) == layer for other in imported_layers(p)}
    assert imported
    assert not imported & {"losses", "learners"}


def test_no_modules_import_each_other():
    names = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in FILES}

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from imported(child)

    graph = {
        name: names.keys() & imported(ast.parse(path.read_text())) for name, path in names.items()
    }
    assert "trl_marl.config.support" in graph["trl_marl.config.load"]
    TopologicalSorter(graph).prepare()  # It raises an error that lists a circle.
