"""The ranker: a cheap first pass over all configs, a larger network for its shortlist, and one for cuBLAS."""

import itertools

import torch
from torch import Tensor, nn

from tilerank.core.gpus import Gpu
from tilerank.core.model import NO_PREDICTION_MS
from tilerank.core.problem import DTYPES
from tilerank.exporter import features
from tilerank.exporter.features import Described

SHORTLIST = 48
_EMBEDDING = 24
_WIDTH = 96
_CUBLAS_MEMBERS = 8
_CUBLAS_WIDTH = 48
# Added to the log time of a config that was never measured in the problem's dtype.
_UNMEASURED_PENALTY = 0.2
# The pick among many noisy predictions is more often too hopeful than not, so a close call goes to cuBLAS.
_CLOSE_CALL = 0.99


class Standardise(nn.Module):
    """Centres its inputs by the first batch that it sees in training, and keeps to that afterwards."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not self.scale.any():
            rows = x.flatten(0, -2)
            self.mean, self.scale = rows.mean(0), 1 / rows.std(0, correction=0).clamp(min=0.4)
        return (x - self.mean) * self.scale


class Ensemble(nn.Module):
    """Independent small networks, run as one. There is one cuBLAS time a problem, so a single one overfits."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        shapes = [(_CUBLAS_MEMBERS, a, b) for a, b in itertools.pairwise(sizes)]
        self.weights = nn.ParameterList(torch.randn(shape) * (0.5 / shape[1]) ** 0.5 for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, b) for members, _, b in shapes)

    def forward(self, x: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (nn.functional.silu(x) if layer else x) @ weight + bias
        return x


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for a, b in itertools.pairwise(sizes) for layer in (nn.SiLU(), nn.Linear(a, b))]
    return nn.Sequential(*layers[1:])


class Network(nn.Module):
    """Every prediction is the natural log of milliseconds."""

    measured: Tensor

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        grid = features.grid()
        example = features.describe(torch.ones(1, 8), gpu)
        gemm, epilogue = example.gemm.shape[1], example.epilogue.shape[1]
        pair = features.pair_features(example, grid[None, :1], gpu).shape[1]
        config = features.config_features(grid[:1]).shape[1]

        self.gemm_scale = Standardise(gemm)
        self.config_tower = nn.Sequential(Standardise(config), mlp(config, 64, 64, _EMBEDDING))
        self.problem_tower = mlp(gemm + epilogue, 96, 96, _EMBEDDING + 1)
        self.pair_input = nn.Sequential(Standardise(pair), nn.Linear(pair, _WIDTH))
        self.problem_input = nn.Linear(gemm + epilogue, _WIDTH, bias=False)
        self.config_input = nn.Linear(_EMBEDDING, _WIDTH, bias=False)
        self.pair_body = nn.Sequential(nn.SiLU(), mlp(_WIDTH, _WIDTH, _WIDTH, 1))
        self.cublas_gemm = Ensemble(gemm, _CUBLAS_WIDTH, _CUBLAS_WIDTH, 1)
        self.cublas_epilogue = mlp(6, 24, 24, 1)
        self.register_buffer("measured", torch.zeros(len(grid), len(DTYPES), dtype=torch.bool))

    def describe(self, problems: Tensor) -> Described:
        described = features.describe(problems, self.gpu)
        return described._replace(gemm=self.gemm_scale(described.gemm))

    def embed(self, configs: Tensor) -> Tensor:
        embeddings: Tensor = self.config_tower(features.config_features(configs))
        return embeddings

    def first_pass(self, p: Described) -> tuple[Tensor, Tensor]:
        """A vector and an offset: a config's rough time is its embedding times the vector, plus the offset."""
        vector, offset = self.problem_tower(torch.cat([p.gemm, p.epilogue], 1)).split([_EMBEDDING, 1], 1)
        return vector, offset + p.log_floor_ms

    def second_pass(self, p: Described, configs: Tensor, embeddings: Tensor) -> Tensor:
        hidden = self.pair_input(features.pair_features(p, configs, self.gpu)) + self.config_input(
            embeddings.flatten(0, 1)
        )
        context = self.problem_input(torch.cat([p.gemm, p.epilogue], 1))
        hidden = (hidden.view(*configs.shape[:2], _WIDTH) + context[:, None]).flatten(0, 1)
        log_ms: Tensor = self.pair_body(hidden).view(configs.shape[:2]) + p.log_floor_ms
        return log_ms

    def cublas(self, p: Described) -> Tensor:
        """Problems x ensemble members. The epilogue is a kernel of its own, so its time is added."""
        gemm_ms = (self.cublas_gemm(p.gemm).squeeze(2).T + p.log_floor_ms).exp()
        rough_ms = 0.002 + p.result_bytes * 7e-10
        traits = torch.cat(
            [p.epilogue[:, 1:], rough_ms.log() + 5, p.itemsize - 3, p.log_floor_ms + 4, (p.n / 8).ceil() - p.n / 8], 1
        )
        epilogue_ms = p.epilogue[:, :1] * rough_ms * self.cublas_epilogue(traits).exp()
        log_ms: Tensor = (gemm_ms + epilogue_ms).log()
        return log_ms


class Served(nn.Module):
    """A trained network in the form that a model file has, with every config's embedding worked out."""

    table: Tensor
    penalties: Tensor

    def __init__(self, network: Network, *, knows_cublas: bool = True) -> None:
        super().__init__()
        self.network = network.eval()
        self.knows_cublas = knows_cublas
        with torch.no_grad():
            self.register_buffer("table", torch.cat([network.embed(features.grid()), ~network.measured], 1))
        self.register_buffer("penalties", torch.eye(len(DTYPES)) * _UNMEASURED_PENALTY)

    def forward(self, problems: Tensor, configs: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
        p = self.network.describe(problems)
        rows = self.table.index_select(0, features.grid_index(configs))
        penalty = self.penalties.index_select(0, problems[:, 5].long())
        vector, offset = self.network.first_pass(p)
        # Arithmetic on the mask runs several times faster in ONNX Runtime than Where does.
        allowed = usable.float()
        rough = torch.cat([vector, penalty], 1) @ rows.T + (offset + 40) - 40 * allowed

        size = torch.sym_min(SHORTLIST, configs.shape[0])
        rough_best, shortlist = rough.topk(size, largest=False, sorted=False)
        chosen = nn.functional.embedding(shortlist, rows)
        exact = self.network.second_pass(p, nn.functional.embedding(shortlist, configs), chosen[..., :_EMBEDDING])
        exact = exact + (chosen[..., _EMBEDDING:] @ penalty[..., None]).squeeze(2)

        # The rest keep their rough times, moved back if need be to start behind the shortlist's middle.
        counted = allowed.gather(1, shortlist)
        middle = (exact * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)
        rest = rough + (middle - rough_best.amax(1, keepdim=True)).relu()
        config_ms = rest.scatter(1, shortlist, exact).clamp(-20, 40).exp() / allowed
        cublas_ms = self.network.cublas(p).mean(1).exp() * _CLOSE_CALL
        return config_ms, cublas_ms if self.knows_cublas else torch.full_like(cublas_ms, NO_PREDICTION_MS)
