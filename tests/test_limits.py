"""Input past a limit of docs/limits.md is refused at once, in a process with little memory."""


def test_learners_and_kernels(capped):
    capped("""
        from kernelrl.kernels import Gaussian

        def data(n, d=1, actions=2):
            states = np.random.default_rng(0).random((n, d))
            return krl.Transitions(states, np.arange(n) % actions, states[:, 0], states)

        long, wide, varied, k = data(10**6), data(10**5, 65), data(10**6, 1, 10**6), Gaussian()
        refused(lambda: k(long.states), "1e+09", "apply")
        refused(lambda: krl.KBRL(k).fit(long[:50_001]), "50,000", "KBSF")
        refused(lambda: krl.KBRL(k, neighbors=101).fit(long), "2e+08", "KBSF")
        refused(lambda: krl.KBSF(10_001, k).fit(long), "2e+08", "sparse form")
        refused(lambda: krl.KBSF(long.states, k).fit(long), "2e+08", "sparse form")
        refused(lambda: krl.KBSF(5000, k, neighbors=(10**4, 6)).fit(long), "2e+08", "fewer")
        refused(lambda: krl.KBSF(10, k).fit(varied), "256", "kernelrl.fit")
        refused(lambda: krl.error_bounds(krl.KBSF(10, k), long), "20,000", "data[::10]")
        refused(lambda: krl.error_bounds(krl.KBSF(9000, k), long[:20_000]), "1e+07", "data[::10]")
        refused(lambda: krl.fit(wide), "64", "deep RL")
        refused(lambda: krl.fit(long, representatives=50_001), "50,000")
        named = krl.Transitions(long.states[:9000], (np.arange(9000) % 257).astype(str),
                                long.rewards[:9000], long.states[:9000])
        refused(lambda: krl.fit(named), "256", "components")
    """)


def test_models_and_constraints(capped):
    capped("""
        def data(d=1, m=1):
            rng = np.random.default_rng(0)
            x, u = rng.random((3000 + 1, d)), rng.random((3000, m))
            names = [f"x{i}" for i in range(d)]
            return krl.Transitions(x[:-1], u, x[1:, 0], x[1:], names=names)

        sensors, inputs, wide = data(11), data(1, 13), data(25)
        refused(lambda: krl.identify(sensors), "10 sensors", "state=")
        refused(lambda: krl.identify(inputs), "12 inputs", "action=")
        refused(lambda: krl.fit(sensors, track="x0"), "10 sensors", "state=")
        refused(lambda: krl.fit(wide, constraints="x0 < 2"), "24", "Keep")
    """)


def test_environments(capped):
    capped("""
        import gymnasium
        from gymnasium.spaces import Box, Discrete

        class Task(gymnasium.Env):
            def __init__(self, observations, actions=Discrete(2)):
                self.observation_space, self.action_space = observations, actions

            def reset(self, *, seed=None, options=None):
                return self.observation_space.sample(), {}

        refused(lambda: krl.train(Task(Box(0, 1, (65,)))), "64", "deep RL")
        refused(lambda: krl.train(Task(Box(0, 1, (1,)), Discrete(257))), "256", "components")
        line = Task(Box(0, 1, (1,)))
        refused(lambda: krl.train(line, effort=17), "16")
        refused(lambda: krl.train(lambda: line, workers=65), "64")
        refused(lambda: krl.train(Task(Box(0, 1, (25,))), constraints="x0 < 1"), "24", "Keep")
        many = [f"x < {i}" for i in range(65)]
        refused(lambda: krl.train(line, names=["x"], constraints=many), "64", "min()")
        refused(lambda: krl.collect(Task(Discrete(10**9))), "10,000", "features")
        refused(lambda: krl.collect(Task(Box(0, 1, (9, 9)))), "image", "features")
    """)


def test_logs_and_files(capped):
    capped("""
        import dataclasses, os, zipfile
        from pathlib import Path

        def read(source, **options):
            return lambda: krl.read_transitions(source, verbose=False, **options)

        log = {"obs": np.zeros((10**5, 6)), "action": np.zeros(10**5), "reward": np.zeros(10**5)}
        refused(read(log, lags=10**9), "256", "resample")
        refused(read(log | {"obs": np.zeros((10**5, 257))}), "256", "features")
        timed = log | {"time": np.arange(10**5), "obs": np.zeros(10**5)}
        refused(read(timed, resample=1e-4), "1e+08", "resample")
        refused(read(log, reward="1+" * 10**6 + "1"), "characters")
        refused(read(log, reward="abs(" * 300 + "1" + ")" * 300), "nest")

        Path("log.csv").write_text("state,action,reward\\n" + "1,0,1\\n" * 4 * 10**6)
        os.truncate("log.csv", 2**32)  # The rest is a hole, which takes no disk.
        refused(read("log.csv"), "1e+09", "open_log")

        with zipfile.ZipFile("large.krl", "w") as archive:
            archive.writestr("header.json", "{}")
            archive.infolist()[0].file_size = 2**31 + 1
        refused(lambda: krl.load("large.krl"), "2 GiB")
        policy = krl.KBRL(krl.kernels.Gaussian()).fit(krl.Transitions([0], [0], [0], [0])).policy_
        large = dataclasses.replace(policy, fingerprints=np.broadcast_to(np.uint64(0), 2**28))
        refused(lambda: large.save("p.krl"), "2 GiB", "KBSF")
    """)
