"""Turns the original network's checkpoint into a model file, or a model into an AOTInductor package.

examples:
  tilerank export checkpoint.pt --output original.onnx
  tilerank export h100 --format pt2 --output h100.pt2
"""

import argparse
from pathlib import Path

from tilerank.core.catalog import resolve
from tilerank.core.errors import InvalidInput
from tilerank.core.files import check_writable
from tilerank.core.gpus import known_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT", help="the original network's weights, a model file, or an embedded model's GPU")
    add("--output", required=True, type=Path, metavar="FILE")
    add("--format", choices=("onnx", "pt2"), help="default: by the output's suffix")
    add("--gpu", default="h100", help="the GPU that a checkpoint was trained for (default %(default)s)")


def run(args: argparse.Namespace) -> None:
    from torch import nn

    from tilerank.exporter import export, original, weights
    from tilerank.exporter.network import Served

    check_writable(args.output)
    source, network = resolve(args.source), None
    if source.suffix.lower() == ".onnx":
        network, model = weights.read_network(source)
        served: nn.Module = Served(network)
        info = model.info
    else:
        served, info = original.from_checkpoint(source, known_gpu(args.gpu))
    if args.format == "pt2" or (not args.format and args.output.suffix == ".pt2"):
        if args.output.suffix != ".pt2":
            raise InvalidInput("AOTInductor needs the output's name to end in .pt2")
        export.write_package(served, info, args.output)
    else:
        export.write(served, info, args.output, network)
    print(f"wrote {args.output}")
