"""Writes the model's predictions beside the times of Inductor's real kernels, cuBLAS and decompose_k.

    python benchmarks/calibrate.py --output calibration.csv        # needs a GPU

The training data differ from real kernels: one launch at a time, after clearing L2, with sizes as run-time arguments.
"""

import argparse
import itertools
from pathlib import Path

from real_kernels import contests

from tilerank.client.report import CUBLAS
from tilerank.collector import shapes
from tilerank.core import sheets
from tilerank.core.configs import COLUMNS, Config
from tilerank.core.problem import FIELDS, Problem

GEMMS_A_GRAPH = 6
# Inductor offers decompose_k where K is this many times M and N.
LONG_K = 32


def graphs() -> list[list[Problem]]:
    """Some with a long K, then the collector's families, each as often as its share."""
    turns = []
    for family, share in shapes.FAMILIES.items():
        drawn = (p for p in shapes.random_problems(family, seed=777) if p.batch * p.m * p.n * p.k < 1e11)
        turns += [(turn / share, list(itertools.islice(drawn, GEMMS_A_GRAPH))) for turn in range(1, 4 * share)]
        if family.op == "mm" and family.epilogue == "none" and share >= 3:
            turns.append(
                (0, list(itertools.islice((p for p in drawn if p.k >= LONG_K * max(p.m, p.n)), GEMMS_A_GRAPH)))
            )
    return [problems for _, problems in sorted(turns, key=lambda turn: turn[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()

    rows = []
    try:
        for decision, _ in contests(graphs(), args.seconds, with_defaults=False):
            predicted = {config or CUBLAS: ms for config, ms in decision.ranking.choices}
            for candidate, ms in decision.measured_ms.items():
                kernel = (*candidate, 1) if isinstance(candidate, Config) else (*[0] * 6, "", candidate)
                rows.append((*(getattr(decision.problem, f) for f in FIELDS), *kernel, predicted.get(candidate), ms))
    finally:
        sheets.write(args.output, (*FIELDS, *COLUMNS, "splits", "predicted_ms", "measured_ms"), rows)
    print(f"wrote {len(rows)} timings")


if __name__ == "__main__":
    main()
