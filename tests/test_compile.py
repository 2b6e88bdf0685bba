"""The three ways to turn the plugin on, and Inductor's caches, through real `torch.compile` calls on the CPU."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from servers import model_variant
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from tilerank.client import InvalidInput, Problem, enable, plugin
from tilerank.client.inductor import schedule
from tilerank.client.session import Session
from tilerank.client.settings import Settings

X = torch.randn(8, 8)
REACHED = "only GEMMs on NVIDIA GPUs are ranked"


@pytest.fixture(autouse=True)
def cold():
    with fresh_cache():
        yield


def square(x):
    return x @ x


def hits_the_cache(**arguments):
    torch._dynamo.reset()
    counters.clear()
    torch.testing.assert_close(torch.compile(square, **arguments)(X), square(X))
    return bool(counters["inductor"]["fxgraph_cache_hit"])


def through_the_backend(**options):
    return hits_the_cache(backend="tilerank", options=options)


def test_model_and_top_k_are_in_the_cache_key_and_a_models_path_is_not(tmp_path):
    a, b = model_variant(tmp_path / "a.onnx"), model_variant(tmp_path / "b.onnx")
    misses = [
        through_the_backend(model=a),
        through_the_backend(model=b),
        through_the_backend(model=a, top_k=3),
        hits_the_cache(),
    ]
    assert misses == [False] * 4
    assert through_the_backend(model=a.rename(tmp_path / "moved.onnx"))


def test_the_servers_model_is_in_the_cache_key(start_server, server, tmp_path):
    other = start_server("--model", model_variant(tmp_path / "other.onnx"))
    assert [through_the_backend(), through_the_backend(server=server.address)] == [False, True]
    assert not through_the_backend(server=other.address)


def test_picks_from_another_model_than_the_keys_are_not_cached(start_server, tmp_path, monkeypatch):
    server = start_server("--model", model_variant(tmp_path / "other.onnx"))
    session = Session(Settings.of(server=server.address))
    session.rank([Problem(64, 64, 64)], 1, None)
    assert not session.strayed
    server.kill()
    session.rank([Problem(64, 64, 64)], 1, None)
    assert session.strayed

    monkeypatch.setattr(
        schedule, "choose_kernels", lambda handler, nodes: setattr(handler.session, "strayed", True) or nodes
    )
    assert [through_the_backend(), through_the_backend()] == [False, False]


def test_enable_reaches_a_thread_that_compiled_before_and_ends_with_its_block(caplog):
    compiled_once, enabled = threading.Event(), threading.Event()

    def compile_twice():
        hits_the_cache()
        compiled_once.set()
        enabled.wait()
        hits_the_cache()

    (thread := threading.Thread(target=compile_twice)).start()
    compiled_once.wait()
    assert REACHED not in caplog.text
    with enable():
        enabled.set()
        thread.join()
    assert REACHED in caplog.text
    assert hits_the_cache()


def test_a_failure_with_our_kernels_is_compiled_again_without_them(monkeypatch, caplog):
    def fail(handler, _):
        handler.swapped = True
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(schedule, "choose_kernels", fail)
    assert not through_the_backend()
    assert "again with cuBLAS" in caplog.text


def test_a_missing_model_does_not_break_a_compile_but_enable_says_so(tmp_path, caplog):
    through_the_backend(model=tmp_path / "none.onnx")
    assert "none.onnx" in caplog.text
    with pytest.raises(Exception, match=r"none\.onnx"):
        enable(model=tmp_path / "none.onnx")


def test_a_torch_without_our_hooks_gets_stock_behaviour_and_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tilerank.client.inductor.install", None)
    with plugin.enable():
        through_the_backend()
    assert len([record for record in caplog.records if "lacks a hook" in record.getMessage()]) == 1


@pytest.mark.parametrize("options", [{"top_k": 0}, {"topk": 1}, {"record": True}])
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidInput):
        enable(**options)


@pytest.mark.parametrize(
    ("variables", "backend", "message"),
    [
        ({}, "inductor", REACHED),
        ({}, "tilerank", REACHED),
        ({"TILERANK_TOP_K": "many"}, "inductor", "off, since top_k"),
    ],
)
def test_the_variable_turns_the_plugin_on(variables, backend, message):
    script = f"import torch; assert torch.compile(lambda x: x @ x, backend={backend!r})(torch.ones(4, 4)).sum() == 64"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TILERANK": "1"} | variables, capture_output=True, text=True
    )
    assert (result.returncode, message in result.stderr) == (0, True), result.stderr


def test_without_the_variable_importing_torch_loads_only_the_entry_point():
    script = "import sys, torch; print(*sorted(name for name in sys.modules if name.startswith('tilerank.')))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "tilerank.client",
        "tilerank.client.autoload",
    ]
