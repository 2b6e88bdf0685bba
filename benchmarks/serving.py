"""tilerank's server against NVIDIA Triton Inference Server, on the same cores and under the same generator.

    python -m venv .venv-peer && .venv-peer/bin/pip install nvidia-pytriton onnxruntime
    python benchmarks/serving.py .venv-peer

Each figure is the better of unary calls and streams and, for the peer, of dynamic batching on and off.
"""

import argparse
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import peer
from baseline import original_model
from servers import started

from tilerank.bench.load import Load, Workload, generate
from tilerank.bench.ranking_load import RankingLoad
from tilerank.cli.common import print_table
from tilerank.client.connection import Connection
from tilerank.core.catalog import embedded

LOADS = {
    "median ms, 1 client": Load(clients=1, batch=1),
    "problems/s, 16 clients, 1 a message": Load(clients=16, batch=1),
    "problems/s, 16 clients, 8 a message": Load(clients=16, batch=8),
}


def measure(address: str, workload: Callable[[bool], Workload], repeat: float, seconds: float) -> list[list[float]]:
    """For each load, its figure by unary calls and by streams."""
    figures = []
    for load in LOADS.values():
        runs = [dataclasses.replace(load, stream=stream, repeat=repeat, seconds=seconds) for stream in (False, True)]
        results = [generate(Connection(address), workload(run.stream), run).figures() for run in runs]
        if any(result["errors"] for result in results):
            raise RuntimeError(f"errors under load: {results}")
        figures.append([result["p50_ms" if load.clients == 1 else "problems_per_s"] for result in results])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_environment", type=Path)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    ours = embedded()["h100"]
    results: dict[str, list[list[float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        cases = [("6x256", original_model(Path(folder)), 0), ("our model", ours, 0), ("cache hits", ours, 1)]
        for name, model, repeat in cases:
            merged: list[list[float]] = [[] for _ in LOADS]
            for batching in (False, True):
                with peer.serving(
                    args.peer_environment.resolve(), model, cache=bool(repeat), batching=batching
                ) as address:
                    found = measure(address, functools.partial(peer.PeerLoad, model), repeat, args.seconds)
                merged = [a + b for a, b in zip(merged, found, strict=True)]
            results[f"peer, {name}"] = merged
            if model == ours:
                with started("--workers", str(len(os.sched_getaffinity(0)))) as (address, _):
                    results[f"tilerank, {name}"] = measure(
                        address, lambda _: RankingLoad("h100", ()), repeat, args.seconds
                    )
    rows = ((name, min(latency), *(round(max(rate)) for rate in rates)) for name, (latency, *rates) in results.items())
    print_table(("", *LOADS), rows)
    print("\nevery run, unary then stream:", *(f"{name}: {figures}" for name, figures in results.items()), sep="\n")


if __name__ == "__main__":
    main()
