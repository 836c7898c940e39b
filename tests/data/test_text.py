"""Text files as people save them give the clean result, or a message that names the place."""

import gc
import re
import tempfile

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
        ("2.5,1,NaN,b", "line 3, column 'reward': a value is missing or NaN"),
        ("1_2,1,2,b", "line 3, column 'state': '1_2' is not a number"),
        ("+-1,1,2,b", "line 3, column 'state': '+-1' is not a number"),
        ("OFF,1,2,b", "line 3, column 'state': 'OFF' is not a number"),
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


@pytest.mark.parametrize("cell", ["[1 2 3]", "[1_0, 2]", "[1, +-2]"])
def test_faulty_vectors(read, write, cell):
    with pytest.raises(krl.InputError, match=r"line 3, column 'obs': '\[1.*\]' is not a vector"):
        read(write(f"obs;action;reward\n[1, 2];0;1\n{cell};0;1\n[3, 4];0;1\n"))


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
    with pytest.raises(krl.InputError, match="line 5: 'Mean' is not a step"):
        read(write("day,state,action,reward\nMon,1,0,1\nTue,,1,1\nWed,4,1,1\nMean,2.5,1,1\n"))


@pytest.mark.parametrize("day", ["14.03.2024", "14 Mar 2024"])
def test_spaces_in_dates_do_not_split_a_file_with_one_column_of_numbers(read, write, day):
    rows = [f"{day} 08:0{i},{tag},{i + 0.5}" for i in range(3) for tag in ("temp", "valve")]
    data = read(write("\n".join(["time stamp,tag,value", *rows])), state="temp", action="valve")
    assert data.next_states.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize(
    ("name", "mark", "saved", "encoding"),
    [
        ("°C", "", "latin-1", "latin-1"),
        ("€", "", "cp1252", "Windows-1252"),
        ("温度", "", "shift_jis", "shift_jis"),
        ("°C", "", "utf-16", "utf-16"),
        ("°C", "\ufeff", "utf-16-be", "utf-16"),
        ("°C", "\ufeff", "utf-16-be", "utf-16-be"),
    ],
)
def test_other_encodings_are_named(read, write, tmp_path, monkeypatch, name, mark, saved, encoding):
    path = write(mark + CLEAN.replace("state", name), encoding=saved)
    with pytest.raises(krl.InputError, match="--encoding"):
        read(path, state=name)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert_array_equal(read(path, state=name, encoding=encoding).rewards, [1, 2, 3])
    gc.collect()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_unknown_encodings(read, write, encoding):
    with pytest.raises(krl.InputError, match="none of Python's text codecs"):
        read(write(CLEAN), encoding=encoding)


OVEN = {"state": "temp", "action": "heater", "reward": 0}
BARE = "0,0,20.1\n1,50,20.5\n2,50,20.6\n3,0,21.0\n"
TABS = BARE.replace(",", "\t")
LABVIEW = "LabVIEW Measurement\t\nSeparator\tTab\n***End_of_Header***\t\n\t\nChannels\t2\t\t\n"
LABVIEW += (
    "Y_Unit_Label\tVolts\tDeg C\t\n***End_of_Header***\t\t\t\nX_Value\theater\ttemp\tComment\n"
)


def assert_oven(data):
    assert data.states[:, 0].tolist() == [20.1, 20.5, 20.6]
    assert (data.actions.tolist(), data.next_states[-1, 0]) == ([0, 50, 50], 21)


@pytest.mark.parametrize(
    "text",
    [
        BARE,
        "\ufeff" + BARE,
        "Oven, second try\n\n" + BARE,
        "a,b,c\n" + BARE,
        BARE.replace(",", ";").replace(".", ","),
        BARE.replace(",", " "),
        re.sub(r"(?m)^|,", "   ", BARE),
        BARE.replace(",", "\t  ").replace("\n", "\t\n"),
        re.sub(r"(?m)^(\d)", r"2024-02-03 06:0\1:00", BARE),
        re.sub(r"(?m)^(.*),(.*),(.*)$", r"\3,\2,\1", "time,heater,temp\n" + BARE),
    ],
)
def test_columns_stand_in_for_a_header(read, write, text):
    assert_oven(read(write(text), columns="time,heater,temp", **OVEN))


@pytest.mark.parametrize("columns", [None, "heater,temp", "a,b,heater,temp"])
def test_every_column_needs_a_name(read, write, columns):
    with pytest.raises(krl.InputError, match="--columns"):
        read(write(BARE.replace("20.5", "nan")), columns=columns, **OVEN)


@pytest.mark.parametrize(
    "text",
    [
        "  time  heater   temp\n" + re.sub(r"[^,\n]+,?", lambda m: m[0].strip(",").rjust(7), BARE),
        "time (s)  heater  temp\n" + BARE.replace(",", "    "),
        LABVIEW + TABS,
        LABVIEW + re.sub(r"(?m)^\d", "", TABS).replace(".", ","),
        re.sub(r"\d,(.*),(.*)", r"temp:\2,heater:\1", BARE),
        "Ready\n" + re.sub(r"\d,(.*),(.*)", r"heater = \1\ttemp = \2", BARE),
        re.sub(r"(\d),(.*),(.*)", r"12:00:0\1.250 -> temp: \3 heater: \2", BARE),
    ],
)
def test_layouts_of_instruments(read, write, text):
    assert_oven(data := read(write(text, "oven.txt"), **OVEN))
    assert "20.1" in text.splitlines()[data.rows[0] - 1].replace(",1", ".1")


def test_a_switch_is_a_number(read, write):
    data = read(write("state,action,reward\nOFF,0,1\nON,1,1\nOff,1,1\n"))
    assert (data.states.tolist(), data.next_states.tolist()) == ([[0], [1]], [[1], [0]])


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


@pytest.mark.parametrize(
    ("text", "line"),
    [(BARE, 1), ("time,heater,temp\n" + re.sub(r"(?m)^(\d),\d+", r"06:0\1,on", BARE), 2)],
)
def test_a_faulty_first_row_is_no_title_and_no_units(read, write, text, line):
    with pytest.raises(krl.InputError, match=f"line {line}, column 'temp': 'ERR'"):
        read(write(text.replace("20.1", "ERR")), columns="time,heater,temp", **OVEN)
