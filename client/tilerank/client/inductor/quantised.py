"""What is particular to `_int_mm` and `_scaled_mm`. Both are ranked as an mm with an 8-bit dtype."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.kernel_inputs import MMKernelInputs
from torch._inductor.virtualized import V

# Inductor's names for the two.
OPS = ("int_mm", "scaled_mm")
_FAST = "use_fast_accum"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def with_keywords(nodes: list[Any], out_dtype: torch.dtype, keywords: Mapping[str, Any]) -> Any:
    """The matrices come first, then any scales and bias. `keywords` are those of the cuBLAS call."""
    scalars: dict[str, Any] = {_FAST: bool(keywords.get(_FAST))}
    return MMKernelInputs(nodes, scalars, out_dtype, mat1_idx=0, mat2_idx=1)


def for_template(nodes: list[Any], call: Any) -> Any:
    broadcast = [ir.ExpandView.create(node, call.get_size()) for node in nodes[2:]]
    return with_keywords([*nodes[:2], *broadcast], call.get_dtype(), call.kwargs)


def template_arguments(inputs: Any) -> dict[str, bool]:
    return {"USE_FAST_ACCUM": inputs.get_scalar(_FAST)}


def dtype(inputs: Any) -> str | None:
    kinds = {matrix.get_dtype() for matrix in inputs.mat1mat2()}
    if kinds == {torch.int8}:
        return "int8"
    if kinds.issubset(_FP8) and inputs.out_dtype() in (torch.bfloat16, torch.float16):
        return "fp8-fast" if inputs.get_scalar(_FAST) else "fp8"
    return None


def suits_both(inputs: Any, op: str) -> bool:
    """Whether cuBLAS and the template both run at these sizes. If only one does, max-autotune would still find it."""
    m, n, k = inputs.mnk_symbolic()
    known = V.graph.sizevars
    aligned = known.statically_known_multiple_of(n, 16) and known.statically_known_multiple_of(k, 16)
    return bool(aligned and known.statically_known_gt(m if op == "int_mm" else k, 16))
