"""The safety filter: its speed beside cbfpy's, and whether its guarantee holds under attack.

    pip install cbfpy elastiqp
    python benchmarks/filter.py speed       # target: twice as fast as cbfpy's fastest
    python benchmarks/filter.py guarantee   # target: no violation above 1e-6

Speed is that of one whole call from NumPy arrays to a NumPy array, on a planar double integrator
among round obstacles. Both filters get the same calls: those of runs that head for goals beyond
the obstacles, and separately those of them in which kernelrl changes the control.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import kernelrl as krl

SYSTEMS = Path(__file__).parents[1] / "examples" / "systems"
CENTRES, RADIUS = np.array([[1.5, 0.2], [-1.5, -0.3], [0.1, 1.6], [-0.2, -1.5]]), 0.6
FORCE = 2.0


def planar(obstacles):
    states = {"x": (-4, 4), "y": (-4, 4), "vx": (-2, 2), "vy": (-2, 2)}
    return krl.System(
        states,
        {"ax": (-FORCE, FORCE), "ay": (-FORCE, FORCE)},
        lambda x, u: x @ x + u @ u,
        dynamics=lambda x, u: [*x[2:], *u],
        constraints=[f"(x - {a})**2 + (y - {b})**2 >= {RADIUS}**2" for a, b in CENTRES[:obstacles]],
        sample_time=0.01,
    )


def peer(obstacles, **options):
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"  # as cbfpy advises
    os.environ["JAX_ENABLE_X64"], os.environ["JAX_PLATFORMS"] = "1", "cpu"
    import jax
    import jax.numpy as jnp
    from cbfpy import CBF, CBFConfig

    class Config(CBFConfig):
        def f(self, z):
            return jnp.array([z[2], z[3], 0.0, 0.0])

        def g(self, z):
            return jnp.vstack([jnp.zeros((2, 2)), jnp.eye(2)])

        def h_2(self, z):
            return ((z[:2] - CENTRES[:obstacles]) ** 2).sum(axis=1) - RADIUS**2

    limits = np.full(2, FORCE)
    cbf = CBF.from_config(Config(n=4, m=2, u_min=-limits, u_max=limits, **options))
    call = jax.jit(lambda z, u: cbf.safety_filter(z, u))
    return lambda state, nominal: np.asarray(call(state, nominal))


def speed():
    print("Microseconds a call: median of all, mean of all, median of the corrections")
    for obstacles in 2, 4:
        system, calls = planar(obstacles), []
        guard = krl.SafetyFilter(system)
        angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
        starts = 3.5 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles, 0 * angles])

        def drive(states, starts=starts, guard=guard, calls=calls):
            nominal = (-starts[:, :2] - states[:, :2] - 2 * states[:, 2:]).clip(-FORCE, FORCE)
            calls.extend(zip(states, nominal, strict=True))
            return guard(states, nominal)

        krl.simulate(system, drive, starts, 4, batched=True)
        changed = np.array([(guard(x, u).control != u).any() for x, u in calls])
        filters = {
            "kernelrl": guard,
            "cbfpy, defaults": peer(obstacles),
            "cbfpy, elastiqp": peer(obstacles, backend="elastiqp", solver_tol=1e-5),
        }
        print(f"{obstacles} obstacles, {changed.mean():.0%} of {len(calls)} calls are corrections")
        for name, call in filters.items():
            call(*calls[0])
            times = np.empty((3, len(calls)))
            for repeat, i in np.ndindex(times.shape):
                state, nominal = calls[i]
                clock = time.perf_counter()
                call(state, nominal)
                times[repeat, i] = 1e6 * (time.perf_counter() - clock)
            best = np.median(times, axis=0)
            figures = np.median(best), best.mean(), np.median(best[changed])
            print(f"  {name:18}" + "".join(f"{figure:7.1f}" for figure in figures))


def attacker(system, guard, runs, rng):
    """Return a filtered controller that drives each run at a barrier, now and then a new one."""
    corners = np.stack(np.meshgrid(*system.equations.ranges[len(system.low) :]), -1)
    corners = corners.reshape(-1, len(system.control_low))
    targets, ahead = rng.integers(len(system.constraints), size=runs), 5 * system.sample_time

    def drive(states):
        redrawn = rng.random(runs) < 0.004
        targets[redrawn] = rng.integers(len(system.constraints), size=redrawn.sum())
        x, u = np.tile(states, (len(corners), 1)), np.repeat(corners, runs, axis=0)
        x = x + ahead * system.rates(x + ahead / 2 * system.rates(x, u), u)
        barriers = system.barriers(x).reshape(len(corners), runs, -1)
        return guard(states, corners[barriers[:, np.arange(runs), targets].argmin(axis=0)])

    return drive


def guarantee(runs=1000, samples=300):
    print("system        certified   worst violation   infeasible samples   nearest approach")
    for path in sorted(SYSTEMS.glob("*.toml")):
        system, rng = krl.read_system(path), np.random.default_rng(7)
        if system.noisy or not system.constraints:
            continue
        guard, states = krl.SafetyFilter(system), system.sample(20 * runs, rng)
        states = states[system.allows(states) & ~system.at_goal(states)]
        certified = guard.certifies(states)
        drive, duration = attacker(system, guard, runs, rng), samples * system.sample_time
        result = krl.simulate(
            system, drive, states[certified][:runs], duration, batched=True, steps=10
        )
        nearest = system.barriers(result.states.reshape(-1, len(system.low))).min()
        figures = f"{result.violation:18.1e}{result.infeasible.sum():21}{nearest:19.1e}"
        print(f"{path.stem:14}{certified.mean():9.1%}{figures}", flush=True)

    system = krl.read_system(SYSTEMS / "docking.toml")
    position, velocity = (states := system.sample(100_000)).T
    viable = system.allows(states) & (position + velocity.clip(0) ** 2 / 2 <= 0.05)
    certified = krl.SafetyFilter(system).certifies(states)
    print(
        f"docking: {certified[viable].mean():.2%} of the states that full braking saves are ",
        end="",
    )
    print(f"certified, and {certified[~viable].sum()} others")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "guarantee"]:
        {"speed": speed, "guarantee": guarantee}[part]()
