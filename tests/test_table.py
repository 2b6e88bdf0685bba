import json
import math
import multiprocessing
import os
import signal
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilerank.cli import main
from tilerank.client import Config, InvalidInput, Problem, Ranker
from tilerank.core import foreign_tables, table_file
from tilerank.core.table import ANY, Entry, Key, Table

PROBLEM = Problem(512, 256, 128)
ODD, TOO_LARGE = Config(32, 16, 16, 7, 2, 4), Config(256, 128, 256, 5, 8)


def original(version=1, dtype="bfloat16"):
    problem = {
        "B": 1,
        "M": 512,
        "N": 256,
        "K": 128,
        "M_dtype": dtype,
        "K_dtype": dtype,
        "out_dtype": dtype,
        "version": 1,
    }
    config = {"name": "c", "grid": 1, **ODD._asdict(), "version": 1}
    solution = {json.dumps(problem): {"name": "mm", "config": [json.dumps(config)], "version": 1}}
    operation = {"mm": {"name": "mm", "solution": solution, "version": version}}
    return {"hardware": {"NVIDIA H100 80GB HBM3": {"operation": operation, "version": 1}}, "version": 1}


@pytest.fixture
def path(tmp_path):
    table_file.save(Table({Key.of(PROBLEM): [Entry(TOO_LARGE, 0.1), Entry(ODD, 0.5)]}), tmp_path / "table.json")
    return tmp_path / "table.json"


def test_the_table_wins_locally_and_on_a_server_and_what_cannot_launch_is_skipped(path, start_server):
    with Ranker(start_server("--table", path).address, timeout_s=5) as remote:
        for ranker in (Ranker(table=path), remote):
            hit, miss = ranker.rank_many([PROBLEM, Problem(8, 8, 8)], 3)
            assert (hit.source, hit.choices[0], len(hit.choices)) == ("table", (ODD, 0.5), 4)
            assert TOO_LARGE not in dict(hit.choices)
            assert miss.source == ("server" if ranker is remote else "local")


def test_a_callers_list_filters_the_table(path):
    assert Ranker(table=path).rank(PROBLEM, configs=[(64, 64, 64, 3, 4)]).source == "local"


def test_a_hit_needs_no_model():
    table = Table({Key.of(PROBLEM)._replace(gpu="a10"): [Entry(ODD, None)]})
    ((config, ms),) = Ranker(table=table).rank(Problem(512, 256, 128, gpu="a10")).choices
    assert (config, math.isnan(ms)) == (ODD, True)


def test_the_original_format_matches_any_layout_and_gets_predicted_times(tmp_path):
    (path := tmp_path / "original.json").write_text(json.dumps(original()), encoding="utf-8-sig")
    problem = Problem(512, 256, 128, layout="tn", epilogue="gelu")
    assert Ranker(table=path).rank(problem).choices[0] in Ranker().rank(problem, configs=[ODD]).choices
    assert Ranker(table=path).rank(problem).choices[0].config == ODD
    with pytest.raises(InvalidInput, match="convert"):
        table_file.record(path, Table())


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "7",
        '{"tilerank_table": 2}',
        '{"tilerank_table": 1}',
        '{"a": 1}',
        json.dumps(original(version=2)),
        "[" * 99_999,
    ],
    ids=range(8),
)
def test_a_broken_or_newer_table_is_an_error_that_names_the_file(tmp_path, text):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(InvalidInput, match=r"bad\.json"):
        Ranker(table=path)


keys = st.builds(
    Key,
    *[st.integers(1, 9)] * 3,
    st.just(1),
    st.sampled_from(["mm", "addmm"]),
    st.just("bf16"),
    st.sampled_from(["nt", ANY]),
    st.just(ANY),
    st.just("h100"),
)
entries = st.builds(Entry, st.sampled_from([None, ODD, TOO_LARGE]), st.none() | st.floats(0.001, 9), st.integers(1, 4))


@given(st.dictionaries(keys, st.lists(entries, max_size=3), max_size=4))
def test_tables_survive_saving(tmp_path_factory, content):
    table_file.save(Table(content), path := tmp_path_factory.getbasetemp() / "round_trip.json")
    assert table_file.load(path).entries == Table(content).entries


def _record(job):
    path, m, die = job
    with mock.patch("os.fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL) if die else None):
        table_file.record(path, Table({Key.of(Problem(m, 8, 8)): [Entry(None, 1.0)]}))


def test_many_processes_record_at_once_and_a_kill_loses_nothing(path):
    context = multiprocessing.get_context("spawn")
    with context.Pool(4) as pool:
        pool.map(_record, [(path, m, False) for m in range(1, 41)], 1)
    (killed := context.Process(target=_record, args=[(path, 99, True)])).start()
    killed.join()
    _record((path, 41, False))
    assert killed.exitcode == -signal.SIGKILL
    assert {key.m for key in table_file.load(path).entries} == {*range(1, 42), 512}


def test_build_filter_merge_and_show(tmp_path, path, capsys):
    built, part = tmp_path / "built.json", tmp_path / "part.json"
    assert main(f"table build data/h100/validation.parquet --gpu h100 --top-k 1 --output {built}".split()) == 0
    assert main(f"table filter {built} --dtype tf32 --layout TN --output {part}".split()) == 0
    assert main(f"table merge {part} {path} --output {part}".split()) == 0
    assert (len(table_file.load(built).entries), len(table_file.load(part).entries)) == (429, 28)
    capsys.readouterr()
    main(f"table show {built} --m 257 --n 1280 --k 1280 --dtype bf16 --layout nt --epilogue none".split())
    _, first, second = capsys.readouterr().out.splitlines()
    assert (first.split()[-2:], second.split()[-1]) == (["cuBLAS", "0.00870"], "0.00917")


@pytest.mark.parametrize("op", ["mm", "addmm", "bmm"])
def test_stock_inductor_takes_the_kernel_from_a_converted_table(op, monkeypatch):
    import fake_gpu
    import torch
    from torch._inductor import config
    from torch._inductor.lookup_table.choices import LookupTableChoices
    from torch._inductor.virtualized import V

    batch = (4,) if op == "bmm" else ()
    problem = Problem(512, 256, 128, layout="nn", op=op, batch=math.prod(batch))
    converted = json.loads(json.dumps(foreign_tables.to_inductor(Table({Key.of(problem): [Entry(ODD, 1.0)]}))))
    assert Table(foreign_tables.parse(converted)).find(problem) == (Entry(ODD, None),)

    monkeypatch.setattr(
        LookupTableChoices, "_get_lookup_table", lambda _: config.lookup_table.table
    )  # It looks for a GPU.
    shapes = [*([(256,)] if op == "addmm" else []), (*batch, 512, 128), (*batch, 128, 256)]
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "lookup_table.table": converted}
    with V.set_choices_handler(LookupTableChoices()):
        code = fake_gpu.lower(lambda *inputs: [getattr(torch, op)(*inputs)], *shapes, **options)
    assert code.tiles() == [ODD[:5]]
