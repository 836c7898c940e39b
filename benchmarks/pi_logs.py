"""Does `fit`, on the log of a sluggish PI, beat the PI that is best on the true plant?

    python benchmarks/pi_logs.py [PLANT ...] [--seeds 10 11 12]

loops.py has the plants. Costs are of 16 new scenarios of 1,000 steps, over those of the tuned PI.
The offset is the largest mean error in the last 200 of 1,000 steps under a steady set-point and
load, over the sensor's noise. The swing is the largest standard deviation there, likewise.
"""

import argparse
import time
import warnings

import loops
import numpy as np

import kernelrl as krl

GAINS = 1.0, 0.8, 1.2


def settled(kind, policy):
    """Return the offset and the swing under each of `GAINS`."""
    targets, loads, noise = loops.scenarios(kind, 4 * len(GAINS), 1000, 2)
    steady = (np.broadcast_to(each[0], each.shape) for each in (targets, loads))
    gains = np.repeat(GAINS, 4)[:, None]
    *_, outputs = loops.run(kind, policy.start(), *steady, noise, gains)
    errors = (outputs[-200:] - targets[0]) / kind.noise
    figures = np.abs(errors.mean(axis=0)), errors.std(axis=0)
    return [figure.reshape(len(GAINS), -1).max(axis=1) for figure in figures]


def study(kind, seed):
    data, started = loops.log_of(kind, seed), time.process_time()
    policy = krl.fit(data, seed=seed)
    seconds, trials = time.process_time() - started, loops.scenarios(kind, 16, 1000, 1)
    controls = policy.start(), *(loops.pi(kind, *f(kind)) for f in (loops.sluggish, loops.tuned))
    ours, logged, tuned = (loops.costs(kind, control, *trials).mean() for control in controls)
    offsets, swings = settled(kind, policy)
    figures = logged / tuned, ours / tuned, offsets[0], offsets[1:].max(), swings.max(), seconds
    said = "problem" if policy.info["problems"] else "imitates" * policy.info["imitates"]
    print(f"| {kind.__name__} | {seed} |", *(f"{x:.2f} |" for x in figures), said, "|", flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", default=list(loops.KINDS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print("| Plant | Seed | Log | Fitted | Offset | Gain off | Swing | CPU seconds | Verdict |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    rows = np.array([study(loops.KINDS[n], seed) for seed in options.seeds for n in options.plants])
    _, worst, offset, off, swing, seconds = rows.max(axis=0)
    print(
        f"\nThe cost averages {rows[:, 1].mean():.3f} of the tuned PI's. At most it is "
        f"{worst:.2f}, the offset {offset:.2f} ({off:.2f} with the gain 20% off), the swing "
        f"{swing:.2f} and the time {seconds:.1f} s."
    )


if __name__ == "__main__":
    main()
