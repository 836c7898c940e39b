"""No writer destroys a file that is not its own. The oracles are the files' bytes, and readers."""

import os
import shutil
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import kernelrl as krl
from kernelrl.cli import app
from kernelrl.outputs import blank_seal, replacing
from kernelrl.reproduce import Reproduction

RELEASED = Path(__file__).parent / "released" / "1"
EDITABLE = ["a.c", "a.html", "a.csv", "a.parquet", "a.npz", "a.png", "a.svg", "a.pdf"]
NAMES = ["policy.krl", "controller.krl", *EDITABLE]
MINE = b"state,action,reward\n1,0,1\n2,1,1\n3,0,1\n"


@pytest.fixture(scope="module")
def writers():
    policy, data = krl.load(RELEASED / "smoothed.krl"), krl.collect("CartPole-v1", steps=20)
    plot = Reproduction("name", "title", "return", 1, 1, 0, []).plot
    return {
        "policy.krl": policy.save,
        "controller.krl": krl.load(RELEASED / "controller.krl").save,
        "a.c": policy.export,
        "a.html": krl.report(policy).save,
        **dict.fromkeys(["a.csv", "a.parquet", "a.npz"], partial(krl.write_transitions, data)),
        **dict.fromkeys(["a.png", "a.svg", "a.pdf"], plot),
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "smoothed.krl", "pump.krl")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(call, *arguments, match="--force", **options):
    before = files()
    with pytest.raises(krl.InputError, match=match):
        call(*arguments, **options)
    assert files() == before


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("name", NAMES)
def test_only_empty_files_and_its_own_are_replaced(writers, name):
    write, path = writers[name], Path(name)
    path.touch()
    write(name)
    write(name)
    path.write_bytes(MINE)
    refused(write, name)
    write(name, force=True)
    assert path.read_bytes() != MINE


@pytest.mark.parametrize("name", EDITABLE)
def test_any_change_makes_a_file_the_users(writers, name):
    writers[name](name)
    ours = Path(name).read_bytes()
    middle = len(ours) // 2
    flipped = ours[:middle] + bytes([ours[middle] ^ 1]) + ours[middle + 1 :]
    for changed in ours + b"1,2\n", b" " + ours, flipped, ours[:-1]:
        Path(name).write_bytes(changed)
        refused(writers[name], name)


def test_a_file_of_another_kind_is_kept(writers):
    for name in NAMES[:4]:
        writers[name](name)
    refused(writers["policy.krl"], "controller.krl")
    refused(writers["policy.krl"], "a.html")
    refused(writers["a.html"], "a.c")
    refused(writers["a.html"], "policy.krl")
    writers["policy.krl"]("pump.krl")  # from the first release


def test_sealed_files_are_ordinary_ones(writers):
    for name in EDITABLE[2:]:
        writers[name](name)
    with Image.open("a.png") as image:
        image.verify()  # checks every chunk's CRC
    assert ElementTree.parse("a.svg").getroot().tag.endswith("svg")
    with np.load("a.npz") as arrays:
        assert list(pd.read_csv("a.csv")) == list(pd.read_parquet("a.parquet")) == list(arrays)
        assert arrays["reward"].tolist() == [1] * 20


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(krl.InputError, match="--force"), replacing("a.c", "export") as file:
        file.write(blank_seal("export").encode())
        Path("a.c").write_bytes(MINE)
    assert Path("a.c").read_bytes() == MINE and len(files()) == 2


def test_a_link_protects_what_it_points_to(writers):
    Path("mine.csv").write_bytes(MINE)
    Path("a.csv").symlink_to("mine.csv")
    refused(writers["a.csv"], "a.csv")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("export pump.krl", "pump.c"),
        ("export pump.krl", "pump.h"),
        ("export pump.krl --save small.krl", "small.krl"),
        ("fit -o a.csv b.csv", "a.csv"),
        ("report pump.krl -o log.csv", "log.csv"),
        ("collect Missing-v0", "log.csv"),
        ("train Missing-v0", "policy.krl"),
        ("solve missing.toml", "controller.krl"),
        ("reproduce helicopter --full", "helicopter.png"),
    ],
)
def test_commands_refuse_before_the_work(line, name):
    Path("b.csv").write_text("no log")
    Path(name).write_bytes(MINE)
    refused(run, line)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("export pump.krl --save small.krl", "pump.h"),
        ("export pump.krl --save small.krl", "small.krl"),
        ("report pump.krl", "report.html"),
        ("collect CartPole-v1 --steps 20", "log.csv"),
    ],
)
def test_commands_replace_when_forced_and_then_run_again(line, name):
    Path(name).write_bytes(MINE)
    assert run(f"{line} --force").exit_code == run(line).exit_code == 0
    assert Path(name).read_bytes() != MINE


def test_an_input_is_kept_even_under_force(writers):
    Path("logs").mkdir()
    writers["a.csv"]("logs/a.csv")
    os.link("logs/a.csv", "same.csv")
    for line in (
        "fit logs/a.csv -o logs/../logs/a.csv",
        "fit logs/*.csv -o logs/a.csv",
        "fit logs -o logs/a.csv",
        "fit logs/a.csv -o same.csv",
        "report pump.krl logs/*.csv -o logs/a.csv",
        "report pump.krl -o pump.krl",
        "export pump.krl --save pump.krl",
    ):
        refused(run, f"{line} --force", match="is an input")
    for against in "logs/a.csv", "logs", ["logs/*.csv"]:
        refused(krl.report, "pump.krl", against, "logs/a.csv", force=True, match="is an input")
