"""The scikit-learn style estimator behind every pair of an operator and a learner."""

from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted, validate_data

from kernelrl.checks import (
    Array,
    Floats,
    as_floats,
    as_queries,
    as_rows,
    by_name,
    column_names,
    same_length,
)
from kernelrl.errors import InputError, suggestion
from kernelrl.kernels import Gaussian, Kernel
from kernelrl.rkhs.functionals import Functionals, Representers
from kernelrl.rkhs.gaussian_process import ExactGP, Posterior, SparseGP
from kernelrl.rkhs.interpolation import interpolated
from kernelrl.rkhs.learning import Batch, Fit, Learner
from kernelrl.rkhs.noise import along_episodes
from kernelrl.rkhs.operators import Embedding, MeanEmbedding, Operator

__all__ = ["Anchors", "Tune", "ValueEstimator"]

Anchors = tuple[ArrayLike, ArrayLike]
Tune = bool | Literal["together"]

_REMEMBERED = 4_000  # the latest samples, from which `score` may interpolate the dynamics


@dataclass(frozen=True)
class _Memory:
    """What later calls need beside the learner's fit."""

    recent: Functionals
    episode: tuple[Any, float] | None = None
    embedding: Embedding | None = None
    samples: dict[str, Any] | None = None


class ValueEstimator(BaseEstimator):
    """Estimate a fixed policy's value function V from samples of its cost, U V = cost.

    Args:
        kernel: the kernel of V. None is a Gaussian as wide as the states' standard deviations.
        operator: U, a `Generator`, `SampledStep` or `MeanEmbedding`.
        learner: an `ExactGP`, `SparseGP`, `NormalizedLMS` or `GradientDescent`.
        tune: choose a Gaussian process's widths, noise and amplitude by the marginal likelihood
            of the first batch. With "together" the widths keep their ratios.

    Attributes:
        kernel_, learner_: the settings in use, after any tuning.
        coef_, basis_: the coefficients, and the functionals that they weigh.
        feature_names_in_: the states' columns, if they were a frame with names. Later frames of
            states must have the same, in that order.
        noise_, amplitude_, log_marginal_likelihood_: for Gaussian processes.
    """

    tune: Tune = False
    kernel_: Kernel
    learner_: Learner
    n_features_in_: int
    feature_names_in_: Array
    _fit: Fit
    _memory: _Memory
    _prior: "ValueEstimator | None" = None

    def __init__(
        self,
        kernel: Kernel | None,
        operator: Operator | MeanEmbedding,
        learner: Learner,
        tune: Tune = False,
    ) -> None:
        self.kernel, self.operator, self.learner, self.tune = kernel, operator, learner, tune

    def fit(
        self,
        states: ArrayLike,
        costs: ArrayLike,
        *,
        anchors: Anchors | None = None,
        prior: "ValueEstimator | None" = None,
        **dynamics: Any,
    ) -> Self:
        """Learn afresh from states (n, d), their costs (n,) and the operator's keywords.

        Those are `drift` and `covariance` in continuous time, where a cost is a rate, and
        `next_states`, `terminated` and `episodes` in discrete time. `anchors` is a pair of states
        and their known values. A `prior` is another fitted estimator, whose value function is the
        prior mean in place of 0.
        """
        if prior is not None and (prior is self or not hasattr(prior, "basis_")):
            raise InputError("prior must be another value estimator, already fitted.")
        return self._learn(states, costs, anchors, dynamics, prior, resume=False)

    def partial_fit(
        self,
        states: ArrayLike,
        costs: ArrayLike,
        *,
        anchors: Anchors | None = None,
        **dynamics: Any,
    ) -> Self:
        """Learn from further samples, as in `fit`. Earlier samples and anchors still count."""
        resume = hasattr(self, "coef_")
        return self._learn(states, costs, anchors, dynamics, self._prior, resume)

    def predict(self, states: ArrayLike, return_std: bool = False) -> Any:
        """Return the value at states (n, d) or one state, and with `return_std` its deviation."""
        rows, pick = self._queries(states)
        values = np.sum([part._value.values(rows) for part in self._parts()], axis=0)[pick]
        if not return_std:
            return values
        return values, self._fit.deviations(Functionals.values_at(rows))[pick]

    def gradient(self, states: ArrayLike) -> Floats:
        """Return the value's gradient: (n, d), or (d,) for one state."""
        rows, pick = self._queries(states)
        return np.sum([part._value.gradients(rows) for part in self._parts()], axis=0)[pick]

    def predict_cost(self, states: ArrayLike, return_std: bool = False, **dynamics: Any) -> Any:
        """Return U V under these dynamics (G.1), and its deviation without the noise (G.2)."""
        rows, pick = self._queries(states)
        given = self._checked(dynamics, self._names, required=self._memory.embedding is None)
        given.pop("episodes", None)
        if pick == 0:
            given = {
                k: v if k == "covariance" else np.reshape(v, (1, -1)) for k, v in given.items()
            }
        if self._memory.embedding is None:
            functionals = self.operator.functionals(rows, **given)  # type: ignore[union-attr]
        else:
            functionals = self._memory.embedding.functionals(rows)
        costs = self._means(functionals)[pick]
        return (costs, self._fit.deviations(functionals)[pick]) if return_std else costs

    def score(self, states: ArrayLike, costs: ArrayLike, **dynamics: Any) -> float:
        """Return R² of the predicted costs, which is 1 where the Bellman equation holds exactly.

        Model selection passes no dynamics unless metadata routing is on. They are then
        interpolated from the nearest fitted samples. Errors are relative to the costs' variance,
        or to their square where they are all equal.
        """
        rows, _ = self._queries(states)
        observed = as_rows(costs, "costs", 1)[:, 0]
        same_length(states=rows, costs=observed)
        if dynamics or self._memory.embedding:
            predicted = self.predict_cost(states, **dynamics)
        else:
            predicted = self._means(interpolated(self.kernel_, self._memory.recent, rows))
        scale = observed.var() if np.ptp(observed) else observed[0] ** 2 or 1.0
        return float(1 - np.mean((predicted - observed) ** 2) / scale)

    def get_metadata_routing(self) -> MetadataRequest:
        """Ask scikit-learn's model selection for the dynamics, in `score` as well as `fit`."""
        request = MetadataRequest(owner=type(self).__name__)
        for name in self.operator.dynamics:
            for method in request.fit, request.partial_fit, request.score:
                method.add_request(param=name, alias=True)
        for method in request.fit, request.partial_fit:
            method.add_request(param="anchors", alias=True)
        return request

    def _parts(self) -> "list[ValueEstimator]":
        """Return the estimators whose own functions add up to the value."""
        return [self, *(self._prior._parts() if self._prior else [])]

    def _means(self, functionals: Functionals) -> Floats:
        return np.sum([part._fit.means(functionals) for part in self._parts()], axis=0)

    def _learn(
        self,
        states: Any,
        costs: Any,
        anchors: Any,
        dynamics: dict[str, Any],
        prior: "ValueEstimator | None",
        resume: bool,
    ) -> Self:
        if resume:
            self._check_names(states)
        names = self._names if resume else column_names(states)
        rows = as_rows(states, "states", self.n_features_in_ if resume else None).copy()
        targets = as_rows(costs, "costs", 1)[:, 0]
        same_length(states=rows, costs=targets)
        samples = {"states": rows, "costs": targets, **self._checked(dynamics, names)}
        samples["anchors"] = _as_anchors(anchors, rows.shape[1], names)
        kernel = self.kernel_ if resume else _as_kernel(self.kernel, rows)
        batch, memory = self._observe(kernel, samples, self._memory if resume else None)
        if prior is not None:
            as_rows(rows[:1], "states", prior.n_features_in_)
            batch = replace(batch, targets=batch.targets - prior._means(batch.functionals))
        learner = self.learner_ if resume else self.learner
        if not resume and self.tune:
            kernel, learner = self._tuned(kernel, learner, batch)
        fit = learner.learn(kernel, batch, self._fit if resume and not memory.embedding else None)
        if not np.isfinite(fit.coefficients).all():
            raise InputError("The fit overflowed. Rescale the costs, the dynamics or the widths.")
        self._value: Representers = Representers(kernel, fit.basis, fit.coefficients)
        self._fit, self._memory, self._prior = fit, memory, copy(prior)
        self.kernel_, self.learner_, self.n_features_in_ = kernel, learner, rows.shape[1]
        if names:
            self.feature_names_in_ = np.array(names, dtype=object)
        elif self._names:
            del self.feature_names_in_
        self.coef_, self.basis_ = fit.coefficients, fit.basis
        if isinstance(fit, Posterior) and isinstance(learner, ExactGP | SparseGP):
            self.noise_, self.amplitude_ = learner.noise, fit.amplitude
            self.log_marginal_likelihood_ = float(fit.log_likelihood)
        return self

    def _observe(
        self, kernel: Kernel, samples: dict[str, Any], before: _Memory | None
    ) -> tuple[Batch, _Memory]:
        """Return the samples as a batch. An embedding is learnt anew, so its batch has them all."""
        operator = self.operator
        if isinstance(operator, MeanEmbedding):
            samples = _pooled(samples, before and before.samples)
            steps = samples["states"], samples["next_states"], samples["terminated"]
            embedding = operator.learn(kernel, *steps)
            batch = Batch(embedding.functionals(samples["states"]), samples["costs"])
            memory = _Memory(batch.functionals[:0], None, embedding, samples)
        else:
            names = samples.keys() - {"costs", "anchors", "episodes"}
            functionals = operator.functionals(**{name: samples[name] for name in names})
            batch, last = Batch(functionals, samples["costs"]), None
            if "episodes" in samples:
                discounts, last = -functionals.factors[:, 1, 0], before.episode if before else None
                order, spreads, links, last = along_episodes(samples["episodes"], discounts, last)
                batch = Batch(functionals[order], samples["costs"][order], 0, spreads, links)
            recent = before.recent.followed_by(functionals) if before else functionals
            memory = _Memory(recent[np.arange(len(recent))[-_REMEMBERED:]], last)
        known = samples["anchors"]
        functionals = Functionals.values_at(known[:, :-1]).followed_by(batch.functionals)
        targets = np.concatenate([known[:, -1], batch.targets])
        return replace(batch, functionals=functionals, targets=targets, known=len(known)), memory

    def _tuned(self, kernel: Kernel, learner: Learner, batch: Batch) -> tuple[Kernel, Any]:
        from kernelrl.rkhs.tuning import tuned

        if self.tune not in (True, "together"):
            raise InputError(f"tune must be True, False or 'together', not {self.tune!r}.")
        if not isinstance(learner, ExactGP | SparseGP):
            raise InputError("tune needs a Gaussian process; use GridSearchCV for other learners.")
        return tuned(kernel, learner, batch, self.tune != "together")

    def _checked(
        self, dynamics: dict[str, Any], columns: list[str], required: bool = True
    ) -> dict[str, Any]:
        """Return the keywords that are not None, with frames put in the order of `columns`."""
        names, me = self.operator.dynamics, type(self).__name__
        given = {name: value for name, value in dynamics.items() if value is not None}
        for name in sorted(given.keys() - set(names)):
            raise InputError(f"{me} takes {', '.join(names)}, not {name}.{suggestion(name, names)}")
        if required and names[0] not in given:
            raise InputError(f"{me} needs {names[0]}=..., with one row for each state.")
        for name in given.keys() & {"drift", "next_states"}:
            given[name] = by_name(given[name], columns, others=True)
        return given

    @property
    def _names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", []))

    def _check_names(self, states: Any) -> None:
        """Hold a frame's columns to those of `fit`. An array has none, and is taken in order."""
        if self._names and column_names(states):
            try:
                validate_data(self, states, reset=False, skip_check_array=True)
            except ValueError as error:
                raise InputError(str(error)) from None

    def _queries(self, states: ArrayLike) -> tuple[Floats, int | slice]:
        """Return the states as rows, and the index that gives a result the caller's shape."""
        if not hasattr(self, "coef_"):
            check_is_fitted(self)
        self._check_names(states)
        array = as_floats(by_name(states, self._names), "states")
        if array.ndim == 1 and self.n_features_in_ == 1:
            array = array[:, None]
        rows, single = as_queries(array, self.n_features_in_)
        return rows, 0 if single else slice(None)


def _as_kernel(kernel: object, states: Floats) -> Kernel:
    if kernel is None:
        return Gaussian(np.where(np.ptp(states, axis=0) > 0, states.std(axis=0), 1.0).tolist())
    if not isinstance(kernel, Kernel):
        raise InputError(
            f"kernel must be one of krl.kernels, such as Gaussian(1.0), not {kernel!r}."
        )
    return deepcopy(kernel)


def _as_anchors(anchors: Anchors | None, d: int, names: list[str]) -> Floats:
    """Return rows of a state and its value."""
    if anchors is None:
        return np.empty((0, d + 1))
    if not isinstance(anchors, tuple | list) or len(anchors) != 2:
        raise InputError("anchors must be a pair (states, values), such as ([[0, 0]], [0]).")
    points = as_floats(by_name(anchors[0], names), "The anchors' states")
    points, _ = as_queries(points.reshape(-1, 1) if d == 1 else points, d, "The anchors' states")
    values = as_floats(anchors[1], "The anchors' values").ravel()
    if len(values) not in (1, len(points)):
        raise InputError(f"anchors has {len(points)} states, but {len(values)} values.")
    return np.column_stack([points, np.broadcast_to(values, len(points))])


def _pooled(samples: dict[str, Any], earlier: Any) -> dict[str, Floats]:
    """Return copies of a batch of transitions, after the earlier ones if there are any."""
    n, d = samples["states"].shape
    arrays = samples | {
        "next_states": as_rows(samples["next_states"], "next_states", d),
        "terminated": as_rows(samples.get("terminated", np.zeros(n)), "terminated", 1),
    }
    parts = [earlier, arrays] if earlier else [arrays]
    return {name: np.concatenate([part[name] for part in parts]) for name in arrays}
