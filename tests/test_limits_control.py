"""Systems, controllers and value functions refuse input past the limits of docs/limits.md."""

from pathlib import Path

DOCKING = Path(__file__).parents[1] / "examples" / "systems" / "docking.toml"


def test_systems_and_controllers(capped):
    capped(f"""
        def system(states=1, controls=1, cost="x0**2", noise=0, **options):
            table = dict(range=[-1, 1], rate="u0", noise=noise)
            x = dict.fromkeys([f"x{{i}}" for i in range(states)], table)
            u = dict.fromkeys([f"u{{i}}" for i in range(controls)], (-1, 1))
            return krl.System(x, u, cost, sample_time=0.1, **options)

        refused(lambda: system(states=25), "24", "split")
        refused(lambda: system(controls=8), "7", "split")
        refused(lambda: system(noise=[1] * 49), "48", "covariance")
        refused(lambda: system(constraints=[f"x0 < {{i}}" for i in range(65)]), "64", "min()")
        refused(lambda: system(cost="x0 + " * 10**6 + "1"), "20,000", "parts")
        refused(lambda: system(cost="x0 + " * 300 + "1"), "200", "parentheses")
        chain = dict(p0="x0") | dict((f"p{{i + 1}}", f"sin(p{{i}}) + {{i}}") for i in range(50_000))
        refused(lambda: system(parameters=chain), "10,000", "train")
        with open("large.toml", "wb") as file:
            file.truncate(2**32)
        refused(lambda: krl.read_system("large.toml"), "1,000,000", "fit")

        def many(count, table):
            return dict.fromkeys([f"k{{i}}" for i in range(count)], table)

        def actuator(**table):
            return lambda: krl.System(dict(x=state), dict(u0=table), "x**2", sample_time=0.1)

        state = dict(range=[-1, 1], rate="u0")
        refused(lambda: system(signals=many(10**5, (0, 1))), "16")
        refused(lambda: system(unknowns=many(10**5, (0, 1))), "12")
        refused(lambda: system(sensors=many(10**5, dict(reading="x0"))), "32")
        refused(lambda: system(horizon=1e12), "100,000", "sample_time")
        refused(actuator(range=[0, 1], delay=1e12), "250", "sample_time")
        refused(actuator(values=[0, 1], dwell=1e12), "10,000", "sample_time")
        refused(actuator(values=list(range(17))), "16")

        refused(lambda: krl.SafetyFilter(system(states=7), 0.1), "6", "tighten")
        refused(lambda: krl.solve("{DOCKING}", effort=17), "16")
        refused(lambda: krl.simulate(system(), abs, [0], duration=1e9), "shorter duration")
        refused(lambda: krl.PolicyIteration(samples=10**9).fit(system()), "100,000", "starts")
        refused(lambda: krl.PolicyIteration(duration=1e9).fit(system()), "2,000,000", "Shorten")
    """)


def test_value_functions(capped):
    capped("""
        states = np.random.default_rng(0).normal(size=(200_000, 4))

        def fit(model, n=len(states)):
            dynamics = {model.operator.dynamics[0]: states[:n] / 2}
            return lambda: model.fit(states[:n], np.ones(n), **dynamics)

        narrow = krl.kernels.Gaussian(0.01)
        refused(fit(krl.CTGP(), 10_001), "10,000", "coherence")
        refused(fit(krl.GPTD(tune=True)), "10,000", "coherence")
        refused(fit(krl.EmbeddedMDP(), 4001), "4,000", "GPTD")
        refused(fit(krl.ResidualGradient()), "100,000", "DTKF")
        refused(fit(krl.CTKF(narrow)), "4,000", "Lower coherence")
        refused(fit(krl.GPTD(narrow, coherence=0.9)), "4,000", "Lower coherence")
    """)
