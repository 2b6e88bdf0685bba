"""The model's first Triton pick against the best of Inductor's default list, on real kernels of new bf16 shapes.

python benchmarks/first_pick.py        # needs a GPU
"""

import itertools
import math
import statistics
from pathlib import Path

from real_kernels import contests

from tilerank.collector import shapes
from tilerank.exporter import timings

# No collection has used this seed. Round sizes still come up again, and those are left out.
SEED = 4242
DATA = Path(__file__).parents[1] / "data/h100"


def main() -> None:
    trained = timings.read([DATA / "train.parquet", *DATA.glob("collected*.parquet")]).problems()
    known = {(p.batch, p.m, p.n, p.k) for p in trained}
    problems = [
        problem
        for family, share in shapes.FAMILIES.items()
        if family.dtype == "bf16" and share > 1
        for problem in itertools.islice(shapes.random_problems(family, SEED), 3 * min(share, 3))
        if (problem.batch, problem.m, problem.n, problem.k) not in known
    ]
    gains: dict[str, list[float]] = {"the first pick": [], "the better of two picks": []}
    print("first pick ms, second pick ms, best default ms, problem")
    for decision, defaults in contests([[problem] for problem in problems], 600, with_defaults=True):
        first, second, *_ = (decision.measured_ms.get(c, math.inf) for c, _ in decision.ranking.choices if c)
        theirs = min(decision.measured_ms.get(c, math.inf) for c in defaults)
        for some, ours in zip(gains.values(), (first, min(first, second)), strict=True):
            some.append(theirs / ours)
        print(f"{first:.5f} {second:.5f} {theirs:.5f} {decision.problem}", flush=True)
    for name, some in gains.items():
        error = statistics.stdev(map(math.log, some)) / math.sqrt(len(some))
        print(f"{name}, {len(some)} shapes: x{statistics.geometric_mean(some):.3f}, standard error {error:.3f}")


if __name__ == "__main__":
    main()
