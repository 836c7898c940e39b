"""Print a straight-line program as LLVM assembly that works on a vector of samples at a time."""

import numpy as np

from kernelrl.systems.program import Program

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

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def module(self, program: Program, repeat: bool) -> str:
        self.lines += ["entry:", "br label %next", "next:"]
        self.lines.append("%column = phi i64 [0, %entry], [%following, %finish]")
        given = [
            self.value(f"load {_VECTOR}, ptr {self.cell('%in', i)}, align 8")
            for i in range(program.inputs)
        ]
        self.lines += ["br label %body", "body:"]
        results = self.loop(program, given) if repeat else self.steps(program, given)
        self.lines += ["br label %finish", "finish:"]
        for i, result in enumerate(results):
            self.lines.append(f"store {_VECTOR} {result}, ptr {self.cell('%out', i)}, align 8")
        self.lines.append(f"%following = add i64 %column, {WIDTH}")
        more = self.value("icmp slt i64 %following, %columns")
        self.lines += [f"br i1 {more}, label %next, label %end", "end:", "ret void", "}"]
        head = "define void @run(ptr %in, ptr %out, i64 %columns) nounwind {"
        return "\n".join([*sorted(self.declarations), head, *self.lines])

    def loop(self, program: Program, given: list[str]) -> list[str]:
        carried = range(len(program.outputs))
        for i in carried:
            self.lines.append(f"%old{i} = phi {_VECTOR} [{given[i]}, %next], [%new{i}, %body]")
        results = self.steps(program, [f"%old{i}" for i in carried] + given[len(carried) :])
        finished = self.truth(f"%old{carried[-1]}")
        for i in carried:
            self.lines.append(f"%new{i} = {self.choice(finished, f'%old{i}', results[i])}")
        bits = self.value(f"bitcast {_TRUTHS} {self.truth(f'%new{carried[-1]}')} to i{WIDTH}")
        everyone = self.value(f"icmp eq i{WIDTH} {bits}, -1")
        self.lines += [f"br i1 {everyone}, label %leave, label %body", "leave:"]
        return [f"%new{i}" for i in carried]

    def steps(self, program: Program, inputs: list[str]) -> list[str]:
        registers = list(inputs)
        for operation, *operands in program.steps:
            if operation == "number":
                registers.append(_constant(operands[0]))
            else:
                registers.append(self.value(self.step(operation, [registers[i] for i in operands])))
        return [registers[i] for i in program.outputs]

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
        offset = self.value(f"add i64 %column, {self.value(f'mul i64 %columns, {row}')}")
        return self.value(f"getelementptr double, ptr {table}, i64 {offset}")

    def truth(self, operand: str) -> str:
        return self.value(f"fcmp une {_VECTOR} {operand}, zeroinitializer")

    def choice(self, test: str, yes: str, no: str) -> str:
        return f"select {_TRUTHS} {test}, {_VECTOR} {yes}, {_VECTOR} {no}"
