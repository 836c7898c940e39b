"""Recover the formula behind a column of rewards, by sparse regression on the usual terms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from kernelrl.checks import Floats
from kernelrl.data.logs.names import quoted
from kernelrl.data.transitions import Transitions
from kernelrl.solvers.offline.objective import values_of

__all__ = ["recovered_formula"]

_MOST_ROWS, _MOST_TERMS = 4000, 12
_WORTH_A_TERM, _EXACT = 0.05, 1e-9  # of what is still unexplained, and of the rewards' variance
_PARSIMONY = 1e-3  # for each number, so that a price is not taken for a square with a far centre
_LEAST_EXPLAINED = 0.9
_FORMS = "{}", "abs({})", "({})**2"  # by a term's power


class _Term(NamedTuple):
    """A quantity's square or absolute value, about 0 or a fitted centre; or the quantity itself."""

    text: str
    values: Floats
    power: int
    centred: bool = False
    centre: float = 0.0

    def columns(self) -> list[Floats]:
        if self.power == 2 and self.centred:
            return [self.values**2, self.values]
        return [np.abs(self.values - self.centre) ** self.power if self.power else self.values]


def recovered_formula(data: Transitions) -> str | None:
    """Return a sum of squares, absolute values and prices that gives the rewards, if one does.

    The terms are chosen by forward selection and then backward elimination. Rows are in sequence.
    """
    rows = np.arange(len(data))[:: 1 + len(data) // _MOST_ROWS]
    costs = -data.rewards[rows]
    floor, chosen = _EXACT * costs.var() + 1e-300, list[_Term]()
    offered = [term._replace(values=term.values[rows]) for term in _terms(data)]

    def misses(terms: list[_Term]) -> float:
        weights, mean_square = _regress(terms, costs)
        return (mean_square + floor) * (
            1 + _PARSIMONY * (len(weights) + sum(t.centred for t in terms))
        )

    def centred(others: list[_Term], term: _Term) -> list[_Term]:
        if term.power == 1 and term.centred:
            ends = term.values.min(), term.values.max()
            best = minimize_scalar(
                lambda c: misses([*others, term._replace(centre=c)]),
                bounds=ends,
                options={"xatol": 1e-7 * (ends[1] - ends[0]), "maxiter": 30},
            )
            term = term._replace(centre=float(best.x))
        return [*others, term]

    for _ in range(_MOST_TERMS):
        best = min((centred(chosen, term) for term in offered), key=misses)
        if misses(best) > (1 - _WORTH_A_TERM) * misses(chosen):
            break
        chosen = best
        for _ in chosen:  # Each term in turn is dropped, or centred anew.
            rest, again = chosen[1:], centred(chosen[1:], chosen[0])
            chosen = rest if (1 - _WORTH_A_TERM) * misses(rest) < misses(again) else again
    if not chosen or misses(chosen) > (1 - _LEAST_EXPLAINED) * costs.var():
        return None
    return _written(chosen, _regress(chosen, costs)[0], float(costs.std()))


def _terms(data: Transitions) -> Iterator[_Term]:
    now, following, earlier = values_of(data)
    sensors = {quoted(name): now[name] for name in data.names}
    sensors |= {f"next({quoted(name)})": following[name] for name in data.names}
    actions = {quoted(name): now[name] for name in data.action_names}
    signals = {quoted(name): now[name] for name in data.signal_names}
    errors = {f"{a} - {b}": x - y for a, x in sensors.items() for b, y in signals.items()}
    for name in data.action_names:
        errors[f"{quoted(name)} - previous({quoted(name)})"] = now[name] - earlier[name]
    prices = {f"{a}*{b}": x * y for a, x in actions.items() for b, y in signals.items()}
    for text, values in (sensors | actions | errors).items():
        for power in (2, 1) if np.ptp(values) else ():
            yield _Term(text, values, power, centred=text not in errors)
    yield from (_Term(text, values, 0) for text, values in (actions | prices).items())


def _regress(terms: list[_Term], costs: Floats) -> tuple[Floats, float]:
    """Return the constant and the weights of the terms' columns, and the misses' mean square."""
    table = np.array([np.ones(len(costs)), *(c for term in terms for c in term.columns())])
    means = np.append(0, table[1:].mean(axis=1))
    table -= means[:, None]
    scales = np.linalg.norm(table, axis=1) + 1e-300
    table /= scales[:, None]
    weights = np.linalg.lstsq(table @ table.T, table @ costs, 1e-14)[0]
    misses = float(np.mean((costs - weights @ table) ** 2))
    weights /= scales
    weights[0] -= weights @ means
    return weights, misses


def _written(terms: list[_Term], weights: Floats, scale: float) -> str | None:
    """Return the reward's text, or None if a square or an absolute value is a gain."""
    constant, *left = weights.tolist()
    parts = []
    for term in terms:
        weight, centre = left.pop(0), term.centre
        if term.power and weight <= 0:
            return None
        if term.power == 2 and term.centred:
            centre = -left.pop(0) / (2 * weight)
            constant -= weight * centre**2
        shifted = abs(centre) > 1e-5 * float(term.values.std())
        inner = term.text + f" {'+-'[centre > 0]} {abs(centre):.7g}" * shifted
        parts.append(f"{'+-'[weight > 0]} {abs(weight):.5g}*" + _FORMS[term.power].format(inner))
    parts += [f"{'+-'[constant > 0]} {abs(constant):.7g}"] * (abs(constant) > 1e-5 * scale)
    return " ".join(parts).replace(" 1*", " ")
