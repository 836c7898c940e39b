import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.reproduce import EXPERIMENTS, Reproduction
from kernelrl.reproduce.catalogue import Size
from kernelrl.reproduce.experiment import SECONDS, Curve, Outcome, Point
from kernelrl.reproduce.running import PROCEDURES


def command(*arguments):
    return CliRunner().invoke(app, ["reproduce", *map(str, arguments)], catch_exceptions=False)


def test_tables_show_means_standard_errors_and_median_times():
    """1, 2 and 6 have a mean of 3 and a variance of 7, so a standard error of √(7 / 3)."""
    readings = []
    for value in 1, 2, 6:
        readings.append(Outcome("KBSF", value * 1e8, {SECONDS: value}))
        readings.append(Point(Curve("Growth", "samples", "return"), "KBSF", 1000, value))
    result = Reproduction.of("hiv", PROCEDURES["hiv"], Size(100, 3), 0, readings)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in str(result).splitlines()]
    assert ["KBSF", "3.00e8 ± 1.5e8", "4.50e8", "2"] in rows
    assert ["fitted Q iteration", "not run", "6.80e8", ""] in rows
    assert ["KBSF", "3 ± 1.5"] in rows
    assert result.to_json()["rows"][0]["error"] == pytest.approx(1e8 * (7 / 3) ** 0.5)


def test_without_a_name_the_experiments_are_listed():
    assert [line.split()[0] for line in command().stdout.splitlines()[1:]] == list(EXPERIMENTS)
    assert json.loads(command("--json").stdout)["two-poles"]["full"]["samples"] == 10**6
    assert list(PROCEDURES) == list(EXPERIMENTS)


def test_the_list_needs_no_learner():
    line = [sys.executable, "-X", "importtime", "-m", "kernelrl", "reproduce"]
    imports = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports and "sklearn" not in imports and "numba" not in imports


def test_command_prints_json_and_saves_a_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = command("puddle-world", "--samples", 400, "--runs", 1, "--seed", 3, "--json")
    result = json.loads(printed.stdout)
    assert (result["samples"], result["runs"], result["seed"]) == (400, 1, 3)
    assert [row["method"] for row in result["rows"]] == ["KBSF", "KBRL", "krl.fit"]
    assert all(len(row["values"]) == 1 for row in result["rows"])
    assert (tmp_path / "puddle-world.png").read_bytes().startswith(b"\x89PNG")


def test_output_chooses_the_format(tmp_path):
    plot = tmp_path / "pole.svg"
    printed = command("one-pole", "--samples", 100, "--runs", 1, "--only", "paper", "-o", plot)
    assert "sign of LQR" in printed.stdout
    assert "published" in plot.read_text()


@pytest.mark.parametrize(("output", "message"), [("a.txt", "must end in"), ("no/a.png", "folder")])
def test_a_bad_output_is_refused_before_the_work(output, message, tmp_path):
    with pytest.raises(krl.InputError, match=message):
        command("helicopter", "--full", "-o", tmp_path / output)
