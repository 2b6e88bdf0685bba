"""`tilerank train` from end to end: read, split, fit and export."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from tilerank.core.catalog import resolve
from tilerank.core.errors import InvalidInput
from tilerank.core.files import check_writable
from tilerank.core.model import ModelInfo
from tilerank.core.problem import DTYPES, OPS, SIZES
from tilerank.exporter import export, original, timings, training, weights
from tilerank.exporter.dataset import Dataset
from tilerank.exporter.network import Network, Served
from tilerank.exporter.timings import Timings

_SHAPE = ["m", "n", "k"]
_FINE_TUNING_RATE = 1.5e-3


class Recipe(NamedTuple):
    timings: list[Path]
    output: Path
    start: str | None = None
    gpu: str | None = None
    exclude: Path | None = None
    holdout: float = 0.05
    steps: int | None = None
    seed: int = 0
    architecture: str = "tilerank"


def train(recipe: Recipe) -> Timings:
    """Writes the model, and returns the timings that were held out."""
    check_writable(recipe.output)
    if recipe.start and recipe.architecture == "original":
        raise InvalidInput("--from works only with the default architecture")
    measured = timings.read(recipe.timings, recipe.gpu)
    gpu = measured.known_gpu()
    kept, held_out = split(measured.frame, recipe)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = Dataset.of(kept, device)
    steps = recipe.steps or min(max(len(data) * (1 if recipe.start else 4), 1000), 8000 if recipe.start else 60_000)
    trained_on = {"problems": len(data), "timings": len(data.log_ms), "steps": steps, "seed": recipe.seed}
    info = ModelInfo(
        gpu,
        [op for op in OPS if op in set(kept.op.unique())],
        [dtype for dtype in DTYPES if dtype in set(kept.dtype.unique())],
        {name: [int(kept[name].min()), int(kept[name].max())] for name in SIZES},
        {**trained_on, **measured.software, "architecture": recipe.architecture},
    )

    torch.manual_seed(recipe.seed)
    # The matrices are too small to gain from threads, and the result then does not depend on the core count.
    torch.set_num_threads(1)
    if recipe.architecture == "original":
        baseline = original.Original().to(device)
        original.fit(baseline, data, steps)
        export.write(baseline.cpu(), info, recipe.output)
        return dataclasses.replace(measured, frame=held_out)

    network, rate = Network(gpu), training.RATE
    knows_cublas = bool(data.log_cublas_ms.isfinite().any())
    if recipe.start:
        network, earlier = weights.read_network(resolve(recipe.start))
        network.gpu, rate, knows_cublas = gpu, _FINE_TUNING_RATE, True
        info.trained_on["from"] = earlier.digest
        info = _joined(info, earlier.info) if earlier.info.gpu.key == gpu.key else info
    training.fit(network.to(device), data, steps, rate)
    export.write(Served(network.cpu(), knows_cublas=knows_cublas), info, recipe.output, network)
    return dataclasses.replace(measured, frame=held_out)


def split(frame: pd.DataFrame, recipe: Recipe) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By shape, so that no dtype, layout or epilogue of a held-out or excluded problem is trained on."""
    shapes = pd.util.hash_pandas_object(frame[_SHAPE], index=False)
    allowed = np.ones(len(frame), bool)
    if recipe.exclude:
        allowed = ~shapes.isin(pd.util.hash_pandas_object(timings.read([recipe.exclude]).frame[_SHAPE], index=False))
    distinct = np.unique(shapes[allowed])
    held = shapes.isin(np.random.default_rng(recipe.seed).permutation(distinct)[: int(len(distinct) * recipe.holdout)])
    return frame[allowed & ~held], frame[held]


def _joined(new: ModelInfo, old: ModelInfo) -> ModelInfo:
    """On the same GPU, a fine-tuned model still covers what its parent did."""
    return dataclasses.replace(
        new,
        ops=[op for op in OPS if op in new.ops + old.ops],
        dtypes=[dtype for dtype in DTYPES if dtype in new.dtypes + old.dtypes],
        ranges={
            name: [min(low, old.ranges[name][0]), max(high, old.ranges[name][1])]
            for name, (low, high) in new.ranges.items()
        },
    )
