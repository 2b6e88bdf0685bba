"""Physical features of problems and configs. They are exported with the network, so serving can't drift."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilerank.core.configs import BLOCKS
from tilerank.core.gpus import Gpu
from tilerank.core.problem import DTYPES, ITEMSIZE, WORDS

LAUNCH_MS = 0.005
_BYTES_A_MS = 2.6e9
_FLOPS_A_MS = {"bf16": 6e11, "fp16": 6e11, "tf32": 3e11, "fp32": 4e10, "int8": 1e12, "fp8": 1e12, "fp8-fast": 1.2e12}
_RESULT_SIZE = ITEMSIZE | {"int8": 4, "fp8": 2, "fp8-fast": 2}
_ALIGNMENTS = (2.0, 4.0, 8.0, 16.0, 64.0, 128.0, 256.0)
# Tiles whose wave counts tell how well any kernel, cuBLAS's included, can fill the GPU.
_PROBE_TILES = (
    (16, 16), (16, 64), (32, 32), (64, 16), (64, 32), (64, 64), (64, 128), (128, 64),
    (128, 128), (128, 256), (256, 128), (192, 192),
)  # fmt: skip
_MAX_STAGES = 8


class Described(NamedTuple):
    """A batch of problems. Every field but `gemm` and `epilogue` is one column."""

    m: Tensor
    n: Tensor
    k: Tensor
    batch: Tensor
    itemsize: Tensor
    result_bytes: Tensor
    tensor_cores: Tensor
    log_floor_ms: Tensor
    gemm: Tensor
    epilogue: Tensor


def _traits(op: str, dtype: str, layout: str, epilogue: str) -> list[float]:
    flags = ["add" in op, op == "addmm", "bmm" in op, *(dtype == d for d in DTYPES[1:]), *(x == "t" for x in layout)]
    kind = [epilogue != "none", epilogue in ("gelu", "gated"), epilogue in ("residual", "gated")]
    sizes = ITEMSIZE[dtype], _RESULT_SIZE[dtype]
    return [*flags, *kind, *sizes, 2 / _FLOPS_A_MS[dtype], dtype != "fp32", *(x == "t" for x in layout)]


# A graph this small costs by its number of nodes, so all the words are looked up at once.
_TRAITS = [_traits(*words) for words in itertools.product(*WORDS.values())]
_WORD_STRIDES = [math.prod(map(len, list(WORDS.values())[place + 1 :])) for place in range(len(WORDS))]


def _divides(sizes: Tensor, by: tuple[float, ...]) -> Tensor:
    ratio = sizes.unsqueeze(-1) / torch.tensor(by, device=sizes.device)
    return (1 - (ratio - ratio.floor()).ceil()).flatten(1)


def describe(problems: Tensor, gpu: Gpu) -> Described:
    """`problems` holds rows of `Problem.encoded()`."""
    sizes, words = problems.split([4, 4], 1)
    m, n, k, batch = sizes.split(1, 1)
    traits = problems.new_tensor(_TRAITS).index_select(0, (words @ problems.new_tensor(_WORD_STRIDES)).long())
    flags, epilogue, itemsize, result_size, ms_a_product, tensor_cores, a_t, b_t = traits.split([11, 3] + [1] * 6, 1)

    operand_bytes = batch * (m + n) * k * itemsize
    result_bytes = batch * m * n * result_size
    math_ms = batch * m * n * k * ms_a_product
    memory_ms = (operand_bytes + result_bytes) / _BYTES_A_MS
    floor_ms = LAUNCH_MS + torch.maximum(math_ms, memory_ms)

    probes = torch.tensor(_PROBE_TILES, dtype=torch.float32, device=problems.device).T
    tiles = batch * (m / probes[0]).ceil() * (n / probes[1]).ceil()
    busy = batch * m * n / (probes[0] * probes[1] * gpu.sms * (tiles / gpu.sms).ceil())
    row_lengths = torch.cat([torch.where(a_t > 0, m, k), torch.where(b_t > 0, k, n), n], 1)

    logs = torch.cat([sizes, operand_bytes, result_bytes, math_ms, memory_ms, floor_ms], 1).log()
    shares = torch.cat([math_ms, memory_ms], 1) / floor_ms
    aligned = [_divides(row_lengths, _ALIGNMENTS[:5]), _divides(sizes[:, :3], _ALIGNMENTS[3:])]
    gemm = torch.cat([logs, shares, busy, *aligned, flags], 1)
    return Described(m, n, k, batch, itemsize, result_bytes, tensor_cores, floor_ms.log(), gemm, epilogue)


def pair_features(p: Described, configs: Tensor, gpu: Gpu) -> Tensor:
    """How each problem's own `configs` (problems x configs x 7) fill the GPU: one row for each pair."""
    block_m, block_n, block_k, stages, warps, group_m, tma = configs.permute(2, 0, 1).split(1)
    rows, columns, steps = (p.m / block_m).ceil(), (p.n / block_n).ceil(), (p.k / block_k).ceil()
    tiles = p.batch * rows * columns
    area = block_m * block_n
    stage_bytes = (block_m + block_n) * block_k * p.itemsize
    warp_group = ((block_m >= 64) & (warps >= 4)).float() * p.tensor_cores
    shared = (stages - 1 + warp_group).clamp(min=1) * stage_bytes + 1024
    registers = (area / (32 * warps) + 48).clamp(max=255)
    fit = torch.minimum((gpu.shared_bytes + 1024) / shared, 2048 / (registers * warps)).floor().clamp(1, 32)
    resident = torch.where(tma > 0, 1.0, fit)
    per_sm = tiles / gpu.sms
    rounds = per_sm.ceil()
    waves = per_sm / resident
    whole_waves = waves.ceil()
    together = torch.minimum(resident, rounds)
    depth = steps * block_k
    # Milliseconds for the busiest SM's arithmetic and loads, and for the latency of its loop.
    bounds = torch.cat(
        [rounds * area * depth * 4.4e-10, rounds * steps * stage_bytes * 2.2e-8, whole_waves * steps * 1e-4]
    )
    logs = [
        block_m, block_n, block_k, stages, warps, group_m, tiles, steps, resident, registers, shared,
        whole_waves, rounds, together, together * (stages - 0.5) * stage_bytes, torch.minimum(rows, group_m),
    ]  # fmt: skip
    plain = [
        tma, warp_group, p.m / (rows * block_m), p.n / (columns * block_n), (depth == p.k).float(), p.k / depth,
        waves / whole_waves, per_sm / rounds, (stages / steps).clamp(max=2), per_sm.clamp(max=2),
    ]  # fmt: skip
    relative = (bounds + LAUNCH_MS).log() - p.log_floor_ms
    return torch.cat([torch.cat(logs).log(), relative, *plain]).flatten(1).T


def grid() -> Tensor:
    """Every config that has an embedding of its own, in the order of `grid_index`."""
    axes = (BLOCKS, BLOCKS, BLOCKS, range(1, _MAX_STAGES + 1), (1, 2, 4, 8), (8,), (0, 1))
    return torch.cartesian_prod(*(torch.tensor(list(axis), dtype=torch.float32) for axis in axes))


def grid_index(configs: Tensor) -> Tensor:
    """The place in `grid()` of each config, or of the nearest one there."""
    # Columns are picked out by a product, since ONNX Runtime is slow to slice them.
    units = torch.diag(configs.new_tensor([1 / 16, 1 / 16, 1 / 16, 1, 1, 1, 1]))
    powers, stages, tma = (units[[0, 1, 2, 4, 3, 6]] @ configs.T).split([4, 1, 1])
    doublings = (powers.minimum(configs.new_tensor([[16], [16], [16], [8]])).log2() + 0.5).floor()
    per_tile = _MAX_STAGES * 8
    tile_and_warps = configs.new_tensor([[25 * per_tile, 5 * per_tile, per_tile, 2]]) @ doublings
    index: Tensor = tile_and_warps + (stages.clamp(max=_MAX_STAGES) - 1) * 8 + tma
    return index.long().flatten()


def config_features(configs: Tensor) -> Tensor:
    """What a config is, whatever the problem."""
    block_m, block_n, block_k, stages, warps, _, tma = configs.unbind(-1)
    one_hots = [
        values.unsqueeze(-1) == torch.tensor(levels, device=configs.device)
        for values, levels in (
            (block_m, BLOCKS), (block_n, BLOCKS), (block_k, BLOCKS), (stages, (1, 2, 3)), (warps, (1, 2, 4, 8)),
        )
    ]  # fmt: skip
    stage = (block_m + block_n) * block_k
    logs = torch.stack([block_m, block_n, block_k, stages, warps, stage, stage * stages, block_m * block_n / warps], -1)
    flags = torch.stack([tma > 0, (block_m >= 64) & (warps >= 4)], -1)
    return torch.cat([*one_hots, flags, logs.log()], -1)
