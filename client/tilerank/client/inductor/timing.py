"""Times candidates fairly: each with its epilogue, as a CUDA graph, so that no launch cost on the host counts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.testing import rand_strided
from torch._dynamo.utils import preserve_rng_state
from torch._inductor.codecache import PyCodeCache
from torch._inductor.virtualized import V

from tilerank.client import stopwatch
from tilerank.client.inductor import epilogue, gemm, precompile, surgery, templates
from tilerank.client.inductor.surgery import Site
from tilerank.client.report import CUBLAS, Candidate, log
from tilerank.core.configs import Config

_MOST_COPIES = 8

Run = Callable[[], object]


def measure(contests: list[tuple[Site, list[Candidate]]]) -> list[dict[Candidate, float]]:
    """Milliseconds for each candidate that ran. Empty for a GEMM that could not be timed."""
    modules = [_modules(site, candidates) for site, candidates in contests]
    if contests:
        precompile.compile_together({module: module.triton_ for some in modules for module in some.values()}.values())
    results = []
    for (site, candidates), some in zip(contests, modules, strict=True):
        try:
            with preserve_rng_state(), torch.no_grad(), torch.cuda.device(site.inputs.device()):
                results.append(time_candidates(site, candidates, some))
        except Exception:  # Most likely memory: the model's pick stands.
            log.debug("timing failed", exc_info=True)
            results.append({})
    return results


def _modules(site: Site, candidates: list[Candidate]) -> dict[Candidate, Any]:
    """The very kernels that would run: each template with the epilogue, and under CUBLAS the epilogue alone."""
    scheduler = V.graph.scheduler
    parts = []
    if site.follower:
        epilogue.merge_loops(site.follower)
        parts = list(site.follower.get_nodes())
    groups: dict[Candidate, list[Any]] = {CUBLAS: parts} if parts else {}
    groups |= {c: [surgery.trial_node(scheduler, site, c), *parts] for c in candidates if isinstance(c, Config)}
    with V.graph.set_current_device(site.inputs.device()):
        backend = scheduler.get_backend(site.inputs.device())
        return {
            c: PyCodeCache.load(backend.generate_kernel_code_from_nodes(nodes, True)) for c, nodes in groups.items()
        }


def time_candidates(site: Site, candidates: list[Candidate], modules: dict[Candidate, Any]) -> dict[Candidate, float]:
    copies = range(_copies(site))
    runs: dict[Candidate, list[Run]] = {}
    shared: list[Any] = []
    for candidate in candidates:
        if isinstance(candidate, Config):
            module = modules[candidate]
            shared = shared or [module.get_args() for _ in copies]
            runs[candidate] = [
                functools.partial(module.call, _with_tensors(module.get_args(), args)) for args in shared
            ]
        else:
            runs[candidate] = [_cublas(site, candidate, modules.get(CUBLAS)) for _ in copies]
    times = stopwatch.race(runs)
    # Without cuBLAS's time, a contest would hand the GEMM to Triton for no reason.
    return times if CUBLAS in times or CUBLAS not in candidates else {}


def _with_tensors(args: tuple[Any, ...], shared: tuple[Any, ...]) -> list[Any]:
    """Configs differ in their grid and workspace, and can share the operands."""

    def alike(a: Any, b: Any) -> bool:
        return (
            torch.is_tensor(a)
            and torch.is_tensor(b)
            and (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)
        )

    return [
        shared[place] if place < len(shared) and alike(arg, shared[place]) else arg for place, arg in enumerate(args)
    ]


def _copies(site: Site) -> int:
    """Enough sets of operands to miss L2 as often as the graph will: seldom if all its inputs fit there."""

    def size(node: Any) -> int:
        return int(V.graph.sizevars.optimization_hint(node.get_numel())) * int(node.get_dtype().itemsize)

    graph_bytes = sum(
        size(node) for node in V.graph.graph_inputs.values() if isinstance(node, torch._inductor.ir.TensorBox)
    )
    own_bytes = sum(map(size, site.inputs.mat1mat2()))
    return max(1, min(_MOST_COPIES, min(graph_bytes, 2 * gemm.card(site.inputs).L2_cache_size) // own_bytes))


def _cublas(site: Site, splits: int, follower: Any) -> Run:
    call = site.call.node
    *operands, out = map(_random_like, (*call.inputs, call))
    args = follower.get_args() if follower else ()
    # The epilogue must read what cuBLAS has just written, as it will in the graph.
    out = next((a.view(out.shape) for a in args if torch.is_tensor(a) and _fits(a, out)), out)
    product = functools.partial(templates.CUBLAS_CHOICES[site.op].to_callable(), *operands, out=out, **call.kwargs)
    if splits != CUBLAS:
        a, b = operands
        parts = a.unflatten(1, (splits, -1)).transpose(0, 1), b.unflatten(0, (splits, -1))
        product = functools.partial(lambda: torch.bmm(*parts, out_dtype=torch.float32).sum(0))

    def run() -> None:
        product()
        if follower:
            follower.call(args)

    return run


def _random_like(node: Any) -> torch.Tensor:
    size, stride = ([int(x) for x in some] for some in (node.get_size(), node.get_stride()))
    return rand_strided(size, stride, node.get_dtype(), node.get_device())


def _fits(tensor: torch.Tensor, out: torch.Tensor) -> bool:
    return tensor.is_contiguous() and (tensor.numel(), tensor.dtype) == (out.numel(), out.dtype)
