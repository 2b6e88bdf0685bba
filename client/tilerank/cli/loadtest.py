"""Measures a server with problems of 1,400 configs each, then checks its answers against local ranking.

examples:
  tilerank loadtest --server 127.0.0.1:50051 --clients 16 --seconds 10
  tilerank loadtest --server 127.0.0.1:50051 --rate 500 --stream --json --plot latency.png
"""

import argparse
import dataclasses
import json
from pathlib import Path

from tilerank.bench.load import Load
from tilerank.cli.common import number, print_table
from tilerank.client.connection import Connection
from tilerank.core.files import check_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--server", required=True, metavar="HOST:PORT", help="TLS and a token come from the TILERANK_ variables")
    add("--clients", type=number(int, 1, 4096), help="callers, each with its own connection (default %(default)s)")
    add("--seconds", type=number(float, 0.1, 3600), help="default %(default)s")
    add(
        "--rate",
        type=number(float, 0.1, 10**6),
        help="messages a second on a fixed schedule, in place of a closed loop",
    )
    add("--stream", action="store_true", help="send on open streams, in place of unary calls")
    add("--batch", type=number(int, 1, 1024), help="problems in a message (default %(default)s)")
    add("--repeat", type=number(float, 0, 1), help="the share of problems that repeat (default %(default)s)")
    add("--processes", type=number(int, 1, 256), help="generator processes (default %(default)s)")
    add("--gpu", default="h100", help="the GPU that the problems name (default %(default)s)")
    add("--model", metavar="FILE", help="the server's model, if it is not the embedded one")
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the latency percentiles")
    parser.set_defaults(**dataclasses.asdict(Load()))


def run(args: argparse.Namespace) -> int:
    from tilerank.bench import load, ranking_load

    if args.plot:
        from tilerank.bench import plots

        check_writable(args.plot)
    connection = Connection.to(args.server)
    workload = ranking_load.prepare(connection, args.gpu, args.model)
    outcome = load.generate(
        connection, workload, Load(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Load)})
    )
    figures = outcome.figures()
    if args.json:
        print(json.dumps(figures))
    else:
        print_table(("figure", "value"), figures.items())
    if args.plot:
        plots.latency(outcome.latencies_ms, args.plot)
    return int(bool(figures["errors"]))
