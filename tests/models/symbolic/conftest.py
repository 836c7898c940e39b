import tomllib
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples" / "systems"


@pytest.fixture
def examples():
    return EXAMPLES


@pytest.fixture
def docking():
    """The tables of docking.toml, to be changed and passed to System."""
    return tomllib.loads((EXAMPLES / "docking.toml").read_text())
