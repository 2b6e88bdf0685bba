"""Compiles Inductor's own GEMM templates with M, N, K and GROUP_M as arguments, so one kernel serves many shapes."""

import functools
import importlib.util
import linecache
import math
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from tilerank.core.configs import Config
from tilerank.core.problem import EIGHT_BIT, TORCH_DTYPES, Problem

# A bare GEMM, cuBLAS's included, is written to PRODUCT, and an epilogue's result to C. Only for int8 do the two differ.
POINTERS = ("A", "B", "C", "BIAS", "OTHER", "PRODUCT")
INTEGERS = ("SIZE_M", "SIZE_N", "SIZE_K", "SIZE_BATCH", "GROUP_M")
NAME = "kernel"
EPILOGUE_BLOCK = 1024
# What an 8-bit product is multiplied by. It brings the results near one.
SCALE = 2**-6

_TRITON_TYPES = {
    "bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int8": "i8", "int32": "i32", "float8_e4m3fn": "fp8e4nv",
}  # fmt: skip
_ACTIVATIONS = {
    "relu": "tl.maximum(x, 0.0)",
    "gelu": "0.5 * x * (1.0 + libdevice.erf(x * 0.7071067811865476))",
    "residual": "x + {other}",
    "gated": "x / (1.0 + libdevice.exp(-x)) * {other}",
}
_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n"
_SIGNATURE = f"@triton.jit\ndef {NAME}({', '.join(POINTERS + INTEGERS)}):"


class Family(NamedTuple):
    """Problems that run the same compiled kernels. `alignment` is what m, n and k are known to divide by."""

    op: str
    dtype: str
    layout: str
    epilogue: str
    alignment: tuple[int, int, int] = (8, 8, 8)

    @classmethod
    def of(cls, problem: Problem) -> "Family":
        # Only a size that is the length of a row in memory decides how wide the loads can be.
        widest = 16 if problem.dtype in EIGHT_BIT else 8
        m = math.gcd(problem.m, 8) if problem.layout[0] == "t" else 8
        k = math.gcd(problem.k, widest) if problem.layout != "tn" else 8
        return cls(problem.op, problem.dtype, problem.layout, problem.epilogue, (m, math.gcd(problem.n, widest), k))

    @property
    def pointer_types(self) -> tuple[str, ...]:
        """The name in torch of what each of `POINTERS` holds."""
        operand = TORCH_DTYPES[self.dtype]
        result = "bfloat16" if self.dtype in EIGHT_BIT else operand
        return operand, operand, result, result, result, "int32" if self.dtype == "int8" else result

    @property
    def late_bias(self) -> bool:
        """Whether a bias is added after the product, outside cuBLAS."""
        return self.op == "mm" and self.epilogue in ("relu", "gelu")


class Kernel(NamedTuple):
    """A `config` of None is the epilogue alone, as it runs after cuBLAS."""

    family: Family
    config: Config | None = None
    even_k: bool = True

    @classmethod
    def of(cls, family: Family, config: Config, k: int) -> "Kernel":
        return cls(family, config._replace(group_m=8), k % config.block_k == 0)


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int


def build(kernel: Kernel, capability: int, sms: int) -> Binary:
    """Needs no GPU. Triton's cache makes a second call quick."""
    import triton
    from triton.backends.compiler import GPUTarget

    family = kernel.family
    pointers = {name: f"*{_TRITON_TYPES[kind]}" for name, kind in zip(POINTERS, family.pointer_types, strict=True)}
    signature = pointers | dict.fromkeys(INTEGERS, "i32")
    m, n, k = family.alignment
    divisors = (*[16] * len(POINTERS), m if family.layout[0] == "t" else 1, n, k if family.layout != "tn" else 1)
    hints = {(place,): [["tt.divisibility", by]] for place, by in enumerate(divisors) if by > 1}
    options = {"num_stages": kernel.config.num_stages, "num_warps": kernel.config.num_warps} if kernel.config else {}
    source = triton.compiler.ASTSource(jit_function(kernel, sms), signature, {}, hints)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return Binary(compiled.asm["cubin"], compiled.metadata.shared)


def jit_function(kernel: Kernel, sms: int) -> Any:
    text = _template_source(kernel, kernel.config, sms) if kernel.config else _epilogue_source(kernel.family)
    source, file = f"{_HEADER}{text}\n", "tilerank_kernel.py"
    # Triton reads a function's source through `inspect`, which looks here before it looks for a file.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file, "exec"), names)
    return names[NAME]


def grid(problem: Problem, config: Config | None, sms: int) -> tuple[int, int]:
    if config is None:
        return -(-problem.batch * problem.m * problem.n // EPILOGUE_BLOCK), 1
    tiles = -(-problem.m // config.block_m) * -(-problem.n // config.block_n)
    return min(tiles, sms) if config.template == "tma" else tiles, problem.batch


@functools.cache
def _template(name: str) -> Any:
    """Read from the installed torch without importing it, which would cost each compiler process seconds."""
    import jinja2

    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    return jinja2.Template(
        (Path(torch.origin).parent / f"_inductor/kernel/templates/triton_{name}.py.jinja").read_text()
    )


def _template_source(kernel: Kernel, config: Config, sms: int) -> str:
    family = kernel.family
    batched = "bmm" in family.op
    a_rows, b_rows = (letter == "n" for letter in family.layout)
    sizes = {"A": ["SIZE_BATCH", "SIZE_M", "SIZE_K"], "B": ["SIZE_BATCH", "SIZE_K", "SIZE_N"]}
    strides = {
        "A": ["SIZE_M * SIZE_K", *(("SIZE_K", "1") if a_rows else ("1", "SIZE_M"))],
        "B": ["SIZE_K * SIZE_N", *(("SIZE_N", "1") if b_rows else ("1", "SIZE_K"))],
    }
    first = 0 if batched else 1
    constants = {
        "BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k, "EVEN_K": kernel.even_k,
        "ALLOW_TF32": family.dtype == "tf32", "USE_FAST_ACCUM": family.dtype == "fp8-fast",
        "ACC_TYPE": "tl.int32" if family.dtype == "int8" else "tl.float32",
        "INDEX_DTYPE": "tl.int32", "A_ROW_MAJOR": a_rows, "B_ROW_MAJOR": b_rows, "NUM_SMS": sms,
    }  # fmt: skip

    def def_kernel(*_inputs: str) -> str:
        return "\n    ".join([_SIGNATURE, *(f"{name}: tl.constexpr = {value}" for name, value in constants.items())])

    def load_input(name: str, into: str, at: tuple[str, str], mask: str | None, **_: object) -> str:
        masked = f", mask={mask}, other=0.0" if mask else ""
        return f"{into} = tl.load({name} + ({at[0]} * {strides[name][1]} + {at[1]} * {strides[name][2]}){masked})"

    def store_output(
        at: tuple[str, ...], *_: str, indent_width: int = 4, block_indexing: bool = False, **__: object
    ) -> str:
        lines = []
        if block_indexing:
            lines += [
                f"idx_m = ({at[0]} + tl.arange(0, BLOCK_M))[:, None]",
                f"idx_n = ({at[1]} + tl.arange(0, BLOCK_N))[None, :]",
                "mask = (idx_m < M) & (idx_n < N)",
            ]
        lines += [f"at = idx_n + N * idx_m{' + M * N * idx_q' if batched else ''}", "x = acc"]
        if "fp8" in family.dtype:
            lines.append(f"x *= {SCALE}")
        if "add" in family.op:
            where = "at" if batched else "tl.broadcast_to(idx_n, [BLOCK_M, BLOCK_N])"
            lines.append(f"x += {_load(f'BIAS + {where}')}")
        lines += _finish(family, "tl.load(BIAS + idx_n, idx_n < N).to(tl.float32)")
        return textwrap.indent("\n".join(lines), " " * indent_width).lstrip()

    template = _template("persistent_tma_mm" if config.template == "tma" else "bmm" if batched else "mm")
    text: str = template.render(
        def_kernel=def_kernel,
        size=lambda name, axis: sizes[name][first:][axis],
        stride=lambda name, axis: strides[name][first:][axis],
        load_input=load_input,
        store_output=store_output,
        **constants,
    )
    # With real sizes these tests of strides fold away. Left to run time, they would halve the width of the loads.
    return re.sub(r"if \(+stride_[ab].*:", "if False:", text)


def _epilogue_source(family: Family) -> str:
    lines = [
        _SIGNATURE,
        f"at = tl.program_id(0) * {EPILOGUE_BLOCK} + tl.arange(0, {EPILOGUE_BLOCK})",
        "mask = at < SIZE_BATCH * SIZE_M * SIZE_N",
        "x = tl.load(PRODUCT + at, mask).to(tl.float32)",
        *_finish(family, _load("BIAS + at % SIZE_N")),
    ]
    return "\n    ".join(lines)


def _finish(family: Family, bias: str) -> list[str]:
    if family.epilogue == "none":
        return ["tl.store(PRODUCT + at, x, mask)"]
    lines = [f"x = x * {SCALE}"] if family.dtype == "int8" else []
    lines += [f"x += {bias}"] if family.late_bias else []
    return [*lines, f"tl.store(C + at, {_ACTIVATIONS[family.epilogue].format(other=_load('OTHER + at'))}, mask)"]


def _load(address: str) -> str:
    return f"tl.load({address}, mask, eviction_policy='evict_last').to(tl.float32)"
