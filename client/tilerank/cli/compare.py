"""Compiles models three ways, each in a fresh process with cold caches, and compares the results.

plain is torch.compile, stock adds max_autotune_gemm, and tilerank-K is the plugin with top_k=K.
tilerank@HOST:PORT ranks on that server. A rerun with the same --output skips what is done.

examples:
  tilerank compare --output results
  tilerank compare bert vit --modes plain tilerank tilerank-1 --output results
  tilerank compare my_file.py:build --output results     # build() returns a model and a tuple of inputs
  tilerank compare --shapes huggingface --output results
"""

import argparse
import importlib.util
from pathlib import Path

from tilerank.bench.cases import EXTRA, SUITE
from tilerank.cli.common import number, print_table
from tilerank.core.errors import TilerankError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"default: {', '.join(SUITE)}; also {', '.join(EXTRA)}, or FILE.py:NAME",
    )
    add("--shapes", metavar="FILE", help="a problems file, or huggingface for the shapes of common models")
    add("--modes", nargs="+", default=["plain", "stock", "tilerank"], metavar="MODE", help="default: %(default)s")
    add("--output", required=True, type=Path, metavar="FOLDER", help="for the results, CSV files, plot and logs")
    add("--again", action="store_true", help="measure finished cases again, reusing only stock's slow compile")
    add("--rounds", type=number(int, 3, 1000), default=15, help="turns of each mode on the GPU (default %(default)s)")


def run(args: argparse.Namespace) -> int:
    from tilerank.bench import cases, compare, results

    chosen = cases.select(args.cases, args.shapes)
    # The plot is drawn last and torch is imported by other processes, so both would be missed too late.
    for needed in ("torch", "matplotlib"):
        if not importlib.util.find_spec(needed):
            raise TilerankError(f"this needs {needed}: install tilerank[suite]")
    done = compare.compare(chosen, args.modes, args.output, args.rounds, again=args.again)
    results.write_reports(done, args.output)
    print_table(*results.table(done))
    print(*results.summary(done), sep="\n")
    return int(any(trial.failure for trials in done.values() for trial in trials.values()))
