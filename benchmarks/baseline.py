"""The original 6x256 network as a model file. Its speed does not depend on its weights, so they are random."""

from pathlib import Path

import torch

from tilerank.core.gpus import KNOWN_GPUS
from tilerank.exporter import export, original


def original_model(folder: Path) -> Path:
    torch.manual_seed(0)
    torch.save(original.Original().state_dict(), folder / "original.pt")
    export.write(*original.from_checkpoint(folder / "original.pt", KNOWN_GPUS["h100"]), folder / "original.onnx")
    return folder / "original.onnx"
