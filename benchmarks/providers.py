"""The CPU and CUDA providers under rising load. Answers are checked against local ranking on the CPU.

python benchmarks/providers.py        # needs a GPU and tilerank[gpu]
"""

import sys

from servers import started

from tilerank.bench.load import Load, generate
from tilerank.bench.ranking_load import RankingLoad
from tilerank.client.connection import Connection

# By the server's workers: clients, problems a message, generator processes.
LOADS = {1: [(1, 1, 1), (4, 8, 1), (16, 8, 1), (16, 64, 1)], 4: [(48, 64, 3)]}


def main() -> None:
    print("workers provider clients batch problems_per_s p50_ms checked errors")
    for workers, loads in LOADS.items():
        for provider in sys.argv[1:] or ("cuda", "cpu"):
            with started("--provider", provider, "--workers", str(workers)) as (address, _):
                for clients, batch, processes in loads:
                    load = Load(clients, seconds=1.5, stream=True, batch=batch, processes=processes)
                    figures = generate(Connection(address), RankingLoad("h100", ()), load).figures()
                    shown = (figures[name] for name in ("problems_per_s", "p50_ms", "checked_answers", "errors"))
                    print(workers, provider, clients, batch, *shown, flush=True)


if __name__ == "__main__":
    main()
