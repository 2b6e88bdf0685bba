"""Files that earlier releases wrote. `released/` holds them unchanged."""

import shutil

import numpy as np
import onnx
import pytest

from tilerank.bench import results
from tilerank.cli import main
from tilerank.client import ModelError, NotCovered, Problem, Ranker
from tilerank.core.model import Model
from tilerank.exporter import export, weights

MODEL = "tests/released/model-0.1.0.onnx"


def test_a_released_model_ranks_what_it_covers():
    ranker = Ranker("", MODEL)
    assert ranker.rank(Problem(512, 512, 512, "tf32", gpu="h200")).model == "26c2ab10099e32d4"
    with pytest.raises(NotCovered, match="not mm in int8"):
        ranker.rank(Problem(512, 512, 512, "int8", gpu="h200"))


def test_its_migrated_weights_predict_what_the_file_does(tmp_path):
    assert main(f"export {MODEL} --output {tmp_path}/again.onnx".split()) == 0
    old, new = Model(MODEL), Model(tmp_path / "again.onnx")
    inputs = [tensor.numpy() for tensor in export.example_inputs(old.info, 12)]
    for got, wanted in zip(new.predict(*inputs), old.predict(*inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3)


def test_it_can_be_taught_a_dtype_that_its_release_lacked(tmp_path):
    timings = "data/h100/collected_8_bit.parquet"
    assert main(f"train {timings} --from {MODEL} --steps 300 --holdout 0 --output {tmp_path}/m.onnx".split()) == 0
    ranker = Ranker("", tmp_path / "m.onnx")
    assert ranker.rank(Problem(2048, 2048, 1024, "int8", epilogue="relu")).choices[0].config


def test_compare_results_of_version_1_open_whole(tmp_path):
    shutil.copy("data/h100/suite.json", tmp_path / "results.json")
    assert [len(trials["stock"].run_ms) for trials in results.load(tmp_path).values()] == [15] * 8


def test_weights_from_a_later_release_still_rank_and_say_why_they_cannot_be_tuned(tmp_path):
    proto = onnx.load(MODEL)
    (entry,) = (entry for entry in proto.metadata_props if entry.key == "tilerank.weights")
    entry.key += ".99"
    onnx.save(proto, later := tmp_path / "later.onnx")
    assert Ranker("", later).rank(Problem(64, 64, 64, gpu="h200")).choices
    with pytest.raises(ModelError, match="version 99; upgrade"):
        weights.read_network(later)
