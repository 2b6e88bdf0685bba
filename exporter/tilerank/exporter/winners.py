"""Makes a lookup table from timings."""

import numpy as np
import pandas as pd

from tilerank.core.configs import Config
from tilerank.core.table import Entry, Key, Table
from tilerank.exporter.timings import CONFIG, PROBLEM, Timings


def table_of(timings: Timings, top_k: int) -> Table:
    """Each problem's `top_k` fastest configs and cuBLAS, in order of time."""
    gpu = timings.known_gpu().key
    frame = timings.frame[np.isfinite(timings.frame.ms)]
    best = frame.groupby(PROBLEM + CONFIG, observed=True, as_index=False)[["ms", "cublas_ms"]].median()
    best = best.sort_values("ms", kind="stable").groupby(PROBLEM, observed=True).head(top_k)
    entries: dict[Key, list[Entry]] = {}
    for row in best.to_dict("records"):
        cublas = [] if pd.isna(row["cublas_ms"]) else [Entry(None, round(row["cublas_ms"], 7))]
        some = entries.setdefault(Key(**{name: row[name] for name in PROBLEM}, gpu=gpu), cublas)
        some.append(Entry(Config(*(row[name] for name in CONFIG)), round(row["ms"], 7)))
    return Table({key: sorted(some, key=lambda entry: entry.ms or 0) for key, some in entries.items()})
