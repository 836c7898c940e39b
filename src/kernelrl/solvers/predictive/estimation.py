"""Design the observer: check the sensors, choose the undeclared loads, and tune the noise."""

import math

import numpy as np

from kernelrl.checks import Floats
from kernelrl.errors import InputError
from kernelrl.models.symbolic.calculus import jacobian
from kernelrl.models.symbolic.system import System
from kernelrl.models.symbolic.terms import Term, as_term
from kernelrl.solvers.predictive.linear import Operating
from kernelrl.solvers.predictive.programs import readings
from kernelrl.solvers.predictive.settings import Estimator
from kernelrl.solvers.predictive.smoothing import sampled, spread, sticking

__all__ = ["check_sensors", "estimator"]

_FIRST_LOAD = 0.03  # a load's deviation at the start; 1 is as much as a control's half range
_LOAD_DRIFT, _UNKNOWN_DRIFT = 0.003, 0.006  # deviations that build up in one response time
_EXPECTED_DRIFT = 0.03  # the same for the loads of an identified model
_FASTEST_DRIFT = 0.03  # of a load in one sample, at the greatest boost
_LAG = 4.0  # samples: the time constant of a load's estimate, however good the sensors are
_LONG_DELAY = 8  # samples that halve the observer's pace, since no dead time is known exactly
_TELLING = 0.002  # how much of a parameter's effect must differ from what the others can have
_QUIET = 0.2  # on all drifts, if no noise can hide a change from the boost
_LEAST_BRIDGE, _LEAST_PACE = 10, 25  # samples


def check_sensors(system: System) -> None:
    """Refuse sensors that miss some motion that a limit depends on, at ordinary signals."""
    e = system.equations
    if e.sensors and e.barriers:
        low, high = e.signal_ranges.T
        for signals in (low + high) / 2, np.where(low * high < 0, 0, (low + high) / 2):
            points = e.draw(16)
            points[:, len(e.ranges) :][:, : len(signals)] = signals
            _check_at(system, points)


def _check_at(system: System, points: Floats) -> None:
    """The rows of C, C A, C A A', ... span what is seen, with A and A' from any of the points."""
    e, n = system.equations, len(system.low)

    def slopes(terms: list[Term]) -> Floats:
        flat = [entry for row in jacobian(terms, e.x) for entry in row]
        return sampled(e, flat, points).reshape(len(points), len(terms), n) * system.span

    motions, seen = slopes(e.rates) / system.span[:, None], _basis(slopes(readings(e)))
    for _ in range(n):
        seen = _basis(np.concatenate([seen[None], seen @ motions]))
    limits = slopes(e.barriers)
    unseen = np.abs(limits - limits @ seen.T @ seen).max(axis=0)
    for label, missed, whole in zip(e.labels, unseen, np.abs(limits).max(axis=0), strict=True):
        if missed.max() > 1e-6 * whole.max():
            name = system.state_names[int((missed * (whole > 0)).argmax())]
            raise InputError(
                f"The sensors ({', '.join(system.sensor_names)}) cannot reveal the state {name!r}, "
                f"which the constraint {label!r} needs. Add a sensor that depends on it, or on a "
                "state that it moves."
            )


def estimator(system: System, at: Operating, pace: float) -> Estimator:
    """Return the observer for a plant that takes `pace` samples to respond."""
    e, n, k = system.equations, len(system.low), len(system.unknown_names)
    halves = np.diff(e.unknown_ranges).ravel() / 2
    speeds = np.quantile(np.abs(sampled(e, at.rates)), 0.75, axis=0)
    speeds = np.where(speeds > 0, speeds, system.span / (pace * e.sample_time))
    loads = _loads(system, at, speeds)
    late = 1 + max(a.delay for a in e.actuators) / _LONG_DELAY
    count, root = loads.shape[1], math.sqrt(max(pace, _LEAST_PACE))
    if not any(sensor.noise for sensor in e.sensors) and not system.noisy:
        root /= _QUIET
    load_drift = (_EXPECTED_DRIFT if e.discrete else _LOAD_DRIFT) / root
    hidden = np.r_[_UNKNOWN_DRIFT / root * halves, np.full(count, load_drift)]
    flat = [entry for row in jacobian(at.rates, e.unknowns) for entry in row]
    effects = np.c_[np.median(np.abs(sampled(e, flat)), axis=0).reshape(n, k), loads]
    disturbances = np.maximum(np.linalg.norm(effects * hidden, axis=1), 0.1 * load_drift * speeds)
    noise = np.zeros((k + count + n,) * 2)
    if system.noisy:
        factors = sampled(e, [entry for row in e.noise for entry in row]).reshape(
            -1, n, len(e.noise[0])
        )
        noise[-n:, -n:] = (factors @ factors.mT).mean(axis=0) * (1 if e.discrete else e.sample_time)
    held = sticking(e, as_term(e.sample_time))[1][:, None]  # in each rate, and then in its causes
    frictions = 1.25 * (held / np.where(effects != 0, np.abs(effects), np.inf)).max(axis=0)
    frictions[k:] = np.maximum(frictions[k:], 0.1 * held.any())
    start = at.point[:n]
    prior = np.diag(np.r_[halves**2 / 3, np.full(count, _FIRST_LOAD**2), np.zeros(n)])
    prior[-n:, -n:] = _first_states(system, at)
    return Estimator(
        loads=loads,
        prior=np.r_[e.unknown_ranges.mean(axis=1), np.zeros(count), start],
        prior_covariance=prior,
        noise=noise,
        drift=np.r_[hidden, _LAG * late * e.sample_time * disturbances] ** 2,
        frictions=np.r_[frictions, np.zeros(n)],
        most_boost=max(_FASTEST_DRIFT / late**3 / load_drift, 1.0) ** 2,
        bridge=max(math.ceil(pace), _LEAST_BRIDGE),
    )


def _first_states(system: System, at: Operating) -> Floats:
    """Return the covariance of the start: any allowed state, but most likely near an equilibrium.

    So the first reading moves the states that it does not show towards their values at rest.
    """
    e, n = system.equations, len(system.low)
    points = e.draw(2048)
    allowed = (sampled(e, e.barriers, points) > 0).all(axis=1)
    gaps = (
        points[allowed if allowed.sum() > 8 * n else slice(None), :n] - at.point[:n]
    ) / system.span
    slopes = at.usual_slopes(at.rates, [*e.x, *e.u]) * np.diff(e.ranges).T
    moving = _basis(slopes / np.maximum(np.abs(slopes).max(axis=1, keepdims=True), 1e-300))
    resting = (np.eye(len(e.ranges)) - moving.T @ moving)[:n, :n] * at.rests
    return (gaps.T @ gaps / len(gaps) + resting) * np.outer(system.span, system.span)


def _loads(system: System, at: Operating, speeds: Floats) -> Floats:
    """Return loads that, with the unknowns, can explain any steady readings.

    That makes the control free of offset (Pannocchia and Rawlings 2003). It takes a full row rank
    of [[A, loads], [C, 0]]. Loads on the controls come first, and then loads on single states.
    """
    e, n = system.equations, len(system.low)
    terms, scales = [*at.rates, *readings(e)], np.r_[speeds, spread(e, readings(e))]

    def columns(inputs: list[Term], spans: Floats) -> Floats:
        return (at.usual_slopes(terms, inputs) * spans / scales[:, None]).T

    basis = _basis(columns(e.x, system.span))
    chosen: list[Floats] = []

    def novelty(column: Floats) -> Floats:
        return np.linalg.norm(column - column @ basis.T @ basis, axis=-1)

    for column in columns(e.unknowns, np.diff(e.unknown_ranges).ravel() / 2):
        basis = _basis(np.vstack([basis, column])) if novelty(column) > _TELLING else basis
    disturbances = columns(e.u, system.control_span / 2)
    disturbances /= np.maximum(np.abs(disturbances).max(axis=1, keepdims=True), 1.0)
    for candidates, least in (disturbances, _TELLING), (np.eye(n, len(terms)), 1e-6):
        while len(chosen) < n and novelty(candidates).max() > least:
            chosen.append(candidates[novelty(candidates).argmax()])
            basis = _basis(np.vstack([basis, chosen[-1]]))
    return (np.reshape(chosen, (-1, len(terms)))[:, :n] * speeds).T


def _basis(vectors: Floats) -> Floats:
    """Return orthonormal rows that span these, whatever their lengths."""
    rows = vectors.reshape(-1, vectors.shape[-1])
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    rows = rows / np.maximum(lengths, max(1e-6 * lengths.max(initial=0.0), 1e-300))
    _, sizes, axes = np.linalg.svd(rows, full_matrices=False)
    return axes[sizes > 1e-8]
