"""A problem's tensors, cuBLAS's way to compute it, and the result that a kernel must match."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilerank.collector.kernels import POINTERS, Family
from tilerank.core.problem import TORCH_DTYPES, Problem

_TOLERANCE = {"bf16": 2e-2, "fp16": 4e-3, "tf32": 4e-3, "fp32": 1e-4}


def elements(problem: Problem) -> int:
    """The size of the problem's largest tensor."""
    return problem.batch * max(problem.m * problem.n, problem.m * problem.k, problem.k * problem.n)


def random_buffers(problem: Problem, size: int = 0) -> list[Tensor]:
    """Flat, in the order of `kernels.POINTERS`, with room for at least `size` elements."""
    dtype = getattr(torch, TORCH_DTYPES[problem.dtype])
    buffers = [torch.randn(max(size, elements(problem)), dtype=dtype) for _ in POINTERS]
    # Results near one, as in a trained network: erf costs more, and fp16 overflows, on large ones.
    buffers[1] *= 0.03
    return buffers


class Operands:
    def __init__(self, problem: Problem, buffers: Sequence[Tensor]) -> None:
        self.problem = problem
        m, n, k = problem.m, problem.n, problem.k
        batched = "bmm" in problem.op

        def matrix(buffer: Tensor, rows: int, columns: int, letter: str = "n") -> Tensor:
            flat = buffer[: problem.batch * rows * columns]
            stack = flat.view(-1, rows, columns) if letter == "n" else flat.view(-1, columns, rows).mT
            return stack if batched else stack[0]

        a, b, c, bias, other = buffers
        self.c, self._other = matrix(c, m, n), matrix(other, m, n)
        self._bias = matrix(bias, m, n) if batched else bias[:n]
        matrices = (matrix(a, m, k, problem.layout[0]), matrix(b, k, n, problem.layout[1]))
        self.arguments = (self._bias, *matrices) if "add" in problem.op else matrices
        self._late_bias = Family.of(problem).late_bias
        self._product = getattr(torch, problem.op)
        torch.backends.cuda.matmul.fp32_precision = "tf32" if problem.dtype == "tf32" else "ieee"

    def cublas(self) -> None:
        self._product(*self.arguments, out=self.c)

    def compute(self, *arguments: Tensor) -> Tensor:
        x: Tensor = self._product(*arguments)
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

    def matches(self, expected: Tensor) -> bool:
        """False if any element is still NaN."""
        miss, size = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (self.c - expected, expected))
        return bool(miss <= _TOLERANCE[self.problem.dtype] * (size + 1))
