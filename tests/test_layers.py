"""Imports point down. The oracle is the table of layers in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "kernelrl"


def layers():
    table = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    return {name: int(level) for level, names in table for name in re.findall(r"`(\w+)", names)}


def imports():
    """Return the modules that each module imports, wherever in its file it does so."""
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in getattr(node, "names", []) if hasattr(alias, "name")]
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [f"{node.module}.{name}" for name in names]
            for name in names:
                if name.startswith("kernelrl."):
                    used = name.removeprefix("kernelrl.")
                    graph[module].add(used if used in paths else used.rpartition(".")[0])
    return graph


def test_imports_point_down():
    level = layers()
    pairs = {(a.split(".")[0], b.split(".")[0]) for a, used in imports().items() for b in used}
    inner = {(a, b) for a, b in pairs if a != b and not a.startswith("__")}
    assert not {(a, b) for a, b in inner if level[b] >= level[a]}


def test_no_modules_import_one_another_in_a_circle():
    TopologicalSorter(imports()).prepare()  # raises a CycleError that lists the circle


def test_the_command_line_starts_without_the_heavy_packages():
    program = "import sys, kernelrl.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "numba", "scipy", "gymnasium", "sklearn", "duckdb"} & set(loaded)
