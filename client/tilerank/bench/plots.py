"""The pictures that the commands draw."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tilerank.core.errors import InvalidInput
from tilerank.core.files import replacing


@contextlib.contextmanager
def _axes(path: Path, x: str, y: str) -> Iterator[Any]:
    figure = Figure((7.5, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.3)
    yield axes
    with replacing(path) as scratch:
        try:
            figure.savefig(scratch, format=path.suffix[1:].lower() or "png")
        except ValueError as error:
            raise InvalidInput(f"can't draw {path}: {error}") from error


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def latency(latencies_ms: Sequence[float], path: Path) -> None:
    with _axes(path, "percentile", "latency (ms)") as axes:
        tail = np.geomspace(1, 1 / max(len(latencies_ms), 2), 200)
        if latencies_ms:
            axes.loglog(1 / tail, np.quantile(latencies_ms, 1 - tail))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{100 - 100 / x:g}" if x else ""))


def regret(slowdowns: Mapping[str, np.ndarray], path: Path) -> None:
    with _axes(path, "first pick, per cent slower than the best config", "share of problems") as axes:
        for name, ratios in slowdowns.items():
            axes.ecdf(100 * (ratios - 1), label=_literal(name))
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xlim(left=0)
        axes.legend()


def compile_against_run(points: Mapping[str, Mapping[str, tuple[float, float]]], path: Path) -> None:
    """`points` has, for each mode and case, the compile's seconds and the run time over the first mode's."""
    with _axes(path, "cold compile (s)", f"run time relative to {next(iter(points), '')}") as axes:
        for mode, cases in points.items():
            axes.scatter(*zip(*cases.values(), strict=True), label=_literal(mode), alpha=0.85)
            for case, point in cases.items() if len(cases) <= 12 and mode in ("stock", "tilerank") else ():
                if mode == "stock" or abs(point[1] - 1) > 0.03:  # Nearer to plain, the labels would overlap.
                    axes.annotate(_literal(case), point, (4, 2), textcoords="offset points", fontsize=7)
        axes.set_xscale("log")
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
        axes.legend()
