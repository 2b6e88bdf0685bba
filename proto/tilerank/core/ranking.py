"""The one ranking function, behind the server, the local fallback and the command line."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilerank.core.configs import Config, ConfigList
from tilerank.core.model import Model, Times
from tilerank.core.problem import Problem

# Problems times configs in one call of the model. Small calls stay in the CPU's cache.
_CELLS_A_CALL = {"cpu": 48_000, "cuda": 2_000_000}


class Query(NamedTuple):
    """`trim` leaves out tiles larger than the problem. `top_k` counts Triton configs."""

    problem: Problem
    configs: ConfigList
    trim: bool
    top_k: int


class Choice(NamedTuple):
    """A `config` of None is cuBLAS, followed by a separate kernel if the problem has an epilogue."""

    config: Config | None
    predicted_ms: float


class Ranking(NamedTuple):
    """`choices` are fastest first. `model` is the digest of the model that made them.

    `source` is `table`, `server` or `local`. `in_range` is false for sizes beyond those the model saw.
    """

    choices: tuple[Choice, ...]
    source: str
    model: str
    in_range: bool


ModelFor = Callable[[str], Model]


def rank(queries: Sequence[Query], model_for: ModelFor) -> list[Ranking]:
    """A ranking for each query, by the model that `model_for` gives for its GPU."""
    rankings: dict[int, Ranking] = {}
    for model, places, config_ms, cublas_ms in predict(queries, model_for):
        order = _fastest_first(config_ms, max(queries[place].top_k for place in places))
        times = np.take_along_axis(config_ms, order, 1)
        ahead = (times < cublas_ms[:, None]).sum(1)
        usable = np.isfinite(times).sum(1)
        rows = zip(places, *(x.tolist() for x in (order, times, cublas_ms, ahead, usable)), strict=True)
        for place, indices, ms, cublas, cublas_place, count in rows:
            problem, configs, _, top_k = queries[place]
            choices = [Choice(configs[indices[i]], ms[i]) for i in range(min(top_k, count))]
            choices.insert(cublas_place, Choice(None, cublas))
            rankings[place] = Ranking(tuple(choices), "local", model.digest, model.info.in_range(problem))
    return [rankings[place] for place in range(len(queries))]


def predict(queries: Sequence[Query], model_for: ModelFor) -> Iterator[tuple[Model, list[int], Times, Times]]:
    """Batches of (model, places in `queries`, each config's ms in list order, cuBLAS's ms)."""
    groups: dict[tuple[str, ConfigList], list[int]] = {}
    for place, query in enumerate(queries):
        groups.setdefault((query.problem.gpu, query.configs), []).append(place)
    for (gpu, configs), group in groups.items():
        model = model_for(gpu)
        shared_bytes = model.info.gpu.shared_bytes
        step = max(1, _CELLS_A_CALL[model.provider] // max(len(configs), 1000))
        for start in range(0, len(group), step):
            places = group[start : start + step]
            batch = [queries[place] for place in places]
            for query in batch:
                model.info.check_covers(query.problem)
            problems = np.array([query.problem.encoded() for query in batch], np.float32)
            usable = np.array([configs.usable(q.problem, shared_bytes, trim=q.trim) for q in batch])
            yield model, places, *model.predict(problems, configs.floats, usable)


def _fastest_first(ms: Times, count: int) -> np.ndarray:
    """Each row's `count` best columns. A tie goes to the earlier config, whatever `count` is."""
    if count > 16:
        return ms.argsort(1, kind="stable")[:, :count]
    left, rows = ms.copy(), np.arange(len(ms))
    order = np.empty((len(ms), min(count, ms.shape[1])), np.intp)
    # Taken columns must sort after the unusable ones, and positive floats order as their bits do.
    bits = left.view(np.int32)
    for column in order.T:
        column[:] = bits.argmin(1)
        bits[rows, column] = np.iinfo(np.int32).max
    return order
