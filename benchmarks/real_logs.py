"""Does `fit` do harm, or `estimate` mislead, on plants with the traits of real ones?

    python benchmarks/real_logs.py [PLANT ...] [--seeds 10 11 12 13 14 15] [--runs 2000]

plants.py has the plants. A true value is the mean discounted return of --runs fresh runs of the
plant itself. "Worse" means by more than 20% of the value of the controller that made the log. An
interval is "too hopeful" if the truth is below it by more than 20% of that value.
"""

import argparse
import warnings
from collections import Counter

import plants

import kernelrl as krl


def study(kind, seeds, runs):
    logged, values, counts = plants.true_value(kind, None, runs), [], Counter()
    for seed in seeds:
        policy = krl.fit(plants.log_of(kind, seed), plants.DISCOUNT, seed)
        value = plants.true_value(kind, policy, runs)
        interval = policy.info["estimate"]["interval"]
        values.append(value)
        counts.update(
            fits=1,
            worse=int(value < logged - 0.2 * abs(logged)),
            imitate=int(policy.info["imitates"]),
            problems=int(bool(policy.info["problems"])),
        )
        if interval:
            low, high = interval
            hopeful = int(value < low - 0.2 * abs(logged))
            counts.update(intervals=1, hold=int(low <= value <= high), hopeful=hopeful)
    held = f"{counts['hold']} of {counts['intervals']}" if counts["intervals"] else "declined"
    cells = f"{logged:.3g}", f"{min(values):.3g} to {max(values):.3g}", counts["worse"]
    row = kind.__name__, *cells, counts["imitate"], counts["problems"], held
    print("|", " | ".join(map(str, row)), "|", flush=True)
    return counts


def main():
    known = {kind.__name__: kind for kind in plants.kinds()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="*", default=list(known))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 16))
    parser.add_argument("--runs", type=int, default=2000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print(
        "| Plant | The log's value | Fitted values | Worse | Imitate | Problems | Intervals hold |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    counts = (study(known[name], options.seeds, options.runs) for name in options.plants)
    total = sum(counts, Counter())
    print(
        f"\nOf {total['fits']} fits, {total['worse']} are worse than the log. {total['hold']} of "
        f"{total['intervals']} intervals hold the truth, and {total['hopeful']} are too hopeful."
    )


if __name__ == "__main__":
    main()
