"""tilerank's server against NVIDIA Triton Inference Server, on the same cores and under the same generator.

    python -m venv .venv-peer && .venv-peer/bin/pip install nvidia-pytriton onnxruntime
    python benchmarks/serving.py .venv-peer

Uncached, the peer's figure is the better of dynamic batching on and off.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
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
    "ms": Load(clients=1, batch=1),
    "/s, 1 each": Load(clients=16, batch=1),
    "/s, 8 each": Load(clients=16, batch=8),
}
COLUMNS = list(itertools.product(LOADS, ("unary", "stream")))


class Repeated:
    """The peer caches whole messages, and can't take a miss on a stream. So unary calls warm up a few fixed ones."""

    def __init__(self, inner: Workload) -> None:
        self.inner, self.unary, self.streaming = inner, inner.unary, inner.streaming

    def request(self, numbers: Sequence[int]) -> bytes:
        return self.inner.request(self._fixed(numbers))

    def check(self, numbers: Sequence[int], reply: bytes) -> tuple[int, int]:
        return self.inner.check(self._fixed(numbers), reply)

    def _fixed(self, numbers: Sequence[int]) -> range:
        first = numbers[0] % 16 * len(numbers)
        return range(first, first + len(numbers))


def measure(address: str, workload: Callable[[bool], Workload], seconds: float, *, cached: bool) -> list[float]:
    figures = []
    for name, call in COLUMNS:
        load = dataclasses.replace(LOADS[name], stream=call == "stream", seconds=seconds)
        sent = Repeated(workload(load.stream)) if cached else workload(load.stream)
        result = generate(Connection(address), sent, load).figures()
        if result["errors"]:
            raise RuntimeError(f"errors under load: {result}")
        figures.append(result["p50_ms"] if name == "ms" else round(result["problems_per_s"]))
    return figures


def measure_peer(environment: Path, model: Path, seconds: float, *, cached: bool) -> list[float]:
    runs = []
    for batching in (False,) if cached else (False, True):
        with peer.serving(environment, model, cache=cached, batching=batching) as address:
            runs.append(measure(address, functools.partial(peer.PeerLoad, model), seconds, cached=cached))
    return [min(some) if name == "ms" else max(some) for (name, _), *some in zip(COLUMNS, *runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_environment", type=Path)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    ours, environment = embedded()["h100"], args.peer_environment.resolve()
    with tempfile.TemporaryDirectory() as folder:
        rows = [("peer, 6x256", *measure_peer(environment, original_model(Path(folder)), args.seconds, cached=False))]
    for name, cached in (("our model", False), ("cache hits", True)):
        rows.append((f"peer, {name}", *measure_peer(environment, ours, args.seconds, cached=cached)))
        with started("--workers", str(len(os.sched_getaffinity(0)))) as (address, _):
            figures = measure(address, lambda _: RankingLoad("h100", ()), args.seconds, cached=cached)
        rows.append((f"tilerank, {name}", *figures))
    print("median ms with 1 client, then problems a second with 16 clients, by problems in a message")
    print_table(("", *(f"{call} {name}" for name, call in COLUMNS)), rows)


if __name__ == "__main__":
    main()
