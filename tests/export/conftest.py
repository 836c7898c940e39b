"""Compile an export with a driver that reads states and writes answers, and run it."""

import shutil
import subprocess

import numpy as np
import pytest

STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror"
SANITISED = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
UNWRITTEN = -12345.0
DRIVER = """
#include <stdio.h>
#include "{header}"

int main(void)
{{
    {number} in[{P}_STATES + {P}_ACTIONS];
    if ({p}_self_test()) return 9;
    while (fread(in, sizeof *in, {inputs}, stdin)) {{
        {number} out[{P}_ACTIONS + 2];
        for (int j = 0; j < {P}_ACTIONS + 2; j++) out[j] = {unwritten};
        out[{P}_ACTIONS] = {call};
        fwrite(out, sizeof out, 1, stdout);
    }}
    return 0;
}}
"""
CALLS = {
    "act": "{p}_act(in, out)",
    "filter": "{p}_filter(in, in + {P}_STATES, out, out + {P}_ACTIONS + 1)",
}


@pytest.fixture(scope="session")
def cc():
    """Return a function that runs the compiler under strict flags."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def compile_(flags, *arguments):
        command = ["cc", *STRICT.split(), *flags.split(), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return compile_


@pytest.fixture(scope="session")
def run_c(cc):
    """Return a function from an export and rows of inputs to C's actions, statuses and margins.

    The self-test runs first, and all of it under the address and undefined-behaviour sanitisers.
    """

    def run(written, rows, call="act", flags=SANITISED):
        prefix, single = written.function.removesuffix("_act"), written.precision == "single"
        words = {"p": prefix, "P": prefix.upper(), "number": "float" if single else "double"}
        driver, program = written.source.with_name("driver.c"), written.source.with_name("driver")
        text = DRIVER.format(
            header=written.header.name,
            inputs=rows.shape[1],
            unwritten=int(UNWRITTEN),
            call=CALLS[call].format(**words),
            **words,
        )
        driver.write_text(text)
        cc(f"{flags} -D{words['P']}_SELF_TEST", driver, written.source, "-lm", "-o", program)
        dtype = np.float32 if single else float
        done = subprocess.run(
            [program],
            input=rows.astype(dtype).tobytes(),
            capture_output=True,
            env={"ASAN_OPTIONS": "detect_leaks=0"},
        )
        assert (done.returncode, done.stderr) == (0, b"")
        out = np.frombuffer(done.stdout, dtype).reshape(len(rows), -1).astype(float)
        out[out == UNWRITTEN] = np.nan
        return out[:, :-2], out[:, -2].astype(int), out[:, -1]

    return run


@pytest.fixture(scope="session")
def compiled_size(cc):
    """Return a function from an export to its bytes of flash, which checks that it has no state."""
    if not shutil.which("size"):
        pytest.skip("needs binutils")

    def measure(written, level):
        target = written.source.with_suffix(".o")
        cc(f"{level} -c", written.source, "-o", target)
        report = subprocess.check_output(["size", target], text=True)
        text, data, zeroed = map(int, report.splitlines()[1].split()[:3])
        assert data == zeroed == 0
        return text

    return measure


@pytest.fixture(scope="session")
def near_and_far():
    """Return a function that spreads 10,000 states about these, a fifth of them up to 1e6 away."""

    def spread(states, count=10_000, farthest=6):
        rng = np.random.default_rng(1)
        reach = np.where(rng.random(count) < 0.2, 10 ** rng.uniform(0, farthest, count), 0.1)
        noise = rng.normal(size=(count, states.shape[1])) * states.std(axis=0)
        return rng.choice(states, count) + reach[:, None] * noise

    return spread
