"""The cases of benchmarks/performance.py for systems, controllers, value functions and export.

The system is a chain of masses on softening springs, driven at one end, and is no example.
"""

from functools import partial

import numpy as np

import kernelrl as krl

KERNEL = krl.kernels.Gaussian(1.5)
STEP = 0.05


def chain(masses, folder, terms=1):
    """Write the system file, with the springs' law as a sum of `terms`, and return its path."""

    def spring(stretch):
        return " + ".join(f"tanh({k}*({stretch}))/{k * terms}" for k in range(1, terms + 1))

    places = ["0", *(f"x{i}" for i in range(masses))]
    lines = [f"sample_time = {STEP}", "discount_rate = 0.1", 'constraints = ["x0 >= -0.3"]']
    lines.append(f'cost = "{" + ".join(f"{x}**2" for x in places[1:])} + 0.05*u**2"')
    for i in range(masses):
        pull = spring(f"x{i + 1} - x{i}") if i < masses - 1 else "0"
        rate = f"{pull} - ({spring(f'x{i} - {places[i]}')}) - 0.3*v{i}" + " + u" * (i == 0)
        lines += [f"[states.x{i}]", "range = [-1, 1]", f'rate = "v{i}"']
        lines += [f"[states.v{i}]", "range = [-1, 1]", f'rate = "{rate}"']
    path = folder / "chain.toml"
    path.write_text("\n".join([*lines, "[controls.u]", "range = [-2.5, 2.5]"]))
    return path


def uncached(function, *arguments, **options):
    """Return a call that compiles its system's formulas anew, as a first call does."""
    from kernelrl.models.symbolic import native

    native._cached.cache_clear()
    return partial(function, *arguments, **options)


def samples(size, continuous, seed=0):
    """Return the arguments of `fit` for a damped, four-dimensional rotation."""
    states = np.random.default_rng(seed).uniform(-1, 1, (size, 4))
    drift = np.sin(np.roll(states, 1, axis=1)) - 1.5 * states
    dynamics = {"drift": drift} if continuous else {"next_states": states + STEP * drift}
    return {"states": states, "costs": (states**2).sum(axis=1), **dynamics}


def estimator_cases(name, size, whole=False, **settings):
    """Yield the case of `fit`; with `whole` also the others, which estimators largely share."""
    label, continuous = f"`{name}`" + ", sparse" * bool(settings), name.startswith("CT")

    def fit(size, _):
        return partial(getattr(krl, name)(KERNEL, **settings).fit, **samples(size, continuous))

    def partial_fit(size, _):
        model = getattr(krl, name)(KERNEL, **settings)
        batches = [samples(size // 4, continuous, seed) for seed in range(4)]
        return lambda: [model.partial_fit(**batch) for batch in batches]

    def predict(queries, folder):
        return partial(fit(size, folder)().predict, samples(queries, continuous, 9)["states"])

    yield f"{label}: `fit`", "samples", size, fit
    if whole:
        yield f"{label}: `partial_fit` in four", "samples", size, partial_fit
        yield f"{label}: `predict`", "states", 20_000, predict


def read_system(terms, folder):
    return uncached(krl.read_system, chain(2, folder, terms // 3))


def build_filter(terms, folder):
    return uncached(krl.SafetyFilter, krl.read_system(chain(2, folder, terms // 3)))


def run_filter(size, folder):
    system = krl.read_system(chain(2, folder))
    return partial(krl.SafetyFilter(system), system.sample(size), system.sample_controls(size, 1))


def solve(percent, folder):
    return uncached(krl.solve, chain(2, folder), effort=percent / 100)


def solve_command(percent, folder):
    return ["solve", chain(2, folder), "--effort", percent / 100, "-o", folder / "c.krl"]


def with_models(size, folder):
    """Return a controller whose law is this many models of one linear law."""
    from kernelrl.solvers.optimal_control.laws import LocalLaws

    system = krl.read_system(chain(2, folder))
    states, gain = system.sample(size), np.array([[-1.0, -1.5, 0.2, -0.3]])
    cost_to_go = (states**2).sum(axis=1), 2 * states, np.tile(2 * np.eye(4), (size, 1, 1))
    laws = LocalLaws(system, states, *cost_to_go, states @ gain.T, np.tile(gain, (size, 1, 1)))
    return krl.Controller(laws, krl.SafetyFilter(system), {"duration": 2.0})


def saved(agent, folder):
    agent.save(folder / "saved.krl")
    return folder / "saved.krl"


def act(size, folder):
    controller = with_models(10_000, folder)
    return partial(controller.step, 0.3 * controller.system.sample(size))


def simulate(runs, folder):
    controller = with_models(10_000, folder)
    return partial(
        krl.simulate, controller.system, controller, 0.3 * controller.system.sample(runs)
    )


def evaluate_command(runs, folder):
    return ["evaluate", saved(with_models(10_000, folder), folder), "--episodes", runs]


def save(size, folder):
    return partial(with_models(size, folder).save, folder / "c.krl")


def load(size, folder):
    return uncached(krl.load, saved(with_models(size, folder), folder))


def smoothed(size, _):
    """Return a policy with this many centres."""
    data = krl.collect("kernelrl/PuddleWorld-v0", steps=size)
    return krl.KBRL(krl.kernels.Exponential(0.02), neighbors=5, tol=1e-2).fit(data).policy_


def export(make, size, folder):
    return partial(make(size, folder).export, folder / "p.c")


def export_command(make, size, folder):
    return ["export", saved(make(size, folder), folder), "-o", folder / "p.c"]


CASES = [
    *estimator_cases("CTGP", 400, whole=True),
    *estimator_cases("CTGP", 10_000, coherence=0.7),
    *estimator_cases("GPTD", 400),
    *estimator_cases("GPTD", 10_000, coherence=0.7),
    *estimator_cases("CTKF", 10_000, whole=True),
    *estimator_cases("DTKF", 10_000),
    *estimator_cases("ResidualGradient", 2000),
    *estimator_cases("EmbeddedMDP", 200),
    ("`read_system`", "spring terms", 15, read_system),
    ("`SafetyFilter`: build", "spring terms", 3, build_filter),
    ("`SafetyFilter`: call", "states", 1000, run_filter),
    ("`solve`", "% effort", 10, solve),
    ("`kernelrl solve`", "% effort", 10, solve_command),
    ("`Controller.step`", "states", 10_000, act),
    ("`simulate`", "runs", 50, simulate),
    ("`kernelrl evaluate`, controller", "runs", 100, evaluate_command),
    ("`Controller.save`", "models", 10_000, save),
    ("`load`, controller", "models", 10_000, load),
    ("`Controller.export`", "models", 10_000, partial(export, with_models)),
    ("`kernelrl export`, controller", "models", 10_000, partial(export_command, with_models)),
    ("`Policy.export`", "centres", 10_000, partial(export, smoothed)),
    ("`kernelrl export`, policy", "centres", 10_000, partial(export_command, smoothed)),
]
