"""A network's weights inside its model file, which `train --from` carries on from."""

import base64
import io
import os
import re

import numpy as np
import onnx
import torch

from tilerank.core.errors import ModelError
from tilerank.core.model import Model
from tilerank.exporter.network import Network

# The version is in the entry's name and not the file's, so a release that can't fine-tune a model still ranks with it.
FORMAT_VERSION = 2
_KEY = "tilerank.weights"

Arrays = dict[str, np.ndarray]


def as_metadata(network: Network) -> dict[str, str]:
    packed = io.BytesIO()
    np.savez_compressed(packed, **{name: value.numpy() for name, value in network.state_dict().items()})
    return {f"{_KEY}.{FORMAT_VERSION}": base64.b64encode(packed.getvalue()).decode()}


def read_network(path: str | os.PathLike[str]) -> tuple[Network, Model]:
    model = Model(path)
    stored = {
        int(named[1] or 1): entry.value
        for entry in onnx.load(path, load_external_data=False).metadata_props
        if (named := re.fullmatch(rf"{_KEY}(?:\.(\d+))?", entry.key))
    }
    if not stored:
        raise ModelError(f"{path} can't be fine-tuned: only the default architecture keeps its weights")
    if (version := max(stored)) > FORMAT_VERSION:
        raise ModelError(f"{path} can't be fine-tuned: its weights are of version {version}; upgrade tilerank")
    arrays = dict(np.load(io.BytesIO(base64.b64decode(stored[version]))))
    if version == 1:
        arrays = _with_8_bit_dtypes(arrays)
    network = Network(model.info.gpu)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return network, model


def _with_8_bit_dtypes(old: Arrays) -> Arrays:
    """Version 2 has three more dtypes. Their flags go before the layout's two, with weights of zero."""
    flags = [len(old["gemm_scale.mean"]) - 2] * 3
    first_layers = ("problem_tower.0.weight", "problem_input.weight", "cublas_gemm.weights.0")
    return {
        **old,
        **{name: np.insert(old[name], flags, 0, axis=1) for name in first_layers},
        "gemm_scale.mean": np.insert(old["gemm_scale.mean"], flags, 0),
        "gemm_scale.scale": np.insert(old["gemm_scale.scale"], flags, old["gemm_scale.scale"].max()),
        "measured": np.pad(old["measured"], ((0, 0), (0, 3))),
    }
