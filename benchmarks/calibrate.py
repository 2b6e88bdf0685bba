"""Times the model's first picks and cuBLAS as Inductor's real kernels, and writes them beside the predictions.

    python benchmarks/calibrate.py --output calibration.csv        # needs a GPU

Kernels run back to back in a CUDA graph with their real epilogues, as in a compiled model. The training data
differ: one launch at a time, after clearing L2, with sizes as run-time arguments.
"""

import argparse
import itertools
import multiprocessing
import time
from pathlib import Path
from typing import Any
from unittest import mock

from tilerank.collector import shapes
from tilerank.core import sheets
from tilerank.core.configs import COLUMNS
from tilerank.core.files import locked
from tilerank.core.problem import FIELDS, Problem

GEMMS_A_GRAPH = 6


class Enough(BaseException):
    """Ends a compile once its GEMMs are timed."""


def measure(job: tuple[list[Problem], int, Path]) -> list[tuple[object, ...]]:
    import torch

    from tilerank.client.inductor import timing
    from tilerank.client.report import CUBLAS, Decision
    from tilerank.collector.operands import Operands, random_buffers

    problems, top_k, output = job
    rows: list[tuple[object, ...]] = []

    def note(decisions: list[Decision]) -> None:
        for d in decisions:
            for config, ms in d.ranking.choices:
                if (measured := d.measured_ms.get(config or CUBLAS)) and CUBLAS in d.measured_ms:
                    rows.append((*(getattr(d.problem, f) for f in FIELDS), *(config or (0,) * 6 + ("",)), ms, measured))
        raise Enough

    def alone(*args: Any, time: Any = timing.time_candidates) -> Any:
        with locked(output):
            return time(*args)

    with locked(output), torch.device("cuda"):
        operands = [Operands(problem, random_buffers(problem)) for problem in problems]
        inputs = [[x.clone() for x in o.arguments] for o in operands]
        torch.cuda.synchronize()
    torch._dynamo.reset()
    options = {"top_k": top_k, "on_report": note, "compile_threads": 2}
    graph = torch.compile(
        lambda: [o.compute(*x) for o, x in zip(operands, inputs, strict=True)], backend="tilerank", options=options
    )
    try:
        with mock.patch.object(timing, "time_candidates", alone):
            graph()
    except Enough:
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--processes", type=int, default=12)
    args = parser.parse_args()

    graphs = []
    for family, share in shapes.FAMILIES.items():
        drawn = (p for p in shapes.random_problems(family, seed=777) if p.batch * p.m * p.n * p.k < 1e11)
        graphs += [(turn / share, list(itertools.islice(drawn, GEMMS_A_GRAPH))) for turn in range(1, 4 * share)]
    jobs = [(problems, args.top_k, args.output) for _, problems in sorted(graphs, key=lambda graph: graph[0])]
    rows, deadline = [], time.monotonic() + args.seconds
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        results = pool.imap_unordered(measure, jobs)
        try:
            while True:
                rows += results.next(max(0, deadline - time.monotonic()))
        except (StopIteration, multiprocessing.TimeoutError):
            pass
        finally:
            sheets.write(args.output, (*FIELDS, *COLUMNS, "predicted_ms", "measured_ms"), rows)
    print(f"wrote {len(rows)} timings")


if __name__ == "__main__":
    main()
