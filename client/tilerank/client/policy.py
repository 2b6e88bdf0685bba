"""From a ranking to a decision: which kernel to take on trust, or which few to time. Knows nothing of Inductor."""

from collections.abc import Mapping, Sequence

from tilerank.client.report import Candidate
from tilerank.core.configs import Config
from tilerank.core.model import NO_PREDICTION_MS
from tilerank.core.problem import ITEMSIZE, Problem
from tilerank.core.ranking import Choice, Ranking

# How many configs to ask for when none will be timed.
SHORT_LIST = 8
_NEAR_TIE = 1.005
# Beyond the model's range, Triton is timed unless it is predicted to lose by more than this.
_WORTH_TIMING = 1.15
_TIMED_WHEN_UNSURE = 2
_SPLITS_TIMED = 5
_TILES_REGROUPED = 2
_GROUP_SIZES = (2, 4, 16)
# Smaller operands stay in L2 whatever the order of the tiles.
_ORDER_MATTERS_BYTES = 25e6


def advantage(triton_ms: float, cublas_ms: float, fused: bool) -> float:
    """Above 1, the Triton kernel is the faster one inside a compiled model.

    The model predicts a lone launch after L2 is cleared. Back to back, as Inductor's real kernels, a bare Triton
    GEMM does better than that against cuBLAS when it is short and worse when it is long. A fused one does as
    predicted. benchmarks/calibrate.py measures this.
    """
    return cublas_ms / triton_ms / 1.01 if fused else (cublas_ms + 0.0005) / triton_ms / 1.05


def trusted(probes: Sequence[Ranking], *, allow_cublas: bool, fused: bool) -> Config | None:
    """The kernel to take with no timing; None is cuBLAS. A dynamic GEMM has several probes, and Triton must win all."""
    first = probes[0]
    if first.source == "table" and len(probes) == 1 and (allow_cublas or first.choices[0].config):
        return first.choices[0].config
    times = [dict(ranking.choices) for ranking in probes]
    gains = {
        config: min(advantage(ms[config], ms.get(None, ms[config]), fused) for ms in times)
        for config, _ in first.choices
        if config and all(config in ms for ms in times)
    }
    least = max(max(gains.values(), default=0.0) / _NEAR_TIE, 1.0 if allow_cublas else 0.0)
    return min((config for config, gain in gains.items() if gain >= least), key=_compile_cost, default=None)


def to_time(ranking: Ranking, top_k: int | None) -> list[Choice]:
    """The Triton configs to time against cuBLAS. Empty if the prediction should stand."""
    triton = [choice for choice in ranking.choices if choice.config]
    if top_k:
        return triton[:top_k]
    cublas_ms = dict(ranking.choices)[None]
    unsure = [] if ranking.in_range and cublas_ms < NO_PREDICTION_MS else triton[:_TIMED_WHEN_UNSURE]
    return [choice for choice in unsure if choice.predicted_ms < cublas_ms * _WORTH_TIMING]


def spread(splits: Sequence[int]) -> Sequence[int]:
    """A few of decompose_k's splits to time, from the smallest to the largest."""
    return sorted(splits)[:: len(splits) // _SPLITS_TIMED + 1]


def regrouped(problem: Problem, measured_ms: Mapping[Candidate, float]) -> list[Config]:
    """The second stage of timing: other tile orders, for the best few tiles only."""
    if (problem.m + problem.n) * problem.k * ITEMSIZE[problem.dtype] < _ORDER_MATTERS_BYTES:
        return []
    contenders = [
        c for c in sorted(measured_ms, key=measured_ms.__getitem__)[:_TILES_REGROUPED] if isinstance(c, Config)
    ]
    # With one row or column of tiles, there is only one order.
    grids = [c for c in contenders if problem.m > 2 * c.block_m and problem.n > c.block_n]
    return [config._replace(group_m=size) for config in grids for size in _GROUP_SIZES]


def _compile_cost(config: Config) -> float:
    """Relative seconds, from a log-linear fit to the compile times of the exhaustive space."""
    return float(
        (config.block_m * config.block_n) ** 0.43
        * config.block_k**0.33
        * config.num_stages**0.1
        / config.num_warps**0.52
    )
