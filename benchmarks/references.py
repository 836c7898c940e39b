"""Reference solutions for the example systems: a regular grid, and trajectory optimisation.

Neither shares a solver with kernelrl. Both take the equations from a `System`.
"""

from contextlib import suppress

import numpy as np
from scipy import sparse

#: For each file in examples/systems: the starts, and how long each run lasts.
TASKS = {
    "pendulum": ([(3.09, 0), (2, 0), (1, 0), (-2.5, 2), (0.3, 0), (3, -4), (-1, 3), (1.5, 1)], 15),
    "docking": ([(-4.5, 0), (-3, 1.4), (-1, 1.2), (-2, -1), (-0.5, 0.9), (-0.2, -1.2)], 15),
    "cartpole": (
        [
            *[(0, 0, 3.1, 0), (0.6, 0, 3, 0), (-0.6, 0, 2.5, 0)],
            *[(0, 1, -2, 1), (0.3, 0, 0.2, 0), (0, 0, 1.5, 0)],
        ],
        10,
    ),
    "levitation": (
        [(6.9e-4, 0), (1.6e-4, 0), (3e-4, 0.04), (5.5e-4, -0.05), (6e-4, 0.02), (2.5e-4, -0.03)],
        0.05,
    ),
    "obstacle": (
        [
            *[(-3.5, 0, 0, 0), (-3, -0.5, 0, 0), (-3.5, -0.4, 1.5, 0)],
            *[(-2.5, 2, 0, -1), (1, -2, 0, 1), (-2.4, -0.3, 0, 0)],
        ],
        8,
    ),
    "quadrotor": (
        [
            *[(-2.5, 0.5, 0, 0, 0, 0), (2, 2.5, 0, 0, 0, 0), (0, 0.3, 0.5, 0, -0.5, 0)],
            *[(1, 2, -0.6, 2, -1, 2), (-1, 1, 0, -2, 1, -3), (2.5, 0.1, 0, 0, 0, 0)],
        ],
        4,
    ),
    "gusty": (
        [(3.09, 0), (2, 0), (1, 0), (-2.5, 2), (0.3, 0), (3, -4), (-1, 3), (0, 0)] * 128,
        12,
    ),
    "mountain_car": ([(-0.5, 0), (-0.6, 0), (-0.4, 0), (-1, 0), (0, 0), (-0.5, -0.03)], 150),
}


class Grid:
    """Value iteration with multilinear interpolation on a regular grid; one control, one noise.

    Each of `levels` controls is held for `hold`. The controller looks one such step ahead.
    """

    def __init__(self, system, points, levels, hold, tol=1e-3):
        self.system, self.points, self.hold = system, points, hold
        self.actions = np.linspace(system.control_low, system.control_high, levels)
        self.discount = np.exp(-system.discount_rate * hold)
        self.periodic = system.periods > 0
        self.cell = system.span / np.where(self.periodic, points, points - 1)
        indices = np.indices([points] * len(self.cell)).reshape(len(self.cell), -1).T
        costs, transitions = self._outcomes(system.low + indices * self.cell)
        self.values = np.zeros(len(indices))
        for _ in range(10_000):  # modified policy iteration: a backup, then sweeps of its policy
            q = costs + self.discount * (transitions @ self.values).reshape(costs.shape)
            best, old, self.values = q.argmin(axis=0), self.values, q.min(axis=0)
            if np.abs(self.values - old).max() <= tol * self.values.mean():
                break
            rows = best * len(best) + np.arange(len(best))
            chain, paid = transitions[rows], costs.ravel()[rows]
            for _ in range(8):
                self.values = paid + self.discount * (chain @ self.values)

    def __call__(self, states):
        costs, transitions = self._outcomes(states)
        q = costs + self.discount * (transitions @ self.values).reshape(costs.shape)
        return self.actions[q.argmin(axis=0)]

    def _outcomes(self, states):
        system, h = self.system, self.hold
        x, u = np.tile(states, (len(self.actions), 1)), np.repeat(self.actions, len(states), axis=0)
        k1 = system.rates(x, u)
        k2 = system.rates(x + h / 2 * k1, u)
        k3 = system.rates(middle := x + h / 2 * k2, u)
        end = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + system.rates(x + h * k3, u))
        costs = h * np.sqrt(self.discount) * system.cost(middle, u)
        costs += 100 * h * ~system.allows(end)
        if system.noisy:
            kick = np.sqrt(h) * system.diffusion(middle)[:, :, 0]
            transitions = (self._interpolation(end + kick) + self._interpolation(end - kick)) / 2
        else:
            transitions = self._interpolation(end)
        if system.has_goal:
            transitions = (sparse.diags(1.0 - system.at_goal(end)) @ transitions).tocsr()
        return costs.reshape(len(self.actions), -1), transitions

    def _interpolation(self, states):
        n, size = len(states), self.points
        place = (self.system.wrap(states) - self.system.low) / self.cell
        place = place.clip(0, np.where(self.periodic, size, size - 1) - 1e-9)
        columns, weights = np.zeros((1, n), np.int32), np.ones((1, n))
        for along in place.T:
            below = along.astype(np.int32)
            above, share = (below + 1) % size, along - below
            columns = np.vstack([columns * size + below, columns * size + above])
            weights = np.vstack([weights * (1 - share), weights * share])
        starts = np.arange(0, columns.size + 1, len(columns))
        shape = n, size ** states.shape[1]
        return sparse.csr_array((weights.T.ravel(), columns.T.ravel(), starts), shape)


def optimal_cost(system, guesses, duration):
    """Return the least costs that IPOPT finds by multiple shooting, with a control for each sample.

    `guesses` has a list for each start, of pairs of states (samples + 1, d) and controls.
    """
    import casadi

    from kernelrl.models.symbolic.program import Program

    e, h = system.equations, system.sample_time / 2
    d, m, samples = len(e.x), len(e.u), round(duration / system.sample_time)
    x, u = casadi.SX.sym("x", d), casadi.SX.sym("u", m)
    names = {"add": "plus", "subtract": "minus", "multiply": "times", "divide": "rdivide"}
    program = Program.of([*e.x, *e.u], [*e.rates, e.cost, *e.barriers])
    registers = casadi.vertsplit(casadi.vertcat(x, u))
    for operation, *operands in program.steps:
        if operation == "number":
            registers.append(casadi.SX(operands[0]))
        elif operation == "negative":
            registers.append(-registers[operands[0]])
        else:
            function = getattr(casadi, names.get(operation, operation))
            registers.append(function(*(registers[i] for i in operands)))
    model = casadi.Function("f", [x, u], [casadi.vertcat(*(registers[i] for i in program.outputs))])
    y, cost = x, 0
    for step in range(2):
        stages = [model(y, u)]
        for share in 0.5, 0.5, 1:
            stages.append(model(y + share * h * stages[-1][:d], u))
        mean = (stages[0] + 2 * stages[1] + 2 * stages[2] + stages[3]) / 6
        y += h * mean[:d]
        cost += h * np.exp(-system.discount_rate * h * (step + 0.5)) * mean[d]
    sample = casadi.Function("step", [x, u], [y, cost, model(y, u)[d + 1 :, 0]]).map(samples)

    problem = casadi.Opti()
    scaled_x, scaled_u = problem.variable(d, samples + 1), problem.variable(m, samples)
    X, U = np.diag(system.span) @ scaled_x, np.diag(system.control_span) @ scaled_u
    ends, costs, barriers = sample(X[:, :-1], U)
    total = costs @ np.exp(-system.discount_rate * 2 * h * np.arange(samples))
    problem.minimize(
        total
        / (duration * system.cost(system.sample(99), system.sample_controls(99)).mean())
        * samples
    )
    problem.subject_to(np.diag(1 / system.span) @ ends == scaled_x[:, 1:])
    problem.subject_to(scaled_x[:, 0] == (start := problem.parameter(d)))
    for j, (low, high) in enumerate(e.ranges[d:] / system.control_span[:, None]):
        problem.subject_to(problem.bounded(low, scaled_u[j, :], high))
    for j, size in enumerate(system.barriers(system.sample(99)).std(axis=0)):
        problem.subject_to(barriers[j, :] / size >= 0)
    options = {"print_level": 0, "sb": "yes", "max_iter": 200, "tol": 1e-7}
    problem.solver("ipopt", {"print_time": False, "expand": True}, options)
    best = np.full(len(guesses), np.inf)
    for i, (states, controls) in ((i, guess) for i, row in enumerate(guesses) for guess in row):
        problem.set_value(start, states[0] / system.span)
        problem.set_initial(scaled_x, (states / system.span).T)
        problem.set_initial(scaled_u, (controls / system.control_span).T)
        with suppress(RuntimeError):  # this guess did not converge
            best[i] = min(best[i], problem.solve().value(total))
    return best
