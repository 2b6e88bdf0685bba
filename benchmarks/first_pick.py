"""The model's first Triton pick against the best of Inductor's default list, on real kernels of new bf16 shapes.

python benchmarks/first_pick.py        # needs a GPU
"""

import itertools
import math
import statistics

from real_kernels import contests

from tilerank.cli.common import print_table
from tilerank.collector import shapes

# No collection has used this seed.
SEED = 4242


def main() -> None:
    problems = [
        problem
        for family, share in shapes.FAMILIES.items()
        if family.dtype == "bf16" and share > 1
        for problem in itertools.islice(shapes.random_problems(family, SEED), min(share, 3))
    ]
    rows = []
    for decision, defaults in contests([[problem] for problem in problems], 600, with_defaults=True):
        first = next(config for config, _ in decision.ranking.choices if config)
        ours, theirs = decision.measured_ms[first], min(decision.measured_ms.get(c, math.inf) for c in defaults)
        rows.append((str(decision.problem), len(defaults), round(theirs, 5), round(ours, 5), theirs / ours))
    print_table(
        ("problem", "defaults", "their best ms", "first pick ms", "speed-up"), [(*r[:4], f"{r[4]:.3f}") for r in rows]
    )
    print(f"{len(rows)} shapes: x{statistics.geometric_mean(row[-1] for row in rows):.3f} as a geometric mean")


if __name__ == "__main__":
    main()
