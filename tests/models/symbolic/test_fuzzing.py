"""A damaged system file either gives a system that can be evaluated, or raises InputError."""

import random
import re
from collections import Counter

import numpy as np
import pytest

import kernelrl as krl
from kernelrl.models.symbolic.native import compile_terms

pytestmark = pytest.mark.filterwarnings("error")

VALUES = [
    *["0", "-1", "1e308", "1e-320", "nan", "-inf", "true", "1979-05-27", "07:32:00", "9" * 400],
    *["[]", "[1]", "[1, 1]", "[[0, 1]]", "[1, 2, 3]", "[-1e308, 1e308]", "[0, 1e-320]", "[{}, {}]"],
    *["[0, 1e200]", "[true, 2]", '["speed", 1]', "{}", "{ range = 1 }", "{ a = { b = 1 } }"],
    *['""', '"1/0"', '"0**-1"', '"speed/0"', '"1 < 2"', '["1 < 2"]', '["2 < 1"]', "\"'text'\""],
    *['"speed % 0"', '"next(speed)"', '"exp(1e3*speed)"', '"1e300*force**2"', '"\\u0000"'],
    *['["speed == 1"]', '["force < 1"]', '"speed > 0 or 1"', '"speed**1e300"', '"not speed"'],
    *['"time"', '"previous(volts)"', '"1/load"', '"1/volts"', "0.0075", "[0, 1]", '"target"', "2"],
]
FILES = "docking", "mountain_car", "plants/servo", "plants/thermostat", "plants/batch"
KEYS = "goal noise periodic range rate parameters states controls constraints cost dynamics"
KEYS += " signals unknowns sensors reading slew delay values dwell horizon final_cost"
WORDS = [*"()[]{}\"'=,.#+-*/%<>\n\\`", "**", " and ", " if ", "pi", "speed", "force", "é", "\0"]


def damaged(text, rng):
    lines = text.splitlines()
    at = rng.randrange(len(lines))
    match rng.randrange(6):
        case 0 | 1:
            lines[at] = re.sub("=.*", lambda _: f"= {rng.choice(VALUES)}", lines[at])
        case 2:
            lines.insert(at, f"{rng.choice(KEYS.split())} = {rng.choice(VALUES)}")
        case 3:
            lines.insert(rng.randrange(len(lines)), lines.pop(at))
        case 4:
            del lines[at]
        case 5:
            cut = rng.randint(0, len(lines[at]))
            lines[at] = lines[at][:cut] + rng.choice(WORDS) + lines[at][cut + rng.randrange(3) :]
    return "\n".join(lines)


def test_damaged_files_work_or_are_refused(examples, tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "damaged.toml", Counter()
    originals = [(examples / f"{name}.toml").read_text() for name in FILES]
    for _ in range(1500):
        text = rng.choice(originals)
        for _ in range(rng.randint(1, 2)):
            text = damaged(text, rng)
        path.write_text(text, encoding="utf-8")
        try:
            system = krl.read_system(path)
        except krl.InputError as error:
            assert path.name in str(error), text
            outcomes["refused"] += 1
        else:
            copy = krl.System.from_json(system.to_json())
            e = copy.equations
            assert np.isfinite(compile_terms(e.variables, e.rates)(e.draw(4))).all(), text
            assert copy.plain == system.plain
            outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 100
