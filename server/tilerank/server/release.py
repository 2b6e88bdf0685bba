"""The models and table in service at one time, with the cache of their answers."""

import functools
from collections.abc import Sequence

import numpy as np
from cachetools import FIFOCache

from tilerank.core import ranking, table_file
from tilerank.core.catalog import Catalog
from tilerank.core.configs import space
from tilerank.core.errors import ModelError
from tilerank.core.files import stamp
from tilerank.core.model import Model
from tilerank.core.problem import Problem
from tilerank.core.ranking import Query
from tilerank.proto import wire
from tilerank.server.options import Options

_ENTRY_OVERHEAD_BYTES = 600


def stamps(options: Options) -> list[tuple[int, ...]]:
    return [stamp(path) for path in (*options.models, options.table) if path]


class Release:
    """A reload makes a new one, so no cached answer outlives the model that gave it."""

    def __init__(self, options: Options) -> None:
        self.catalog = Catalog(options.models, functools.partial(Model, provider=options.provider))
        self.table = table_file.load(options.table) if options.table else None
        self.models = {gpu: self.catalog(gpu) for gpu in self.catalog.gpus}
        self.provider = next(iter(self.models.values())).provider
        self.cache: FIFOCache[bytes, bytes] = FIFOCache(
            options.cache_mb << 20, lambda answer: len(answer) + _ENTRY_OVERHEAD_BYTES
        )
        for model in self.models.values():
            _warm_up(model)

    def answer(self, queries: Sequence[Query], want_scores: Sequence[bool]) -> list[bytes]:
        predict = functools.partial(ranking.rank, model_for=self.catalog)
        rankings = self.table.rank(queries, predict, self.catalog.shared_bytes) if self.table else predict(queries)
        wanting = [place for place, wanted in enumerate(want_scores) if wanted]
        scores: dict[int, list[float]] = {}
        for _, places, config_ms, _ in ranking.predict([queries[place] for place in wanting], self.catalog):
            scores.update(zip((wanting[place] for place in places), config_ms.tolist(), strict=True))
        return [
            wire.ranking_bytes(ranked, self.catalog.shared_bytes(query.problem.gpu), scores.get(place, ()))
            for place, (query, ranked) in enumerate(zip(queries, rankings, strict=True))
        ]


def _warm_up(model: Model) -> None:
    """Also proves that the model gives usable times, before it answers anyone."""
    info = model.info
    problems = [Problem(64 * i, 1024, 512, info.dtypes[0], op=info.ops[0], gpu=info.gpu.key) for i in range(1, 33)]
    try:
        rankings = ranking.rank([Query(problem, space(), True, 1) for problem in problems], lambda _: model)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ModelError(f"{model.path} does not run: {error}") from error
    if not all(len(r.choices) == 2 and all(0 < ms < np.inf for _, ms in r.choices) for r in rankings):
        raise ModelError(f"{model.path} predicts times that are not positive numbers")
