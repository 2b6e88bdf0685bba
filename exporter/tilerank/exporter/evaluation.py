"""Scores a model's picks against measured times. Every figure is per cent lost, so lower is better."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tilerank.core.configs import Config, ConfigList, space
from tilerank.core.model import Model
from tilerank.core.problem import Problem
from tilerank.core.ranking import Query, rank
from tilerank.exporter.timings import CONFIG, PROBLEM, Timings, codes

# A pick that can't launch, or was not timed, counts as this many times the best.
WORST = 10.0
REGRETS = ("regret@1", "regret@3", "regret@5")
_FEWEST_IN_A_SWEEP = 150


def default_candidates(timings: Timings) -> str:
    """`tilerank collect` times a few dozen configs a problem, so most picks from a whole space would have no time."""
    swept = timings.frame.groupby(PROBLEM, observed=True).size().median() >= _FEWEST_IN_A_SWEEP
    return "exhaustive" if swept else "timed"


def slowdowns(model: Model, timings: Timings, among: str = "exhaustive") -> pd.DataFrame:
    """A row for each problem, with the time of the model's picks over the best time.

    The model picks `among` the `exhaustive` space, the `wide` one, or the configs `timed` for each problem.
    """
    frame = timings.frame
    if among == "exhaustive":
        frame = frame[(frame.num_stages <= 5) & (frame.group_m == 8) & (frame.template == "mm")]
    measured = frame.groupby(PROBLEM + CONFIG, observed=True, as_index=False).ms.median()
    each = frame.groupby(PROBLEM, observed=True, as_index=False).agg(cublas_ms=("cublas_ms", "median"))
    each = each.merge(measured.groupby(PROBLEM, observed=True, as_index=False).ms.min())
    each = each[np.isfinite(each.ms)].reset_index(drop=True)

    problems = each[PROBLEM].to_dict("records")
    lists = _timed_lists(each, measured) if among == "timed" else [space(wide=among == "wide")] * len(each)
    queries = [Query(Problem(**p), configs, among != "timed", 5) for p, configs in zip(problems, lists, strict=True)]
    rankings = rank(queries, lambda _: model)
    picks = pd.DataFrame(
        {**problem, **Config._asdict(config), "problem": number, "place": place}
        for number, (problem, ranking) in enumerate(zip(problems, rankings, strict=True))
        for place, config in enumerate(c.config for c in ranking.choices if c.config)
    ).merge(measured, how="left")
    picked = picks.pivot(index="problem", columns="place", values="ms").reindex(columns=range(5)).to_numpy()
    best_so_far = np.fmin.accumulate(picked, 1)

    first = np.where([r.choices[0].config is None for r in rankings], each.cublas_ms, picked[:, 0])
    ratios = {name: best_so_far[:, int(name[-1]) - 1] / each.ms for name in REGRETS}
    ratios["decision"] = first / np.fmin(each.ms, each.cublas_ms)
    capped = pd.DataFrame(ratios).fillna(WORST).clip(upper=WORST)
    capped["decision"] = capped.decision.where(each.cublas_ms.notna())
    size = pd.cut(each.ms, [0, 0.01, 0.1, np.inf], labels=["under 10 us", "10 to 100 us", "over 100 us"])
    return pd.concat([each[PROBLEM], capped], axis=1).assign(size=size, untimed=np.isnan(picked[:, 0]))


def _timed_lists(each: pd.DataFrame, measured: pd.DataFrame) -> list[ConfigList]:
    rows = each[PROBLEM].reset_index().merge(measured)
    packed = codes(rows[CONFIG]).astype("<u2")
    return [ConfigList(packed[places].tobytes()) for places in rows.groupby("index").indices.values()]


def summary(slow: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Geometric means over the problems of each group, and the 95th percentile of the first pick."""
    keys = [slow[name] for name in by]
    groups = slow.groupby(keys, observed=True)
    table = 100 * np.expm1(np.log(slow[[*REGRETS, "decision"]]).groupby(keys, observed=True).mean())
    table.insert(3, "p95@1", 100 * (groups["regret@1"].quantile(0.95) - 1))
    table.insert(0, "problems", groups.size())
    return table.assign(untimed=groups.untimed.sum()).astype({"decision": float}).round(2)


def overall(slow: pd.DataFrame) -> float:
    """One figure to compare two models by: the mean of regret@1 and decision."""
    return float(100 * np.expm1(np.log(slow[["regret@1", "decision"]]).mean().mean()))
