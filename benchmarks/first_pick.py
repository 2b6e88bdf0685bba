"""The model's first Triton pick against the best of Inductor's default list, on real kernels of new bf16 shapes.

python benchmarks/first_pick.py        # needs a GPU
"""

import itertools
import math
import statistics

from real_kernels import contests

from tilerank.collector import shapes

# No collection has used this seed.
SEED = 4242


def main() -> None:
    problems = [
        problem
        for family, share in shapes.FAMILIES.items()
        if family.dtype == "bf16" and share > 1
        for problem in itertools.islice(shapes.random_problems(family, SEED), 3 * min(share, 3))
    ]
    gains = []
    print("first pick ms, best default ms, speed-up, problem")
    for decision, defaults in contests([[problem] for problem in problems], 600, with_defaults=True):
        first = next(config for config, _ in decision.ranking.choices if config)
        ours, theirs = decision.measured_ms[first], min(decision.measured_ms.get(c, math.inf) for c in defaults)
        gains.append(theirs / ours)
        print(f"{ours:.5f} {theirs:.5f} {gains[-1]:.3f} {decision.problem}", flush=True)
    print(f"{len(gains)} shapes: x{statistics.geometric_mean(gains):.3f} as a geometric mean")


if __name__ == "__main__":
    main()
