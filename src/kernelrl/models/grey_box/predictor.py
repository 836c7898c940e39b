"""A fitted structure as a predictor: its state after some readings, and its run from there."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from kernelrl.checks import Floats, as_floats
from kernelrl.models.grey_box.correction import MOST_KERNELS
from kernelrl.models.grey_box.fitting import Fit
from kernelrl.models.grey_box.kernel import Kernel
from kernelrl.models.grey_box.loops import Noise, Rows, Track
from kernelrl.models.grey_box.structure import MOST_STEPS, Structure
from kernelrl.models.grey_box.wiring import Wiring
from kernelrl.models.state_space.records import Records
from kernelrl.models.symbolic.system import System

__all__ = ["Predictor"]

_OPENING = 100  # rows from which a record's first state is refined
_STEP = 0.5  # of an input's standard deviation, up and down: enough to overcome friction


@dataclass(frozen=True, eq=False)
class Predictor:
    """A filter with its parameters.

    Attributes:
        centre: the log's mean readings, and then its mean inputs as the equations take them.
        typical: the state is typically (1, such a row - `centre`) @ typical.
    """

    structure: Structure
    point: Floats
    noise: Noise
    centre: Floats
    typical: Floats

    @classmethod
    def of(cls, fit: Fit) -> Self:
        """Return a fit's predictor. Its loads start from their means in the log."""
        structure, n, z = fit.structure, fit.structure.order, fit.track.states
        seen = np.column_stack([fit.records.filled, fit.rows.inputs])
        centre, spread = seen.mean(axis=0), seen.std(axis=0)
        spread[spread <= 1e-12 * np.abs(centre)] = np.inf
        causes = np.column_stack([np.ones(len(seen)), (seen - centre) / spread])
        typical = np.linalg.lstsq(causes, z[:, :n], rcond=1e-2)[0]
        # Another record may start unlike any row of these.
        left = 2 * (z[:, :n] - causes @ typical).var(axis=0) + 0.05 * z[:, :n].var(axis=0)
        left += (1e-3 * structure.system.span) ** 2
        unknowns = z[:, structure.unknowns]
        first = np.r_[left, (z[:, n : 2 * n] ** 2).mean(axis=0), unknowns.var(axis=0)]
        point = np.append(structure.position(unknowns.mean(axis=0)), fit.point[structure.count :])
        noise = fit.noise._replace(first=first)
        if not noise.process.any():
            noise = _state_noise(fit)._replace(first=first)
        return cls(structure, point, noise, centre, typical / np.append(1, spread)[:, None])

    def to_json(self) -> dict[str, Any]:
        """Return plain data."""
        structure = self.structure
        arrays = {name: getattr(self, name) for name in ("point", "centre", "typical")}
        return {name: array.tolist() for name, array in (arrays | self.noise._asdict()).items()} | {
            "system": structure.system.to_json(),
            "wiring": asdict(structure.wiring),
            "kernels": list(map(asdict, structure.kernels)),
            "steps": structure.steps,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], p: int, m: int) -> Self:
        """Undo `to_json`, for a log of p sensors and m inputs. Inconsistencies raise ValueError."""
        system, steps = System.from_json(saved["system"]), int(saved["steps"])
        wiring = Wiring.from_json(saved["wiring"], system.equations, m)
        kernels = tuple(Kernel.from_json(each, system.equations) for each in saved["kernels"])
        structure, width = Structure(system, wiring, kernels, steps), p + len(wiring.inputs)
        a, q = structure.unknowns.stop, structure.count + len(structure.basis)
        shapes = {"point": q, "centre": width, "typical": (1 + width, structure.order)}
        point, centre, typical, first, process, sensors = (
            as_floats(saved[name], name).reshape(shape)
            for name, shape in (shapes | {"first": a, "process": a, "sensors": p}).items()
        )
        sound = (
            0 < steps <= MOST_STEPS and len(wiring.sensors) == p and len(kernels) <= MOST_KERNELS
        )
        if not (sound and min(first.min(), process.min()) >= 0 and sensors.min() > 0):
            raise ValueError("a predictor's parts do not fit together")
        return cls(structure, point, Noise(first, process, sensors), centre, typical)

    def fit(self, records: Records) -> Fit:
        """Return itself on records, from their likeliest first states."""
        opening = records.select(
            records.starts[:-1, None] + np.outer(records.lengths.clip(0, _OPENING), [0, 1])
        )
        local = self._guessed(opening).improved(6).improved(3).local
        return replace(self._guessed(records), local=local)

    def run(self, records: Records) -> Track:
        """Run along records, and freely where readings are missing."""
        return self.fit(records).track

    def coast(self, z: Floats, inputs: Floats) -> Track:
        """Run free from the filter's vector, under inputs as the equations take them."""
        first = self.structure.first(z[None, : self.structure.order], self.point)
        first[0, : len(z)] = z
        unread = np.full((len(inputs), len(self.noise.sensors)), np.nan)
        rows = Rows(unread, np.ascontiguousarray(inputs), np.array([0, len(inputs)]))
        return self.structure.run(rows, first, self.noise)

    def step_response(self, steps: int, spreads: Floats) -> Floats:
        """Return the response (steps, p, m) to a step in each of a log's inputs, per unit."""
        structure, p = self.structure, len(self.noise.sensors)
        wiring = replace(structure.wiring, slews=(0.0,) * len(structure.wiring.slews))
        z = structure.first(self.typical[:1], self.point)[0, : structure.unknowns.stop]

        def readings(step: Floats) -> Floats:
            inputs = np.outer(np.arange(steps + 1) > 0, step)
            change = wiring.rows(Records(inputs, inputs, np.array([0, steps + 1]))).inputs[1:]
            return self.coast(z, self.centre[p:] + change).predictions

        with np.errstate(all="ignore"):
            sizes = np.diag(_STEP * spreads)
            return np.stack([(readings(s) - readings(-s)) / (2 * s.sum()) for s in sizes], axis=2)

    def _guessed(self, records: Records) -> Fit:
        structure, n, starts = self.structure, self.structure.order, records.starts[:-1]
        rows = structure.wiring.rows(records)
        seen = np.column_stack([rows.readings[starts], rows.inputs[starts]])
        guesses = self.typical[0] + np.nan_to_num(seen - self.centre) @ self.typical[1:]
        states = guesses, 2 * np.sqrt(self.noise.first[:n]), np.zeros(guesses.shape)
        noises, weights = (self.noise, self.noise), np.ones(len(records))
        return Fit(structure, records, rows, self.point, *states, *noises, weights, settled=True)


def _state_noise(fit: Fit) -> Noise:
    """Return the noise on the states and the sensors that best explains a free-run fit's errors."""
    n, span = fit.structure.order, fit.structure.system.span
    states = np.append(span, np.zeros(len(fit.noise.first) - n)) ** 2
    noise = Noise(fit.noise.first + 1e-2 * states, 1e-5 * states, fit.noise.sensors / 10)
    floor = fit.floor._replace(process=1e-16 * states)
    return replace(fit, noise=noise, floor=floor, correlation=1.0).tuned(12).noise
