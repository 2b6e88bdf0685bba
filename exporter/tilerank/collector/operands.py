"""A problem's tensors, cuBLAS's way to compute it, and the result that a kernel must match."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilerank.collector.kernels import SCALE, Family
from tilerank.core.problem import EIGHT_BIT, Problem

_TOLERANCE = {"fp16": 4e-3, "tf32": 4e-3, "fp32": 1e-4} | dict.fromkeys(("bf16", *EIGHT_BIT), 2e-2)


def elements(problem: Problem) -> int:
    """The size of the problem's largest tensor."""
    return problem.batch * max(problem.m * problem.n, problem.m * problem.k, problem.k * problem.n)


def random_buffers(problem: Problem, size: int = 0) -> list[Tensor]:
    """Flat, in the order of `kernels.POINTERS`, with room for at least `size` elements."""
    *kinds, product = (getattr(torch, name) for name in Family.of(problem).pointer_types)
    size = max(size, elements(problem))
    # Results near one, as in a trained network: erf costs more, and fp16 overflows, on large ones.
    spreads = (2, 2, 1, 1, 1) if problem.dtype in EIGHT_BIT else (1, 0.03, 1, 1, 1)
    buffers = [
        torch.randn(size, dtype=kinds[2]).mul_(spread).to(kind) for kind, spread in zip(kinds, spreads, strict=True)
    ]
    return [*buffers, buffers[2] if product == kinds[2] else torch.empty(size, dtype=product)]


class Operands:
    def __init__(self, problem: Problem, buffers: Sequence[Tensor]) -> None:
        self.problem = problem
        m, n, k = problem.m, problem.n, problem.k
        batched = "bmm" in problem.op

        def matrix(buffer: Tensor, rows: int, columns: int, letter: str = "n") -> Tensor:
            flat = buffer[: problem.batch * rows * columns]
            stack = flat.view(-1, rows, columns) if letter == "n" else flat.view(-1, columns, rows).mT
            return stack if batched else stack[0]

        a, b, c, bias, other, product = buffers
        self._bare, self._other = matrix(product, m, n), matrix(other, m, n)
        self.c = self._bare if problem.epilogue == "none" else matrix(c, m, n)
        self._bias = matrix(bias, m, n) if batched else bias[:n]
        matrices = (matrix(a, m, k, problem.layout[0]), matrix(b, k, n, problem.layout[1]))
        self.arguments = (self._bias, *matrices) if "add" in problem.op else matrices
        self._late_bias = Family.of(problem).late_bias
        self._product = _product(problem, a.device)
        torch.set_float32_matmul_precision("high" if problem.dtype == "tf32" else "highest")

    def cublas(self) -> None:
        self._product(*self.arguments, out=self._bare)

    def compute(self, *arguments: Tensor) -> Tensor:
        x: Tensor = self._product(*arguments)
        if self.problem.dtype == "int8" and self.problem.epilogue != "none":
            x = (x * SCALE).to(self.c.dtype)
        if self._late_bias:
            x = x + self._bias
        match self.problem.epilogue:
            case "relu":
                return x.relu()
            case "gelu":
                return torch.nn.functional.gelu(x)
            case "residual":
                return x + self._other
            case "gated":
                return torch.nn.functional.silu(x) * self._other
        return x

    def spoil(self) -> None:
        """So that a kernel does not match if it leaves any element as it was."""
        self.c.fill_(torch.nan if self.c.is_floating_point() else 2**31 - 1)

    def matches(self, expected: Tensor) -> bool:
        if not expected.is_floating_point():
            return torch.equal(self.c, expected)
        miss, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (self.c - expected, expected))
        return bool(miss <= _TOLERANCE[self.problem.dtype] * (size + 1))


def _product(problem: Problem, device: torch.device) -> Callable[..., Tensor]:
    if "fp8" in problem.dtype:
        scales = {"scale_a": torch.full((), SCALE, device=device), "scale_b": torch.ones((), device=device)}
        fast = problem.dtype == "fp8-fast"
        return functools.partial(torch._scaled_mm, **scales, out_dtype=torch.bfloat16, use_fast_accum=fast)
    return torch._int_mm if problem.dtype == "int8" else getattr(torch, problem.op)
