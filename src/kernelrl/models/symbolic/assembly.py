"""Print a straight-line program as LLVM assembly that works on a vector of samples at a time."""

from collections.abc import Sequence

import numpy as np

from kernelrl.models.symbolic.program import Program

__all__ = ["WIDTH", "Writer"]

#: Samples in one vector. A call handles a whole number of vectors.
WIDTH = 8

_VECTOR = f"<{WIDTH} x double>"
_TRUTHS = f"<{WIDTH} x i1>"
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "olt", "less_equal": "ole", "equal": "oeq", "min": "olt", "max": "ogt"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}


def _constant(number: float) -> str:
    bits = f"double 0x{np.float64(number).view(np.uint64):016X}"
    return f"<{', '.join([bits] * WIDTH)}>"


class Writer:
    """Writes `void run(double *inputs, double *outputs, int64 columns)` as LLVM assembly."""

    def __init__(self, stride: int | None = None) -> None:
        self.stride = stride or "%columns"
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def module(self, program: Program, repeat: bool) -> str:
        self.lines += ["entry:", "br label %next", "next:"]
        self.lines.append("%column = phi i64 [0, %entry], [%following, %finish]")
        given = [self.load("%in", i) for i in range(program.inputs)]
        if repeat:
            self.loop(program, given)
        else:
            self.store(self.steps(program, dict(enumerate(given)), program.outputs))
        self.lines += ["br label %finish", "finish:"]
        self.lines.append(f"%following = add i64 %column, {WIDTH}")
        more = self.value("icmp slt i64 %following, %columns")
        self.lines += [f"br i1 {more}, label %next, label %end", "end:", "ret void", "}"]
        head = "define void @run(ptr %in, ptr %out, i64 %columns) nounwind {"
        return "\n".join([*sorted(self.declarations), head, *self.lines])

    def loop(self, program: Program, given: list[str]) -> None:
        """Store each lane's outputs as it ends.

        Lanes that have ended run on unheeded, so that no round waits for the test of the last.
        """
        carried = range(len(program.outputs))
        self.store(given[: len(carried)])
        idle = self.truth(given[carried[-1]])
        self.lines += ["br label %body", "body:"]
        for i in carried:
            self.lines.append(f"%old{i} = phi {_VECTOR} [{given[i]}, %next], [%new{i}, %go]")
        self.lines.append(f"%ended = phi {_TRUTHS} [{idle}, %next], [%over, %go]")
        results = self.gated(program, [f"%old{i}" for i in carried] + given[len(carried) :])
        self.lines += [f"%new{i} = bitcast {_VECTOR} {results[i]} to {_VECTOR}" for i in carried]
        self.lines.append(f"%over = or {_TRUTHS} %ended, {self.truth(results[-1])}")
        before, after = (
            self.value(f"bitcast {_TRUTHS} %{x} to i{WIDTH}") for x in ("ended", "over")
        )
        same = self.value(f"icmp eq i{WIDTH} {before}, {after}")
        self.lines += [f"br i1 {same}, label %go, label %keep", "keep:"]
        kept = [self.load("%out", i) for i in carried]
        pairs = zip(kept, results, strict=True)
        self.store([self.value(self.choice("%ended", *pair)) for pair in pairs])
        self.lines += ["br label %go", "go:"]
        everyone = self.value(f"icmp eq i{WIDTH} {after}, -1")
        self.lines += [f"br i1 {everyone}, label %leave, label %body", "leave:"]

    def load(self, table: str, row: int) -> str:
        return self.value(f"load {_VECTOR}, ptr {self.cell(table, row)}, align 8")

    def store(self, results: list[str]) -> None:
        for i, result in enumerate(results):
            self.lines.append(f"store {_VECTOR} {result}, ptr {self.cell('%out', i)}, align 8")

    def gated(self, program: Program, inputs: list[str]) -> list[str]:
        """Return the outputs. If the last is where(gate, a, b), skip a while no lane needs it.

        The same goes for every output with that gate.
        """
        known, steps = dict(enumerate(inputs)), dict(enumerate(program.steps, program.inputs))
        last = steps.get(program.outputs[-1], ("",))
        if last[0] != "where":
            return self.steps(program, known, program.outputs)
        usual = [steps[i][3] if steps.get(i, ())[:2] == last[:2] else i for i in program.outputs]
        *shut, gate = self.steps(program, known, [*usual, last[1]])
        bits = self.value(f"bitcast {_TRUTHS} {self.truth(gate)} to i{WIDTH}")
        nobody = self.value(f"icmp eq i{WIDTH} {bits}, 0")
        self.lines += [f"br i1 {nobody}, label %either, label %open", "open:"]
        pairs = zip(shut, self.steps(program, known, program.outputs), strict=True)
        self.lines += ["br label %either", "either:"]
        return [self.value(f"phi {_VECTOR} [{a}, %body], [{b}, %open]") for a, b in pairs]

    def steps(self, program: Program, known: dict[int, str], wanted: Sequence[int]) -> list[str]:
        """Return some registers, after the steps that they need and that are not yet `known`."""
        steps, needed = list(enumerate(program.steps, program.inputs)), set(wanted)
        for i, (operation, *operands) in reversed(steps):
            if i in needed and operation != "number":
                needed.update(operands)
        for i, (operation, *operands) in steps:
            if operation == "number":
                known[i] = _constant(operands[0])
            elif i in needed and i not in known:
                known[i] = self.value(self.step(operation, [known[j] for j in operands]))
        return [known[i] for i in wanted]

    def step(self, operation: str, operands: list[str]) -> str:
        a, b = operands[0], operands[-1]
        if operation in _ARITHMETIC:
            return f"{_ARITHMETIC[operation]} contract {_VECTOR} {a}, {b}"
        if operation == "negative":
            return f"fneg {_VECTOR} {a}"
        if operation == "two_to":  # the sum's low bits are the biased exponent
            whole = f"<{WIDTH} x i64>"
            total = self.value(f"fadd {_VECTOR} {a}, {_constant(2.0**52 + 1023)}")
            bits = self.value(f"bitcast {_VECTOR} {total} to {whole}")
            shifted = self.value(f"shl {whole} {bits}, <{', '.join(['i64 52'] * WIDTH)}>")
            return f"bitcast {whole} {shifted} to {_VECTOR}"
        if operation == "exponent":  # the reverse, for a positive number
            whole = f"<{WIDTH} x i64>"
            bits = self.value(f"bitcast {_VECTOR} {a} to {whole}")
            biased = self.value(f"lshr {whole} {bits}, <{', '.join(['i64 52'] * WIDTH)}>")
            number = self.value(f"uitofp {whole} {biased} to {_VECTOR}")
            return f"fsub {_VECTOR} {number}, {_constant(1023)}"
        if operation == "where":
            return self.choice(self.truth(a), operands[1], b)
        if operation in _INTRINSICS:
            name = f"@llvm.{_INTRINSICS[operation]}.v{WIDTH}f64"
            self.declarations.add(f"declare {_VECTOR} {name}({_VECTOR})")
            return f"call {_VECTOR} {name}({_VECTOR} {a})"
        if operation in _COMPARISONS:
            test = self.value(f"fcmp {_COMPARISONS[operation]} {_VECTOR} {a}, {b}")
        elif operation == "logical_not":
            test = self.value(f"fcmp oeq {_VECTOR} {a}, zeroinitializer")
        elif operation.startswith("logical_"):
            word = operation.removeprefix("logical_")
            test = self.value(f"{word} {_TRUTHS} {self.truth(a)}, {self.truth(b)}")
        else:
            return self.lane_by_lane("pow" if operation == "power" else operation, operands)
        if operation in ("min", "max"):
            return self.choice(test, a, b)
        return f"uitofp {_TRUTHS} {test} to {_VECTOR}"

    def lane_by_lane(self, function: str, operands: list[str]) -> str:
        self.declarations.add(
            f"declare double @{function}({', '.join(['double'] * len(operands))})"
        )
        code = f"bitcast {_VECTOR} zeroinitializer to {_VECTOR}"
        for lane in range(WIDTH):
            parts = [self.value(f"extractelement {_VECTOR} {x}, i32 {lane}") for x in operands]
            result = self.value(f"call double @{function}(double {', double '.join(parts)})")
            code = f"insertelement {_VECTOR} {self.value(code)}, double {result}, i32 {lane}"
        return code

    def value(self, code: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {code}")
        return f"%v{len(self.lines) - 1}"

    def cell(self, table: str, row: int) -> str:
        offset = self.value(f"add i64 %column, {self.value(f'mul i64 {self.stride}, {row}')}")
        return self.value(f"getelementptr double, ptr {table}, i64 {offset}")

    def truth(self, operand: str) -> str:
        return self.value(f"fcmp une {_VECTOR} {operand}, zeroinitializer")

    def choice(self, test: str, yes: str, no: str) -> str:
        return f"select {_TRUTHS} {test}, {_VECTOR} {yes}, {_VECTOR} {no}"
