"""Text files as people save them give the clean result, or a message that names the place."""

import re

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import kernelrl as krl

SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 4),
    "title": lambda text: "Rig 7, second try\n\n" + text,
    "title and crlf": lambda text: ("\ufeff\nRig 7\n\n" + text).replace("\n", "\r\n"),
    "padded details": lambda text: "Rate,10,,,,,\nOperator,AB,,,,,\n,,,,,,\n" + text,
    "comment": lambda text: "# " + text,
    "units": lambda text: text.replace("\n", "\n,m,m/s,,EUR,,\n", 1),
    "blank rows": lambda text: text.replace("\n1,", "\n\n  \n,,,,,,\n1,") + "\n\n",
    "capitals": str.upper,
    "spaces": lambda text: text.replace(",", " , "),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "letters for flags": lambda text: text.replace("True", "T").replace("False", "f"),
    "numbers for flags": lambda text: text.replace("True", "1.0").replace("False", "0"),
    "short closing rows": lambda text: text.replace(",,,,\n", "\n"),
}
CLEAN = "state,action,reward,note\n1.5,0,1,a\n2.5,1,2,b\n3.5,0,3,c\n4.5,1,4,d\n"


@pytest.mark.parametrize("change", SAVED)
def test_same_as_clean(read, log, write, change):
    text = SAVED[change](log.closed.to_csv(index=False, lineterminator="\n"))
    data = read(write(text))
    log.check(data)
    for state, row in zip(data.states, data.rows, strict=True):
        assert str(abs(state[0]))[2:] in text.splitlines()[row - 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (",1,2,b", "line 3, column 'state': a value is missing"),
        ("NaN,1,2,b", "line 3, column 'state': a value is missing or NaN"),
        ("-inf,1,2,b", "line 3, column 'state': '-inf' is infinite"),
        ("2.5,,2,b", "line 3, column 'action': a value is missing"),
        ("2.5,err,2,b", "line 3, column 'action': 'err' is not a number"),
        ("2.5,1,#REF!,b", "line 3, column 'reward': '#REF!' is not a number"),
        ("n,1,2,b", "'n' is not a number"),
        ("(2.5),1,2,b", "'(2.5)' is not a number"),
        ('"1,234",1,2,b', "'1,234' is not a number, or its decimal mark is in doubt"),
        ("\n\n2.5,1,,b", "line 5, column 'reward'"),
        ('2,1,2,"b\nb"\n2.5,1,,b', "line 5, column 'reward'"),
        ("2,5,1,2,b", "line 3: there are more fields"),
        ("2,5,1,,,b", "line 3: there are more fields"),
        ("2.5,2,7", "line 3: there are fewer fields"),
        ('2.5,1,2,"b', "log.csv"),
    ],
)
def test_faults_are_located(read, write, line, message):
    with pytest.raises(krl.InputError, match=re.escape(message)):
        read(write(CLEAN.replace("2.5,1,2,b", line)))


def test_vector_of_another_length(read, write):
    with pytest.raises(krl.InputError, match=r"line 3, column 'obs': '\[1 2 3\]' is not a vector"):
        read(write("obs,action,reward\n[1 2],0,1\n[1 2 3],0,1\n[3 4],0,1\n"))


def test_thousands_or_decimals_are_not_guessed(read, write):
    path = write("state;action;reward\n1,234;0;1\n2,345;1;1\n")
    with pytest.raises(krl.InputError, match="--decimal"):
        read(path)
    assert read(path, decimal=",").states[0, 0] == 1.234
    with pytest.raises(krl.InputError, match=r"'1\.234'"):
        read(write("state;action;reward\n1.234;0;1\n2,5;1;1\n"))


def test_total_row(read, write):
    with pytest.raises(krl.InputError, match="line 4: 'Total' is not a step"):
        read(write("day,state,action,reward\nMon,1,0,1\nTue,4,1,1\nTotal,5,1,2\n"))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_other_encodings_are_named(read, write, encoding):
    path = write(CLEAN.replace("state", "°C"), encoding=encoding)
    with pytest.raises(krl.InputError, match="--encoding"):
        read(path, state="°C")
    assert_array_equal(read(path, state="°C", encoding=encoding).rewards, [1, 2, 3])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_names_stay_text(read, tmp_path, suffix):
    name = 'it\'s "x"; -- (m/s)'
    frame = pd.DataFrame({name: [1.0, 2.0], "action": ["it's", "b"]})
    getattr(frame, f"to_{suffix}")(tmp_path / f"log.{suffix}")
    data = read(tmp_path / f"log.{suffix}", state=[name], reward=f"2 * next(`{name}`)")
    assert (data.names, data.rewards[0], data.actions[0]) == ((name,), 4, "it's")


def test_repeated_names(read, write):
    assert len(read(write("note,note,state,action,reward\na,b,1,0,1\na,b,0,0,1\n"))) == 1
    with pytest.raises(krl.InputError, match="rename one"):
        read(write("x,x,action,reward\n1,2,0,1\n3,4,0,1\n"), state="x")


def test_text_actions(read, write):
    text = "state,action,reward\n1,none,1\n2, low ,1\n3,low,1\n4,,\n"
    assert read(write(text)).actions.tolist() == ["none", "low", "low"]
    with pytest.raises(krl.InputError, match="'low' is spelt 'Low' elsewhere"):
        read(write(text.replace(" low ", "Low")))
    mixed = write("state,action,reward\n1,1,1\n2,off,1\n3,2,1\n4,,\n")
    assert read(mixed, labels=True).actions.tolist() == ["1", "off", "2"]
