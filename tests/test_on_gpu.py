"""Whole compiles on a real GPU, checked against eager. Skipped where there is none."""

import threading

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from tilerank.client import Config, enable, policy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def fresh(caplog, monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch._inductor.config, "force_disable_caches", True)
    yield
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert not [
        r.getMessage() for r in caplog.get_records("call") if r.name == "tilerank" and "after" in r.getMessage()
    ]


def rand(*shape, dtype=torch.bfloat16):
    return (
        torch.randn(shape, device="cuda", dtype=dtype) / shape[-1] ** 0.25
        if shape
        else torch.randn((), device="cuda", dtype=dtype)
    )


def assert_close(got, wanted, tolerance=2e-2):
    for a, b in zip(*map(torch.utils._pytree.tree_leaves, (got, wanted)), strict=True):
        assert a.shape == b.shape
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()


def check(function, *inputs, tolerance=2e-2, **options):
    decisions = []
    compiled = torch.compile(function, backend="tilerank", options={"on_report": decisions.extend, **options})
    got, code = run_and_get_code(compiled, *inputs)
    assert_close(got, function(*inputs), tolerance)
    return decisions, "\n".join(code)


def mlp(x, w1, b1, w2):
    return functional.linear(functional.gelu(functional.linear(x, w1, b1)), w2)


def mlp_inputs(*rows):
    return rand(*rows, 512), rand(1024, 512), rand(1024), rand(512, 1024)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "tf32", "fp32"])
def test_every_layout_and_dtype(triton_wins, dtype):
    kind = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype, torch.float32)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    a, b = rand(520, 520, dtype=kind), rand(520, 520, dtype=kind)
    tolerance = {"bf16": 2e-2, "fp32": 1e-5}.get(dtype, 3e-3)
    decisions, code = check(lambda a, b: [a @ b, a @ b.T, a.T @ b, a.T @ b.T], a, b, tolerance=tolerance)
    assert {(d.problem.dtype, d.problem.layout) for d in decisions} == {(dtype, x) for x in ("nn", "nt", "tn", "tt")}
    assert "extern_kernels.mm" not in code


def test_epilogues_batches_and_biases(triton_wins):
    def function(x, gate, up, other, q, scalar, row):
        gated = functional.silu(x @ gate.T) * (x @ up.T)
        shared = x @ other
        biased = [torch.addmm(bias, x[0], gate.T, alpha=0.5, beta=2) for bias in (scalar, row, gated[1])]
        return gated, shared, shared.relu().float(), torch.bmm(q, q.mT).tanh(), torch.baddbmm(scalar, q.mT, q), biased

    inputs = rand(2, 77, 256), rand(512, 256), rand(512, 256), rand(256, 259), rand(6, 197, 64), rand(), rand(512)
    decisions, code = check(function, *inputs)
    assert {d.problem.epilogue for d in decisions} >= {"none", "gated", "residual", "gelu"}
    assert "tl.dot" in code


@pytest.mark.parametrize("top_k", [1, 2])
def test_int8_and_fp8(triton_wins, top_k):
    def function(x8, w8, x, w, rows, columns, scale, bias):
        by_row = torch._scaled_mm(x, w.T, rows, columns, bias, out_dtype=torch.bfloat16, use_fast_accum=True)
        by_tensor = torch._scaled_mm(x, w.T, scale, scale, out_dtype=torch.bfloat16)
        return by_row, by_tensor.relu(), (torch._int_mm(x8, w8.T) * columns).bfloat16(), torch._int_mm(w8, x8[:48].T)

    integers = [torch.randint(-127, 128, (rows, 528), dtype=torch.int8, device="cuda") for rows in (200, 1024)]
    floats = [(rand(rows, 528) * 4).to(torch.float8_e4m3fn) for rows in (200, 1024)]
    scales = [torch.rand(shape, device="cuda") for shape in ((200, 1), (1, 1024), ())]
    decisions, code = check(function, *integers, *floats, *scales, rand(1024), tolerance=5e-3, top_k=top_k)
    assert sorted(d.problem.dtype for d in decisions) == ["fp8", "fp8-fast", "int8", "int8"]
    assert all(len(d.measured_ms) == 3 for d in decisions) if top_k > 1 else "extern_kernels._" not in code


def test_mutated_operands(triton_wins):
    def function(x, w):
        y = x @ w
        x.add_(1)
        return (y + x).relu(), x @ w

    x, w = rand(128, 128), rand(128, 128)
    assert_close(torch.compile(function, backend="tilerank")(x.clone(), w), function(x.clone(), w))


def test_top_k_times_that_many_and_cublas():
    decisions, _ = check(mlp, *mlp_inputs(4, 64), top_k=3)
    assert [len(d.measured_ms) for d in decisions] == [4, 4]
    assert all(0.001 < ms < 0.02 for d in decisions for ms in d.measured_ms.values())


def test_long_k_times_decompose_k():
    (decision,), _ = check(lambda a, b: (a @ b).relu(), rand(32, 32768), rand(32768, 32))
    assert any(isinstance(c, int) and c > 1 for c in decision.measured_ms)


def test_decompose_k_can_win(monkeypatch):
    monkeypatch.setattr("tilerank.client.stopwatch.race", lambda runs: {c: 1 / c for c in runs if isinstance(c, int)})
    _, code = check(lambda a, b: (a @ b).relu(), rand(32, 32768), rand(32768, 32))
    assert "decompose_k" in code


@pytest.mark.parametrize("config", [Config(128, 128, 64, 4, 8, 4, "tma"), Config(64, 64, 64, 8, 4, 1)], ids=str)
def test_wide_configs_under_cuda_graphs(monkeypatch, config):
    monkeypatch.setattr(policy, "trusted", lambda *_, **__: config)
    compiled = torch.compile(mlp, backend="tilerank", mode="reduce-overhead")
    for _ in range(4):
        inputs = mlp_inputs(3000)
        assert_close(compiled(*inputs), mlp(*inputs))


def test_backward_under_enable_in_another_thread(triton_wins):
    inputs = [x.requires_grad_() for x in mlp_inputs(4, 64)]
    decisions, got = [], []
    with enable(on_report=decisions.extend):
        thread = threading.Thread(
            target=lambda: got.extend(torch.autograd.grad(torch.compile(mlp)(*inputs).sum(), inputs))
        )
        thread.start()
        thread.join()
    assert_close(got, torch.autograd.grad(mlp(*inputs).sum(), inputs))
    assert {d.problem.layout for d in decisions} == {"nt", "nn", "tn"}


def test_max_autotune_mode():
    inputs, decisions = mlp_inputs(256), []
    with enable(on_report=decisions.extend):
        assert_close(torch.compile(mlp, mode="max-autotune")(*inputs), mlp(*inputs))
    assert len(decisions) == 2


def test_aot_inductor(tmp_path, triton_wins):
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU()).to("cuda", torch.bfloat16)
    x, decisions = rand(256, 512), []
    with enable(on_report=decisions.extend), torch.no_grad():
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(model, (x,)), package_path=str(tmp_path / "m.pt2")
        )
        assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
    assert isinstance(decisions[0].chosen, Config)


def test_dynamic_rows_compile_once():
    w = rand(1024, 1024)
    compiled = torch.compile(lambda x: (x @ w).relu(), backend="tilerank", dynamic=True)
    assert_close(compiled(x := rand(8, 1024)), (x @ w).relu())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x := rand(4096, 1024)), (x @ w).relu())


def test_bounded_dynamic_rows_get_triton(triton_wins):
    x, *weights = mlp_inputs(200)
    torch._dynamo.mark_dynamic(x, 0, min=192, max=256)
    decisions = []
    compiled = torch.compile(mlp, backend="tilerank", options={"on_report": decisions.extend})
    assert_close(compiled(x, *weights), mlp(x, *weights))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x := rand(255, 512), *weights), mlp(x, *weights))
    assert any(isinstance(d.chosen, Config) for d in decisions)


def test_empty_and_data_dependent_sizes():
    def function(x, w, no_rows, b, no_depth, c):
        return x[x[:, 0] > 0] @ w, no_rows @ b, no_depth @ c

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        empty = [torch.zeros(shape, device="cuda") for shape in ((0, 16), (16, 24), (8, 0), (0, 24))]
        decisions, _ = check(function, rand(100, 256), rand(256, 256), *empty)
    assert not decisions


def test_largest_tf32_pick_launches(triton_wins):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    _, code = check(
        lambda a, b: a @ b.T, rand(4096, 4096, dtype=torch.float32), rand(4096, 4096, dtype=torch.float32), top_k=1
    )
    assert "tl.dot" in code


def test_a_kernel_that_does_not_fit_falls_back_to_cublas(monkeypatch, caplog):
    monkeypatch.setattr(policy, "trusted", lambda *_, **__: Config(128, 128, 256, 5, 8))
    inputs = mlp_inputs(512)
    assert_close(torch.compile(mlp, backend="tilerank")(*inputs), mlp(*inputs))
    assert "again with cuBLAS" in caplog.text
    caplog.clear()
