"""Imports point down. The oracle is the table of layers in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "kernelrl"
# `policy.export(...)` is a method for convenience, and imports the exporter when it is called.
UPWARD_ON_USE = {("policy", "export"), ("control", "export")}


def layers():
    table = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    return {name: int(level) for level, names in table for name in re.findall(r"`(\w+)", names)}


def test_imports_point_down():
    level, upward = layers(), set()
    for path in SOURCE.rglob("*.py"):
        user = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("kernelrl"):
                used = [*node.module.split("."), node.names[0].name][1]
                if not user.startswith("__") and used != user and level[used] >= level[user]:
                    upward.add((user, used))
    assert upward == UPWARD_ON_USE


def test_the_command_line_starts_without_the_heavy_packages():
    program = "import sys, kernelrl.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "numba", "scipy", "gymnasium", "sklearn", "duckdb"} & set(loaded)
