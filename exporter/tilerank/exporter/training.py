"""Fits a network to timings. The same seed and data give the same network on one machine."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from tqdm import trange

from tilerank.core.problem import DTYPES
from tilerank.exporter import features
from tilerank.exporter.dataset import Batch, Dataset
from tilerank.exporter.features import Described
from tilerank.exporter.network import Network

RATE = 6e-3
_PROBLEMS_A_STEP = 48
_CONFIGS_A_PROBLEM = 32


def fit(network: Network, data: Dataset, steps: int, rate: float = RATE) -> None:
    network.train()
    described = network.describe(data.problems)
    everything = data.sample(torch.arange(min(len(data), 20_000), device=data.problems.device) % len(data), 8)
    with torch.no_grad():
        _config_loss(network, described, everything)  # A large first batch sets the input scales.
    _mark_measured(network, data)

    # A problem with a full sweep teaches more than one with a few dozen timings.
    weights = data.counts.float() ** 0.2

    def config_loss() -> Tensor:
        which = torch.multinomial(weights, _PROBLEMS_A_STEP, replacement=True)
        return _config_loss(network, described, data.sample(which, _CONFIGS_A_PROBLEM))

    cublas = [*network.cublas_gemm.parameters(), *network.cublas_epilogue.parameters()]
    others = [p for p in network.parameters() if not any(p is q for q in cublas)]
    minimise(config_loss, others, steps, rate, decay=0.12, label="configs")
    _fit_cublas(network, data, described, cublas, steps // 8 + 1, rate)
    network.eval()


def minimise(
    loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int, rate: float, *, decay: float, label: str
) -> None:
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.99), weight_decay=decay, fused=True)
    warm_up = steps // 30 + 1
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / warm_up, 1 - step / steps))
    for _ in trange(steps, desc=label, disable=None, unit="step"):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def _take(described: Described, which: Tensor) -> Described:
    return Described(*(column[which] for column in described))


def _error(got: Tensor, wanted: Tensor, noise: float) -> Tensor:
    return nn.functional.smooth_l1_loss(got, wanted.expand_as(got), reduction="none", beta=noise)


def _config_loss(network: Network, described: Described, batch: Batch) -> Tensor:
    p = _take(described, batch.which)
    embeddings = network.embed(batch.configs)
    vector, offset = network.first_pass(p)
    rough = (embeddings * vector[:, None]).sum(2) + offset
    exact = network.second_pass(p, batch.configs, embeddings)
    return 0.3 * _ranking_loss(rough, batch, 0.05) + _ranking_loss(exact, batch, 0.015)


def _ranking_loss(got: Tensor, batch: Batch, temperature: float) -> Tensor:
    """The error in time, the error within each problem, and the regret of a soft first pick."""
    weight = 1 / (1 + 5 * batch.behind)
    miss = got - batch.log_ms
    shared = (miss * weight).sum(1, keepdim=True) / weight.sum(1, keepdim=True)
    fit = ((0.4 * _error(got, batch.log_ms, 0.04) + _error(miss, shared, 0.02)) * weight).mean()
    return fit + 0.5 * (torch.softmax(-got / temperature, 1) * batch.behind).sum(1).mean()


def _mark_measured(network: Network, data: Dataset) -> None:
    dtypes = data.problems[:, 5].long().repeat_interleave(data.counts)
    for configs, dtype in zip(data.configs.split(1 << 18), dtypes.split(1 << 18), strict=True):
        network.measured[features.grid_index(configs.float()), dtype] = True
    # The two 16-bit types compile to the same kernels.
    halves = [DTYPES.index("bf16"), DTYPES.index("fp16")]
    network.measured[:, halves] = network.measured[:, halves].any(1, keepdim=True)


def _fit_cublas(
    network: Network, data: Dataset, described: Described, parameters: list[nn.Parameter], steps: int, rate: float
) -> None:
    known = data.log_cublas_ms.isfinite().nonzero().squeeze(1)
    if not len(known):
        return

    def loss() -> Tensor:
        which = known[torch.randint(len(known), (256,), device=known.device)]
        return _error(network.cublas(_take(described, which)), data.log_cublas_ms[which, None], 0.05).mean()

    minimise(loss, parameters, steps, rate, decay=0.1, label="cuBLAS")
