"""Runs Inductor's real lowering, scheduling and code generation for an H100 that is not there."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tilerank.client import enable

SHARED_BYTES = 232_448


@contextlib.contextmanager
def card(name="NVIDIA H100 80GB HBM3", shared_bytes=SHARED_BYTES):
    properties = SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=9,
        minor=0,
        warp_size=32,
        multi_processor_count=132,
        regs_per_multiprocessor=65_536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=shared_bytes,
        shared_memory_per_multiprocessor=shared_bytes + 1024,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
    )
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.async_compile.AsyncCompile.use_process_pool": False,
        "torch._inductor.utils.get_max_num_sms": 132,
        "torch.utils._triton.triton_hash_with_backend": "no-gpu",
        "torch.utils._triton.has_triton_tma_device": True,
        "torch._inductor.template_heuristics.triton.has_triton_stable_tma_api": True,
    }
    with contextlib.ExitStack() as stack:
        for target, answer in answers.items():
            stack.enter_context(mock.patch(target, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch.object(CudaInterface, "get_device_properties", lambda *_: properties))
        yield


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="cuda:0", dtype=dtype)


def trace(function, make_inputs):
    """`make_inputs` runs in fake mode, and is given the shape environment."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    with mode:
        inputs = make_inputs(mode.shape_env)
        with torch._dispatch.python.enable_python_dispatcher():
            module = make_fx(function, select_decomp_table())(*inputs)
    return module, inputs, mode


def generate(module, inputs, mode):
    graph = GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env, is_inference=True)
    with V.set_fake_mode(mode), V.set_graph_handler(graph), V.set_debug_handler(DebugContext()):
        graph.run(*inputs)
        return Code(graph.codegen()[0].value, mode.shape_env)


def lower(function, *shapes, dtype=torch.bfloat16, make_inputs=None, gpu=(), **options):
    """The generated module for `function` on tensors of these shapes. `options` are Inductor's."""
    with card(*gpu), config.patch({"compile_threads": 1, **options}):
        return generate(*trace(function, make_inputs or (lambda _: [tensor(*shape, dtype=dtype) for shape in shapes])))


def ranked(function, *shapes, plugin=None, **options):
    """As `lower`, with the plugin on. Also returns its decisions."""
    decisions = []
    with enable(on_report=decisions.extend, **plugin or {}):
        return lower(function, *shapes, **options), decisions


class Code:
    def __init__(self, text, shape_env):
        self.text, self.shape_env = text, shape_env
        self.call = text[
            text.index("def call(") : text.index(
                "def get_args" if "\ndef get_args" in text[text.index("def call(") :] else "def benchmark_compiled",
                text.index("def call("),
            )
        ]
        # Each launch in order: "cublas", "tem" for a template, "poi" for a pointwise kernel and so on.
        self.launches = [
            kind or "cublas" for kind in re.findall(r"extern_kernels\.\w+\(|triton_(\w{3})_\w+\.run\(", self.call)
        ]
        self.kernels = dict(re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", text, re.DOTALL))
        self.templates = [source for name, source in self.kernels.items() if name.startswith("triton_tem")]

    def tiles(self):
        names = (
            "BLOCK_M : tl.constexpr = ",
            "BLOCK_N : tl.constexpr = ",
            "BLOCK_K : tl.constexpr = ",
            "num_stages=",
            "num_warps=",
        )
        return [tuple(int(re.search(name + r"(\d+)", source)[1]) for name in names) for source in self.templates]
