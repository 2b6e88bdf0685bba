"""Reads a `Problem` from Inductor's IR."""

import dataclasses
import math
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.kernel_inputs import MMKernelInputs
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilerank.client.inductor import quantised
from tilerank.core.gpus import gpu_key
from tilerank.core.problem import MAX_SIZE, Problem

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_MOST_BATCHES = 65_535  # CUDA's limit on a grid's second dimension.
_SMALLEST_SIDE = 8
_WIDEST_DYNAMIC_RANGE = 8


class Unsupported(Exception):
    """The plugin leaves this GEMM alone. The message says why."""


def lowering_now() -> Any:
    return V.graph.current_node


def card(inputs: Any) -> Any:
    return torch.cuda.get_device_properties(inputs.device())


def is_static(inputs: Any) -> bool:
    return not any(sympy.sympify(size).free_symbols for size in _sizes(inputs))


def hinted_problem(inputs: Any, op: str) -> Problem | None:
    """None for an empty product. A size that is not known stands as 1: `probes` never ranks such a GEMM."""
    if inputs.device_type != "cuda" or torch.version.hip:
        raise Unsupported("only GEMMs on NVIDIA GPUs are ranked")
    a, b = inputs.mat1mat2()
    if not (dtype := quantised.dtype(inputs) if op in quantised.OPS else _dtype(inputs)):
        raise Unsupported(f"{op} from {a.get_dtype()} to {inputs.out_dtype()} is not ranked")
    m, n, k, batch = (min(_hint(size), MAX_SIZE) for size in _sizes(inputs))
    if 0 in (m, n, k, batch):
        return None
    layout = "".join("n" if matrix.get_stride()[-1] == 1 else "t" for matrix in (a, b))
    if op in quantised.OPS:
        if layout != "nt" or not quantised.suits_both(inputs, op):
            raise Unsupported(f"{op} is ranked only in layout nt, at sizes that suit cuBLAS and Triton")
        op = "mm"
    return Problem(m, n, k, dtype, layout, op=op, batch=batch, gpu=gpu_key(card(inputs).name))


def inputs_of(call: Any, op: str) -> Any:
    """The operands of a cuBLAS call as a Triton template takes them, with the bias broadcast."""
    nodes: list[Any] = [node if isinstance(node, ir.ReinterpretView) else ir.StorageBox(node) for node in call.inputs]
    if op in quantised.OPS:
        return quantised.for_template(nodes, call)
    if len(nodes) == 2:
        return MMKernelInputs(nodes)
    nodes[0] = ir.ExpandView.create(nodes[0], call.get_size())
    return MMKernelInputs(nodes, scalars={name: call.kwargs.get(name, 1) for name in ("alpha", "beta")})


def probes(call: Any, inputs: Any, op: str) -> list[Problem]:
    """The problem; for dynamic sizes, also the smallest and the largest that they allow."""
    problem = hinted_problem(inputs, op)
    assert problem
    if any(free_unbacked_symbols(size) for size in _sizes(inputs)):
        raise Unsupported("a size depends on the data")
    if type(call.layout) is not ir.FixedLayout or call.get_stride()[-1] != 1:
        raise Unsupported("the result goes straight into another layout")
    if "add" in op and (0 in (inputs.get_scalar("alpha"), inputs.get_scalar("beta")) or len(set(inputs.dtypes())) > 1):
        raise Unsupported("a scale is zero, or the bias has another dtype")  # A template would let NaN through.
    if not all(_plainly_stored(matrix) for matrix in inputs.mat1mat2()):
        raise Unsupported("an operand is a strided or unaligned view")

    found = [problem]
    if not is_static(inputs):
        if any(sympy.sympify(size).free_symbols for size in _row_lengths(inputs, problem)):
            raise Unsupported("the length of a row is dynamic")
        bounds = [V.graph.sizevars.shape_env.bound_sympy(sympy.sympify(size)) for size in _sizes(inputs)]
        if any(bound.upper > _WIDEST_DYNAMIC_RANGE * bound.lower for bound in bounds):
            raise Unsupported("a dynamic size has too wide a range for one tile")
        for ends in ([bound.lower for bound in bounds], [bound.upper for bound in bounds]):
            m, n, k, batch = map(int, ends)
            found.append(dataclasses.replace(problem, m=m, n=n, k=k, batch=batch))
    for p in found:
        # 2.11's templates overflow 32-bit offsets, and misread very thin matrices.
        if p.batch * max(p.m * p.n, p.m * p.k, p.k * p.n) >= MAX_SIZE or p.batch > _MOST_BATCHES:
            raise Unsupported("it is too large for the templates")
        if min(p.n, p.k) < _SMALLEST_SIDE:
            raise Unsupported("it is too thin for a tile")
    return found


def has_own_bias(inputs: Any) -> bool:
    """Whether cuBLAS can add this addmm's bias itself. Any other is first copied into the result."""
    return bool(inputs.nodes()[0].get_stride()[-2:] == [0, 1] or inputs.mnk_symbolic()[0] == 1)


def _dtype(inputs: Any) -> str | None:
    a, b = inputs.mat1mat2()
    dtype = _DTYPES.get(a.get_dtype()) if a.get_dtype() == b.get_dtype() == inputs.out_dtype() else None
    return "tf32" if dtype == "fp32" and torch.backends.cuda.matmul.fp32_precision == "tf32" else dtype


def _sizes(inputs: Any) -> tuple[Any, ...]:
    return *inputs.mnk_symbolic(), math.prod(inputs.mat1mat2()[0].get_size()[:-2])


def _row_lengths(inputs: Any, problem: Problem) -> tuple[Any, ...]:
    m, n, k = inputs.mnk_symbolic()
    return (k if problem.layout[0] == "n" else m), (n if problem.layout[1] == "n" else k), n


def _hint(size: Any) -> int:
    return 1 if free_unbacked_symbols(size) else int(V.graph.sizevars.optimization_hint(size))


def _plainly_stored(matrix: Any) -> bool:
    """The model judges alignment by sizes, so the strides must be aligned as well as the sizes are."""
    *batch, rows, columns = zip(matrix.get_size(), matrix.get_stride(), strict=True)
    (length, step), (_, row_stride) = (columns, rows) if columns[1] == 1 else (rows, columns)
    alignment = math.gcd(_hint(length), 16 // matrix.get_dtype().itemsize)
    offsets = [row_stride, matrix.get_layout().offset, *(stride for _, stride in batch)]
    aligned = all(V.graph.sizevars.statically_known_multiple_of(offset, alignment) for offset in offsets)
    spans = sum((_hint(size) - 1) * _hint(stride) for size, stride in (*batch, rows, columns))
    return step == 1 and aligned and spans < MAX_SIZE and matrix.get_name() not in V.graph.unaligned_buffers
