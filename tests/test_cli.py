import csv
import json
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import tampering

from tilerank.cli import COMMANDS, main
from tilerank.client import InvalidInput, Problem
from tilerank.core import sheets

PROBLEMS = [Problem(512, 3072, 1024), Problem(8, 64, 4096, "fp16")]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return run


def test_rank_prints_a_table_or_json(cli):
    status, table, _ = cli("rank 512 3072 1024 --top-k 2 --epilogue GELU --dtype bfloat16")
    document = json.loads(cli("rank 512 3072 1024 --top-k 2 --epilogue gelu --json")[1])
    assert (status, len(table.splitlines()), document["source"]) == (0, 5, "local")
    best = next(choice["config"] for choice in document["choices"] if choice["config"])
    assert f"{best['block_m']}x{best['block_n']}x{best['block_k']} stages={best['num_stages']}" in table


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,dtype\n512,3072,1024,bf16\n8,64,4096,fp16\n",
        "\ufeffM;K;N;DType\r\n512;1024;3072;torch.bfloat16\r\n;;;\r\n8;4096;64;Float16\r\n",
        'Our shapes, 2027\n\n"m", "n", "k", name, dtype\n512.0, 3.072E+03, 1024, "up, proj",\n\n8, 64, 4096, x, half,,',
        "sep=\t\n# m\tn\tk\tdtype\r512\t3072\t1024\r# a note\rm\tn\tk\tdtype\r8\t64\t4096\tfp16",
    ],
)
def test_problem_files_read_the_same_however_they_were_saved(tmp_path, text):
    (path := tmp_path / "problems.csv").write_bytes(text.encode())
    assert sheets.read_problems(path) == PROBLEMS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n\n1,2\n", "no header line"),
        ("m,n,k\n", "no problems"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: the column m appears twice"),
        ("m;n;k\n1;2;3\n\n4.096;2;3\n", "line 4: m must be a whole number in plain digits, not '4.096'"),
        ("m,n,k\n4,096,2,3\n", "line 2: more cells"),
        ("m,n,k\n#REF!,2,3\n", "line 2: m must be"),
        ("m,n,k\n4.10E+03,2,3\n", "line 2: m must be"),
        ("m,n,k,Data Type\n1,2,3,fp16\n", "meant to be dtype"),
        ("m,n,k\n1,,3\n", "line 2: n is empty"),
        ("m,n,k,dtype\n1,2,3,int3\n", "line 2: dtype must be one of"),
    ],
)
def test_an_unclear_file_is_refused_and_the_old_output_stays(cli, tmp_path, text, message):
    (tmp_path / "in.csv").write_text(text)
    (tmp_path / "out.csv").write_text("earlier")
    status, _, error = cli("rank --problems in.csv --output out.csv")
    assert (status, "in.csv" in error, message in error) == (2, True, True), error
    assert (tmp_path / "out.csv").read_text() == "earlier"


@given(st.text('mnk,;"\n\r\t 018.-\0', max_size=40))
def test_any_text_is_problems_or_a_clear_error(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "fuzz.csv").write_text("m,n,k\n" + text)
    try:
        assert sheets.read_problems(path)
    except InvalidInput as error:
        assert "fuzz.csv" in str(error)


def test_a_failure_halfway_leaves_the_old_output(cli, tmp_path):
    (tmp_path / "in.csv").write_text("m,n,k,gpu\n" + "8,8,8,h100\n" * 6000 + "8,8,8,a10\n")
    (tmp_path / "out.csv").write_text("earlier")
    assert cli("rank --problems in.csv --output out.csv")[0] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_csv_and_parquet_give_the_same_rows(cli, tmp_path):
    pd.DataFrame({"M": [512, 8], "n": [3072.0, 64.0], "k": [1024, 4096], "dtype": [None, "float16"]}).to_parquet(
        "in.parquet"
    )
    for suffix in ("csv", "parquet"):
        assert cli(f"rank --problems in.parquet --top-k 2 --output out.{suffix}")[0] == 0
    rows = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(rows, pd.read_parquet("out.parquet"))
    assert (list(rows["rank"]), list(rows["dtype"].unique())) == ([1, 2, 3] * 2, ["bf16", "fp16"])
    assert (rows.block_m == 0).sum() == 2


@pytest.mark.parametrize(
    "line",
    [
        "rank 0 8 8",
        "rank 8 8",
        "rank 8 8 x",
        "rank 8 8 8 --layout zz",
        "rank --problems none.csv",
        "rank 8 8 8 --output no/such.csv",
        "evaluate none.parquet",
        "table show none.json",
        "compare nothing --output r",
    ],
)
def test_a_users_mistake_is_one_line_and_status_2(cli, line):
    status, out, error = cli(line)
    assert (status, out, len(error.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"tilerank {command}" in capsys.readouterr().out.partition("example")[2]


def test_rank_and_the_server_import_neither_torch_nor_pandas():
    script = "import sys, tilerank.server.supervisor; from tilerank.cli import main; main(['rank', '8', '8', '8']); "
    subprocess.run([sys.executable, "-c", script + "assert not {'torch', 'pandas'} & set(sys.modules)"], check=True)


@pytest.mark.parametrize(
    "options", ["", "--stream --repeat 0.5 --processes 2", "--rate 100 --batch 1 --plot latency.png"]
)
def test_loadtest_checks_answers(cli, server, tmp_path, options):
    status, out, _ = cli(f"loadtest --server {server.address} --clients 2 --seconds 0.3 --json {options}")
    figures = json.loads(out)
    assert (status, figures["errors"]) == (0, 0)
    assert min(figures["problems_per_s"], figures["checked_answers"], figures["p99_ms"] - figures["p50_ms"]) > 0
    assert (tmp_path / "latency.png").exists() == ("plot" in options)


def test_loadtest_counts_wrong_answers(cli, server):
    def slower(response):
        for choice in response.rankings[0].choices:
            choice.predicted_ms *= 1.1

    with tampering(server.address, slower) as address:
        status, out, _ = cli(f"loadtest --server {address} --clients 1 --batch 2 --seconds 0.2 --json")
    figures = json.loads(out)
    assert (status, 2 * figures["wrong_answers"]) == (1, figures["checked_answers"])


def test_doctor_says_what_is_missing(cli, server, monkeypatch):
    monkeypatch.setenv("TILERANK_SERVER", server.address)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(
        "importlib.metadata.packages_distributions", lambda: {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"]}
    )
    status, out, _ = cli("doctor")
    assert status == 1
    assert all(
        text in out for text in ("uninstall both", "sees no NVIDIA GPU", "ok    server: answers", "will not be ranked")
    )


def test_compare_takes_an_output_of_zeros_and_notices_nan():
    import torch

    from tilerank.bench.trial import distance

    zeros, ones = torch.zeros(4), torch.ones(4)
    assert [distance([got], [wanted]) for got, wanted in ((zeros, zeros), (ones, zeros), (zeros, ones))] == [0, 2, 1]
    assert not distance([ones * torch.nan], [ones]) <= 1


def test_compare_resumes_and_reports(cli, tmp_path):
    from tilerank.bench import results
    from tilerank.bench.results import Trial

    (tmp_path / "shapes.csv").write_text("m,n,k,layout\n64,32,16,nn\n")
    shape = ["mm", "bf16", 64, 16, 32]
    trials = {
        "stock": Trial(20.0, [2.0, 2.0, 2.0], problem=shape, choices=[[64, 32, 16, 2, 4, 8, 2.5]]),
        "tilerank": Trial(2.0, [1.0, 1.0, 1.0], problem=shape, choices=[[32, 32, 16, 3, 2, 8, 0.0]]),
    }
    results.save({"mm 64x32x16 bf16 nn": trials, "=cmd.py:f": {"plain": Trial(failure="no")}}, tmp_path)
    _, out, _ = cli("compare --shapes shapes.csv --modes stock tilerank --output .")
    assert "tilerank over stock, 1 cases: compile time x0.100, run time x0.500" in out
    assert list(csv.reader((tmp_path / "results.csv").read_text().splitlines()))[-1][0] == "'=cmd.py:f"
    assert (tmp_path / "aten.mm.default_torch.bfloat16_comparison.csv").read_text().splitlines()[
        1
    ] == "64,16,32,2.0,1.0"

    from tilerank.exporter import timings

    written = timings.read([tmp_path / "aten.mm.default_torch.bfloat16_benchmark_results.csv"]).frame
    assert written[["m", "n", "k", "block_m", "block_n", "block_k", "ms"]].values.tolist() == [
        [64, 32, 16, 64, 32, 16, 2.5],
        [64, 32, 16, 32, 32, 16, 1.0],
    ]
