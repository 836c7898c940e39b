"""Policy iteration with its defaults on random linear-quadratic problems, against Riccati's cost.

    python benchmarks/riccati.py

Each size has a stable problem, an undiscounted unstable one, a noisy unstable one, and an unstable
one whose states have very different units. First policies only just stabilise, or have far too much
gain. Costs are integrated along the continuous closed loop from 20 new starts, without the noise,
which does not change the best policy. The target is at most 1% above the optimum.
"""

import time

import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import solve_continuous_are, solve_continuous_lyapunov

import kernelrl as krl

EFFORT = 0.1
#: The fastest open-loop growth rate, discount rate, noise, spread of units and first state weight.
CASES = {
    "stable": (-0.2, 0.1, 0.0, 1, 1e4),
    "undiscounted": (0.5, 0.0, 0.0, 1, 1e-3),
    "noisy": (0.5, 0.1, 0.2, 1, 1e-3),
    "units": (1.0, 0.3, 0.0, 1e3, 1e-3),
}


def excesses(d, seed, growth, rate, noise, spread, weight):
    """Return the first and the last policy's cost over the optimum, less 1, and the seconds."""
    rng, m = np.random.default_rng([d, seed]), max(1, d // 3)
    A, B = rng.normal(size=(d, d)) / np.sqrt(d), rng.normal(size=(d, m))
    A += (growth - np.linalg.eigvals(A).real.max()) * np.eye(d)
    shifted, units = A - rate / 2 * np.eye(d), np.geomspace(1 / spread, spread, d)
    best = solve_continuous_are(shifted, B, np.eye(d), EFFORT * np.eye(m))
    K = B.T @ solve_continuous_are(A + 0.02 * np.eye(d), B, weight * np.eye(d), np.eye(m))
    first = solve_continuous_lyapunov((shifted - B @ K).T, -np.eye(d) - EFFORT * K.T @ K)
    system = krl.System(
        {f"x{i}": {"range": [-unit, unit], "noise": noise * unit} for i, unit in enumerate(units)},
        {f"u{i}": [-1e4, 1e4] for i in range(m)},
        lambda x, u: (x / units) @ (x / units) + EFFORT * u @ u,
        dynamics=lambda x, u: units * (A @ (x / units) + B @ u),
        sample_time=0.01,
        discount_rate=rate,
    )
    clock = time.process_time()
    policy = krl.PolicyIteration(seed=seed).fit(system, lambda X: -(X / units) @ K.T)
    seconds = time.process_time() - clock

    def slopes(t, flat):
        x = flat[:-1].reshape(-1, d)
        u = policy(x * units)
        return np.r_[
            (x @ A.T + u @ B.T).ravel(), np.exp(-rate * t) * ((x**2).sum() + EFFORT * (u**2).sum())
        ]

    starts = rng.uniform(-0.5, 0.5, (20, d))
    cost = solve_ivp(slopes, (0, 60), np.r_[starts.ravel(), 0], rtol=1e-5, atol=1e-7).y[-1, -1]
    optimum = ((starts @ best) * starts).sum()
    return ((starts @ first) * starts).sum() / optimum - 1, cost / optimum - 1, seconds


def main():
    print("states  problem        first policy (median)   result (worst of 3)   CPU seconds")
    for d in 2, 4, 6, 10:
        for name, case in CASES.items():
            first, last, seconds = np.transpose([excesses(d, seed, *case) for seed in range(3)])
            figures = f"{np.median(first):+23.0%}{last.max():+22.3%}{np.median(seconds):14.1f}"
            print(f"{d:6}  {name:13}{figures}", flush=True)


if __name__ == "__main__":
    main()
