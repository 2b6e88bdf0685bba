"""Fits a network to timings. The same seed and data give the same network on one machine."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from tqdm import trange

from tilerank.core.problem import DTYPES, EPILOGUES, LAYOUTS, Problem
from tilerank.exporter import features
from tilerank.exporter.dataset import Batch, Dataset
from tilerank.exporter.features import Described
from tilerank.exporter.network import Network

RATE = 6e-3
_PROBLEMS_A_STEP = 48
_CONFIGS_A_PROBLEM = 32
_SHARE_POSED = 0.1


class _Overheads(nn.Module):
    """Runs differ by a fixed cost for each launch. It is learned for every file, relative to the first one."""

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.files = data.files
        self.microseconds = nn.Parameter(torch.zeros(int(data.files.max()) + 1, device=data.files.device))

    def forward(self, log_ms: Tensor, which: Tensor) -> Tensor:
        files = self.files[which, None]
        return (log_ms.exp() + self.microseconds[files] * (files > self.files.min()) / 1000).clamp(min=1e-4).log()


class _UnmeasuredEpilogues:
    """A fused kernel is no faster than the bare one. That bounds an epilogue never timed with a dtype and layout."""

    def __init__(self, data: Dataset, network: Network) -> None:
        dtype, layout, epilogue = data.problems[:, 5:].long().T
        timed = dtype.new_zeros(len(DTYPES), len(LAYOUTS), len(EPILOGUES), dtype=torch.bool)
        timed[dtype, layout, epilogue] = True
        # int8 is the exception: its fused kernels write less.
        self._open = ~timed[dtype, layout] & ((epilogue == 0) & (dtype != DTYPES.index("int8")))[:, None]
        examples = data.problems.new_tensor([Problem(1, 1, 1, epilogue=kind).encoded() for kind in EPILOGUES])
        self._flags = features.describe(examples, network.gpu).epilogue

    def pose(self, p: Described, which: Tensor) -> tuple[Described, Tensor]:
        """Gives some bare problems such an epilogue, and says which."""
        kinds = torch.randint(len(EPILOGUES), which.shape, device=which.device)
        posed = (self._open[which, kinds] & (torch.rand_like(kinds, dtype=torch.float) < _SHARE_POSED))[:, None]
        return p._replace(epilogue=torch.where(posed, self._flags[kinds], p.epilogue)), posed


def fit(network: Network, data: Dataset, steps: int, rate: float = RATE) -> None:
    network.train()
    with torch.no_grad():
        described = network.describe(data.problems)
    _mark_measured(network, data)
    _fit_configs(network, data, described, steps, rate)
    _fit_cublas(network, data, described, steps // 2 + 1, rate)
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


def _fit_configs(network: Network, data: Dataset, described: Described, steps: int, rate: float) -> None:
    overheads = _Overheads(data)
    unmeasured = _UnmeasuredEpilogues(data, network)
    weights = data.counts.float() ** 0.3  # A full sweep teaches more than a few dozen timings do.

    def loss(problems: int = _PROBLEMS_A_STEP) -> Tensor:
        batch = data.sample(torch.multinomial(weights, problems, replacement=True), _CONFIGS_A_PROBLEM)
        p, bounded = unmeasured.pose(_take(described, batch.which), batch.which)
        embeddings = network.embed(batch.configs)
        vector, offset = network.first_pass(p)
        rough = overheads((embeddings * vector[:, None]).sum(2) + offset, batch.which)
        exact = overheads(network.second_pass(p, batch.configs, embeddings), batch.which)
        rough, exact = (torch.where(bounded, got.minimum(batch.log_ms), got) for got in (rough, exact))
        return 0.3 * _ranking_loss(rough, batch, 0.05) + _ranking_loss(exact, batch, 0.015)

    with torch.no_grad():
        loss(2000)  # A large first batch sets the input scales.
    parameters = [value for name, value in network.named_parameters() if not name.startswith("cublas")]
    minimise(loss, [*parameters, *overheads.parameters()], steps, rate, decay=0.1, label="configs")


def _fit_cublas(network: Network, data: Dataset, described: Described, steps: int, rate: float) -> None:
    overheads = _Overheads(data)
    known = data.log_cublas_ms.isfinite().nonzero().squeeze(1)
    parameters = [value for name, value in network.named_parameters() if name.startswith("cublas")]

    def loss() -> Tensor:
        which = known[torch.randint(len(known), (256,), device=known.device)]
        got = overheads(network.cublas(_take(described, which)), which)
        return _error(got, data.log_cublas_ms[which, None], 0.02).mean()

    if len(known):
        minimise(loss, [*parameters, *overheads.parameters()], steps, rate, decay=0.1, label="cuBLAS")


def _take(described: Described, which: Tensor) -> Described:
    return Described(*(column[which] for column in described))


def _error(got: Tensor, wanted: Tensor, noise: float) -> Tensor:
    return nn.functional.smooth_l1_loss(got, wanted.expand_as(got), reduction="none", beta=noise)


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
