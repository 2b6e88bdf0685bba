"""Everything that touches Inductor's private names. `install` is the way in.

A GEMM is lowered as a cuBLAS call, exactly as in a plain compile, and only marked (`hook`). Once Inductor
has fused the rest of the graph, `schedule` knows which kernel a Triton template would absorb (`epilogue`),
ranks all the graph's GEMMs at once, and puts templates in where they win (`templates`).
"""

# With TILERANK=1 this import turns the plugin on, which must not happen while `install` is half imported.
import torch._inductor.compile_fx  # noqa: F401
