"""One uncached problem of 1,400 configs, and batches of them: the shipped model against the original network.

python benchmarks/in_process.py
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from baseline import original_model

from tilerank.bench.ranking_load import sizes
from tilerank.cli.common import print_table
from tilerank.client import Problem, Ranker


def main() -> None:
    fresh = (Problem(*sizes(number)) for number in itertools.count())
    with tempfile.TemporaryDirectory() as folder:
        rankers = [Ranker("", "", ""), Ranker("", original_model(Path(folder)), "")]
        rows = []
        for batch, calls in ((1, 20), (16, 3)):
            samples: list[list[float]] = [[] for _ in rankers]
            for _, (ranker, times), _ in itertools.product(range(15), zip(rankers, samples, strict=True), range(calls)):
                problems = list(itertools.islice(fresh, batch))
                began = time.perf_counter()
                ranker.rank_many(problems)
                times.append((time.perf_counter() - began) * 1000 / batch)
            ours, theirs = map(statistics.median, samples)
            rows.append((batch, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.0f}"))
    print_table(("problems a call", "tilerank ms each", "6x256 ms each", "times faster"), rows)


if __name__ == "__main__":
    main()
