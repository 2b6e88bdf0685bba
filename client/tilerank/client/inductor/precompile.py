"""Compiles kernels on threads. For a process's first seconds Inductor's pool is not up, and it would go one by one."""

import contextvars
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V

from tilerank.client.report import log


def compile_together(kernels: Iterable[Any]) -> None:
    """Triton frees the GIL for most of its work. A failure is left for whoever uses the kernel to meet."""
    _set_triton_ptxas_path()
    with ThreadPoolExecutor(get_compile_threads(), "tilerank") as pool:
        jobs = [
            pool.submit(contextvars.copy_context().run, kernel.precompile, warm_cache_only=True) for kernel in kernels
        ]
    for error in filter(None, (job.exception() for job in jobs)):
        log.debug("a kernel did not compile: %s", error)


def after_codegen(scheduler: Any) -> None:
    codegen = scheduler.codegen

    def codegen_then_compile() -> None:
        codegen()
        if get_compile_threads() > 1 and not V.graph.cpp_wrapper and not AsyncCompile.use_process_pool():
            sources = V.graph.wrapper_code.src_to_kernel.items()
            # The templates take longest, so they start first.
            ordered = sorted(sources, key=lambda item: not item[1].startswith("triton_tem"))
            compile_together(_load(source, name) for source, name in ordered if name.startswith("triton_"))

    scheduler.codegen = codegen_then_compile


def _load(source: str, name: str) -> Any:
    """The very object that the graph's module will get, since modules are cached by their text."""
    function = name if config.triton.unique_kernel_names else "triton_"
    source = source.replace(str(Placeholder.DESCRIPTIVE_NAME), name).replace(str(Placeholder.KERNEL_NAME), function)
    return getattr(PyCodeCache.load(source), function)
