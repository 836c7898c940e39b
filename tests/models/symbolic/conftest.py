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


@pytest.fixture
def servo():
    """Those of plants/servo.toml."""
    return tomllib.loads((EXAMPLES / "plants" / "servo.toml").read_text())
