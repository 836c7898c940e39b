"""The command line against the Python calls that it stands for."""

import io
import json
import sys
from pathlib import Path

import pytest

import kernelrl as krl
from kernelrl.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(command):
        monkeypatch.setattr(sys, "argv", ["kernelrl", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_train_then_evaluate(run):
    assert (
        json.loads(run("train CartPole-v1 --steps 600 --seed 3 -o p.krl --json")[1])["steps"] == 600
    )
    printed = json.loads(run("evaluate p.krl --episodes 3 --json")[1])
    expected = krl.evaluate(krl.train("CartPole-v1", 600, seed=3), "CartPole-v1", 3)
    assert printed["returns"] == expected.returns.tolist()


@pytest.mark.parametrize("option", ["--reward x", "--duration 5"])
def test_an_option_that_would_do_nothing_is_refused(run, option):
    krl.KBRL(krl.kernels.Gaussian()).fit(krl.collect("CartPole-v1", steps=9)).policy_.save("p.krl")
    status, _, error = run(f"evaluate p.krl CartPole-v1 {option}")
    assert status == 2
    assert option.split()[0] in error


def test_names_that_the_terminal_cannot_show_are_escaped(run, monkeypatch):
    Path("log.csv").write_text("obs,action,reward\n1,→,1\n2,←,1\n", "utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("fit log.csv --dry-run")[0] == 0
    terminal.seek(0)
    assert r"\u2192" in terminal.read()


def test_collect_then_fit_then_estimate(run):
    assert run("collect Pendulum-v1 --steps 1500 -o log.csv")[0] == 0
    fitted = json.loads(run("fit log.csv --json")[1])
    assert fitted["estimate"] == json.loads(run("evaluate policy.krl log.csv --json")[1])
    assert fitted["estimate"]["in_sample"]
    assert krl.load("policy.krl")([1, 0, 0]).shape == (1,)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train Nowhere-v0", "Nowhere"),
        ("train CartPole-v1 -o missing/p.krl", "no folder"),
        ("evaluate absent.krl CartPole-v1", "no file absent.krl"),
        ("collect CartPole-v1 -o log.doc", ".csv"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(run, command, cause):
    status, out, error = run(command)
    assert (status, out, len(error.strip().splitlines())) == (2, "", 1)
    assert cause in error
