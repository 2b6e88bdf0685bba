import dataclasses
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from tilerank.cli import main
from tilerank.client import InvalidInput, ModelError, NotCovered, Problem, Ranker
from tilerank.core.catalog import Catalog, embedded
from tilerank.core.gpus import KNOWN_GPUS
from tilerank.core.model import Model
from tilerank.exporter import evaluation, original, recipe, timings
from tilerank.exporter.timings import Timings

VALIDATION = "data/h100/validation.parquet"


@pytest.fixture(scope="module")
def some():
    frame = timings.read(["data/h100/train.parquet"]).frame
    return Timings(frame[(frame.dtype == "bf16") & (frame.k == 1024)].reset_index(drop=True), KNOWN_GPUS["h100"])


@pytest.fixture(scope="module")
def files(some, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    timings.write(some, folder / "timings.parquet")
    assert main(f"train {folder}/timings.parquet --steps 300 --output {folder}/small.onnx".split()) == 0
    return folder


def test_the_shipped_model_meets_its_targets():
    slow = evaluation.slowdowns(Catalog()("h100"), timings.read([VALIDATION]))
    regret = evaluation.summary(slow, ["dtype", "epilogue"])["regret@1"]
    assert (regret["bf16"] <= 1.8).all()
    assert (regret["tf32"] <= 4.5).all()


def test_an_epilogue_that_was_never_timed_in_this_layout_is_not_taken_to_be_free():
    bare = Problem(512, 3072, 768, "tf32", "nn")
    for config, ms in Ranker().rank(dataclasses.replace(bare, epilogue="gelu"), 3).choices:
        assert ms > dict(Ranker().rank(bare, 1400).choices)[config]


def test_the_shipped_model_names_no_path():
    assert b".py" not in embedded()["h100"].read_bytes()


def test_regret_on_a_problem_worked_by_hand():
    problem = Problem(64, 4096, 4096, epilogue="gelu")
    choices = Ranker().rank(problem, 4).choices
    assert choices[0].config
    first, second, _untimed, fourth = (config for config, _ in choices if config)
    rows = [
        {**dataclasses.asdict(problem), **c._asdict(), "ms": ms, "cublas_ms": 0.5}
        for c, ms in ((first, 1.5), (second, 1.2), (fourth, 1.0))
    ]
    slow = evaluation.slowdowns(Catalog()("h100"), Timings(timings.checked(pd.DataFrame(rows))))
    assert slow.loc[0, ["regret@1", "regret@3", "regret@5", "decision"]].tolist() == pytest.approx([1.5, 1.2, 1.0, 3.0])


def test_a_short_training_learns_and_covers_only_what_it_saw(files, some):
    model = Model(files / "small.onnx")
    assert evaluation.overall(evaluation.slowdowns(model, some)) < 12
    with pytest.raises(NotCovered, match="not mm in tf32"):
        Ranker(model=model.path).rank(Problem(64, 64, 64, "tf32"))


def test_training_is_seeded(files):
    main(f"train {files}/timings.parquet --steps 300 --output {files}/again.onnx".split())
    assert Model(files / "again.onnx").digest == Model(files / "small.onnx").digest


def test_sparse_timings_are_scored_among_the_configs_that_were_timed():
    sparse = timings.read([VALIDATION.replace("validation", "collected_transposed")])
    assert evaluation.default_candidates(sparse) == "timed"
    assert evaluation.default_candidates(timings.read([VALIDATION])) == "exhaustive"
    slow = evaluation.slowdowns(Catalog()("h100"), sparse, "timed")
    assert not slow.untimed.any()
    assert evaluation.overall(slow) < 5


def test_evaluate_fails_when_the_new_model_is_worse(files, capsys):
    bf16 = timings.read([VALIDATION], "h100")
    timings.write(dataclasses.replace(bf16, frame=bf16.frame.query("dtype == 'bf16'")), scored := files / "v.parquet")
    assert main(f"evaluate {scored} --model {files}/small.onnx --against h100 --plot {files}/p.png".split()) == 1
    capsys.readouterr()
    assert main(f"evaluate {scored} --against {files}/small.onnx --json".split()) == 0
    assert sum(row["problems"] for row in json.loads(capsys.readouterr().out)["by layout"]) == 336
    assert (files / "p.png").exists()


def test_fine_tuning_fits_another_gpu(some, tmp_path):
    faster = some.frame.assign(ms=some.frame.ms * 0.7, cublas_ms=some.frame.cublas_ms * 0.7)
    timings.write(Timings(faster, KNOWN_GPUS["h200"]), tmp_path / "t.parquet")
    assert main(f"train {tmp_path}/t.parquet --from h100 --steps 400 --output {tmp_path}/m.onnx".split()) == 0
    ranker = Ranker(model=tmp_path / "m.onnx")
    before, after = (
        ranker.rank(Problem(2048, 2048, 1024, gpu=gpu)).choices[0].predicted_ms for gpu in ("h100", "h200")
    )
    assert after / before == pytest.approx(0.7, abs=0.08)


def test_no_excluded_or_held_out_shape_is_trained_on(some, tmp_path):
    timings.write(
        dataclasses.replace(some, frame=some.frame[some.frame.m > 1000].assign(layout="tt")), tmp_path / "x.parquet"
    )
    kept, held = recipe.split(some.frame, recipe.Recipe([], tmp_path, exclude=tmp_path / "x.parquet", holdout=0.3))
    assert max(kept.m.max(), held.m.max()) <= 1000
    assert len(held) > 0
    assert kept[["m", "n", "k"]].drop_duplicates().merge(held[["m", "n", "k"]].drop_duplicates()).empty


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.assign(ms=f.ms.mask(f.index == 2)), "row 3: ms must be a time above zero"),
        (lambda f: f.assign(cublas_ms=-1.0), "cublas_ms must be"),
        (lambda f: f.assign(m=0), "m must be a whole number"),
        (lambda f: f.assign(block_k=24), "block_k must be a power of two"),
        (lambda f: f.assign(dtype="int3"), "dtype must be one of"),
        (lambda f: f.drop(columns="num_warps"), "missing column num_warps"),
        (lambda f: f[:0], "no rows"),
    ],
)
def test_bad_timings_name_the_file_and_the_cause(some, tmp_path, change, cause):
    change(some.frame[:50]).to_parquet(tmp_path / "bad.parquet")
    with pytest.raises(InvalidInput, match=rf"bad\.parquet.*{cause}"):
        timings.read([tmp_path / "bad.parquet"])


def test_cut_files_and_mixed_gpus_are_refused(some, files, tmp_path):
    (tmp_path / "cut.parquet").write_bytes((files / "timings.parquet").read_bytes()[:-100])
    with pytest.raises(InvalidInput, match=r"cut\.parquet.*cut short"):
        timings.read([tmp_path / "cut.parquet"])
    timings.write(Timings(some.frame[:9], KNOWN_GPUS["h200"]), tmp_path / "h200.parquet")
    with pytest.raises(InvalidInput, match=r"mixed GPUs: .*h200\.parquet"):
        timings.read([files / "timings.parquet", tmp_path / "h200.parquet"])


def test_the_original_csv_trains_the_original_architecture(some, tmp_path):
    lines = [
        "M;K;N;BLOCK_M;BLOCK_K;BLOCK_N;NUM_STAGES;NUM_WARPS;GROUP_M;do_bench_time",
        "-" * 30,
        "aten.mm.default;8;1024;8",
        "Old Configs",
    ]
    columns = ["m", "k", "n", "block_m", "block_k", "block_n", "num_stages", "num_warps", "group_m", "ms"]
    lines += some.frame[::40].to_csv(sep=";", decimal=",", columns=columns, header=False, index=False).splitlines()
    (path := tmp_path / "aten.mm.default_torch.float16_benchmark_results.csv").write_text(
        "\r\n".join([*lines, "New Configs"])
    )
    np.testing.assert_allclose(timings.read([path]).frame.ms, some.frame.ms[::40], rtol=1e-6)
    assert main(f"train {path} --gpu h100 --architecture original --steps 150 --output {tmp_path}/o.onnx".split()) == 0
    small, large = (Ranker(model=tmp_path / "o.onnx").rank(Problem(m, m, 1024, "fp16"), 1) for m in (64, 8192))
    assert 5 * small.choices[0].predicted_ms < large.choices[0].predicted_ms
    assert large.choices[1].config is None


def test_an_original_checkpoint_predicts_as_its_formula_says(tmp_path):
    torch.manual_seed(0)
    network = original.Original()
    network.linear_relu_stack(torch.randn(64, 12))  # Gives the batch norms statistics.
    torch.save(
        {"model_state_dict": network.state_dict(), "hidden_layer_widths": [256] * 6, "kernel_overhead": 0.00541},
        tmp_path / "c.pt",
    )
    assert main(f"export {tmp_path}/c.pt --output {tmp_path}/o.onnx".split()) == 0
    m, n, k = 4096, 1024, 512
    ranking = Ranker(model=tmp_path / "o.onnx").rank(Problem(m, n, k), 9, [(128, 64, 32, 3, 4), (256, 128, 256, 5, 8)])
    gigabytes, gigaflop = (m * k + k * n + m * n) * 2 / 1e9, 2 * m * n * k / 1e9
    x = torch.tensor([[16, m, n, k, gigabytes, gigaflop, gigaflop / gigabytes, 32, 128, 64, 3, 4]]).log()
    wanted = (
        network.eval().linear_relu_stack((x - torch.tensor(original._MEAN)) / torch.tensor(original._STD)).exp()
        + 0.00541
    )
    assert len(ranking.choices) == 2
    assert ranking.choices[0].predicted_ms == pytest.approx(wanted.item(), rel=1e-4)


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "c.pt").write_bytes(pickle.dumps(Touch(), 2))
    with pytest.raises(ModelError, match="not safe"):
        original.from_checkpoint(tmp_path / "c.pt", KNOWN_GPUS["h100"])
    assert not (tmp_path / "ran").exists()


def test_an_aot_inductor_package_agrees_with_the_model_file(tmp_path):
    from tilerank.exporter.export import example_inputs

    assert main(f"export h100 --output {tmp_path}/m.pt2".split()) == 0
    model = Catalog()("h100")
    inputs = example_inputs(model.info, 3)
    for got, wanted in zip(
        torch._inductor.aoti_load_package(str(tmp_path / "m.pt2"))(*inputs),
        model.predict(*(x.numpy() for x in inputs)),
        strict=True,
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-3)
