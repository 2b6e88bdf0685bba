"""The collector's rendering of Inductor's templates, run on the CPU by Triton's interpreter."""

import multiprocessing

import pytest
import triton

from tilerank.collector import kernels
from tilerank.collector.kernels import Family, Kernel
from tilerank.collector.operands import Operands, random_buffers
from tilerank.core.configs import Config, ConfigList, shared_bytes_needed
from tilerank.core.problem import EIGHT_BIT, Problem

PROBLEMS = [
    Problem(40, 24, 48, "fp32", "nt", "relu"),
    Problem(33, 17, 21, "fp32", "tn", "residual", "addmm"),
    Problem(20, 40, 32, "fp32", "tt"),
    Problem(20, 24, 19, "fp32", "nn", "none", "baddbmm", 3),
    Problem(20, 24, 32, "fp32", "nt", "relu", "bmm", 2),
    Problem(20, 32, 48, "int8"),
    Problem(20, 32, 64, "int8", "nt", "residual"),
    Problem(20, 32, 48, "fp8", "nt", "relu"),
]


@pytest.mark.skipif(triton.__version__ < "3.7", reason="this interpreter does not work with current NumPy")
def test_kernels_and_cublas_with_a_separate_epilogue_agree_with_torch(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # The interpreter patches Triton, so it gets a process of its own.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(interpret, PROBLEMS)


def interpret(problem):
    buffers = random_buffers(problem)
    operands, family = Operands(problem, buffers), Family.of(problem)
    expected = operands.compute(*operands.arguments)

    def launch(config):
        kernel = Kernel.of(family, config, problem.k) if config else Kernel(family)
        sizes = problem.m, problem.n, problem.k, problem.batch
        kernels.jit_function(kernel, 132)[kernels.grid(problem, config, 132)](*buffers, *sizes, 2)

    operands.spoil()
    assert not operands.matches(expected)
    launch(Config(16, 16, 32 if problem.dtype in EIGHT_BIT else 16, 2, 1))
    assert operands.matches(expected)
    operands.cublas()
    if problem.epilogue != "none":
        launch(None)
    assert operands.matches(expected)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (Family("mm", "bf16", "nt", "gated"), Config(64, 64, 128, 7, 4)),
        (Family("addmm", "fp16", "tn", "none"), Config(128, 128, 64, 7, 8, template="tma")),
        (Family("bmm", "tf32", "nn", "none"), Config(64, 64, 64, 5, 4)),
        (Family("mm", "fp32", "nt", "none"), Config(64, 64, 16, 3, 8)),
        (Family("mm", "int8", "nt", "relu", (8, 16, 16)), Config(128, 128, 128, 7, 8)),
        (Family("mm", "fp8", "nt", "none", (8, 16, 16)), Config(32, 64, 256, 5, 4)),
    ],
    ids=str,
)
def test_triton_needs_no_more_shared_memory_than_the_launch_rule_says(family, config):
    binary = kernels.build(Kernel(family, config), capability=90, sms=132)
    assert 0 < binary.shared_bytes <= shared_bytes_needed(ConfigList.of([config]).rows, family.dtype)[0]
