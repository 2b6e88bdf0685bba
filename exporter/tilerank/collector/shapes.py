"""Random problems to learn from."""

import math
import random
from collections.abc import Iterator

from tilerank.collector.kernels import Family
from tilerank.core.problem import Problem

MAX_ELEMENTS = 2**29


def _family(text: str, m: int = 8, n: int = 8, k: int = 8) -> Family:
    op, dtype, layout, epilogue = text.split()
    return Family(op, dtype, layout, epilogue, (m, n, k))


# What a default run covers, with each family's share of the time.
FAMILIES = {
    _family("mm bf16 nt none"): 7,
    _family("addmm bf16 nt none"): 4,
    _family("mm bf16 nt relu"): 4,
    _family("addmm bf16 nt gelu"): 4,
    _family("mm bf16 nn none"): 4,
    _family("mm bf16 tn none"): 4,
    _family("mm bf16 nt gelu"): 3,
    _family("mm bf16 nt gated"): 3,
    _family("mm tf32 nt none"): 3,
    _family("mm tf32 nn none"): 3,
    _family("mm tf32 tn none"): 3,
    _family("addmm bf16 nt relu"): 2,
    _family("mm bf16 nt residual"): 2,
    _family("mm tf32 nt gelu"): 2,
    _family("addmm tf32 nt none"): 2,
    _family("bmm bf16 nn none"): 2,
    _family("bmm bf16 nt none"): 2,
    _family("mm fp32 nt none"): 2,
    _family("mm int8 nt relu", n=16, k=16): 2,
    _family("mm fp8 nt none", n=16, k=16): 2,
    _family("mm fp8-fast nt none", n=16, k=16): 2,
    **dict.fromkeys(
        (
            _family("addmm bf16 nt residual"),
            _family("mm bf16 nn gated"),
            _family("mm bf16 nn residual"),
            _family("mm bf16 tn relu"),
            _family("mm bf16 tt none"),
            _family("mm fp16 nt none"),
            _family("addmm fp16 nt relu"),
            _family("mm tf32 nt relu"),
            _family("mm tf32 tt none"),
            _family("mm fp32 nt relu"),
            _family("mm fp32 nn none"),
            _family("mm fp32 tn none"),
            _family("bmm bf16 tn none"),
            _family("bmm bf16 nt relu"),
            _family("baddbmm bf16 nt none"),
            _family("bmm tf32 nn none"),
            _family("bmm fp32 nt none"),
            _family("mm bf16 nt none", n=1),
            _family("addmm bf16 nt none", n=2),
            _family("mm bf16 nt none", k=1),
            _family("mm bf16 nt none", k=4),
            _family("mm bf16 nn none", n=1, k=2),
            _family("mm bf16 tn none", m=1),
            _family("mm tf32 nt none", n=1, k=1),
            _family("bmm bf16 nn none", k=1),
            *(_family(f"mm int8 nt {epilogue}", n=16, k=16) for epilogue in ("none", "gelu", "residual", "gated")),
            *(_family(f"mm fp8 nt {epilogue}", n=16, k=16) for epilogue in ("relu", "gated")),
            *(_family(f"mm fp8-fast nt {epilogue}", n=16, k=16) for epilogue in ("gelu", "residual")),
        ),
        1,
    ),
}


def random_problems(family: Family, seed: int, gpu: str = "h100") -> Iterator[Problem]:
    """An endless stream. Half of the sizes are as round as those in real networks."""
    rng = random.Random(f"{family}{seed}")
    typical_flop = 4e9 if family.dtype == "fp32" else 4e10
    while True:
        batch, *sizes = _attention(rng) if "bmm" in family.op else _linear(rng, family.layout)
        row_lengths = (family.layout[0] == "t", True, family.layout != "tn")
        m, n, k = (
            _aligned(size, by) if is_row else size
            for size, by, is_row in zip(sizes, family.alignment, row_lengths, strict=True)
        )
        flop = 2 * batch * m * n * k
        fits = batch * max(m * n, m * k, k * n) <= MAX_ELEMENTS and flop <= 50 * typical_flop
        runs = family.dtype != "int8" or m > 16  # torch._int_mm refuses fewer rows.
        if fits and runs and rng.random() < (typical_flop / flop) ** 0.6:
            yield Problem(m, n, k, family.dtype, family.layout, family.epilogue, family.op, batch, gpu)


def _aligned(size: int, by: int) -> int:
    step = max(by, 8)
    return -(-size // step) * step + by % step


def _size(rng: random.Random, low: int, high: int, steps: tuple[int, ...]) -> int:
    """Log-uniform, rounded to a multiple of one of `steps`. A step of zero means a power of two."""
    value = math.exp(rng.uniform(math.log(low), math.log(high)))
    if not (step := rng.choice(steps)):
        return 1 << round(math.log2(value))
    while step > value:
        step //= 2
    return round(value / step) * step


def _linear(rng: random.Random, layout: str) -> tuple[int, int, int, int]:
    """A linear layer's forward pass (nt, tt), input gradient (nn) or weight gradient (tn)."""
    low = 1 if layout[0] == "n" and rng.random() < 0.4 else 48
    rows = _size(rng, low, 131_072 if rng.random() < 0.3 else 8192, (0, 0, 0, 1, 1, 8, 64, 256))
    if rng.random() < 0.5:
        narrow = _size(rng, 256, 8192, (0, 128, 256, 256, 512))
        wide = round(narrow * rng.choice((1, 1, 0.25, 2, 2.7, 3, 3.5, 4, 4, rng.uniform(1, 40))) / 64) * 64
        inputs, outputs = rng.sample((narrow, wide), 2)
    else:
        spans = rng.choices(((256, 16_384), (16, 2048), (16, 262_144)), (6, 3, 1), k=2)
        inputs, outputs = (_size(rng, *span, (0, 8, 16, 64, 64, 128, 256, 256, 512)) for span in spans)
    m, n, k = {"nn": (rows, inputs, outputs), "tn": (outputs, inputs, rows)}.get(layout, (rows, outputs, inputs))
    return 1, m, n, k


def _attention(rng: random.Random) -> tuple[int, int, int, int]:
    """Heads of attention, or experts."""
    batch = _size(rng, 2, 2048, (0, 1, 4))
    if rng.random() < 0.3:
        return min(batch, 64), *_linear(rng, "nt")[1:]
    length, head = _size(rng, 32, 4096, (0, 0, 8, 64)), _size(rng, 16, 256, (0, 0, 16))
    queries = length if rng.random() < 0.7 else _size(rng, 1, 1024, (0, 1))
    return (batch, queries, length, head) if rng.random() < 0.5 else (batch, queries, head, length)
