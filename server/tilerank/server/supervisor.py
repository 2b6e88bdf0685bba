"""Starts the service: in this process, or in several that share one port."""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import prometheus_client
from prometheus_client import multiprocess

from tilerank.core.errors import TilerankError
from tilerank.core.processes import exit_with_parent
from tilerank.proto.transport import split_address
from tilerank.server import telemetry, worker
from tilerank.server.options import Options


def serve(options: Options) -> None:
    """Returns after SIGTERM or SIGINT, once the calls under way are answered."""
    telemetry.log_as_json()
    health = _free(options.health_listen) if options.health_listen else None
    options = dataclasses.replace(options, listen=_free(options.listen), health_listen=health)
    with _metrics(options) as metrics:

        def ready(described: dict[str, object]) -> None:
            addresses = {"address": options.listen, "health": health, "metrics": metrics}
            telemetry.event("serving", logging.INFO, **addresses, workers=options.workers, **described)

        if options.workers == 1:
            worker.run(options, ready)
        else:
            with _Workers(options) as workers:
                ready(workers.start())
                workers.keep_alive()
    telemetry.event("stopped")


def _free(address: str) -> str:
    """The address with port 0 resolved. Workers share their port, so gRPC itself would not see it taken."""
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        with socket.create_server((host.strip("[]"), port), family=family) as probe:
            return f"{host}:{probe.getsockname()[1]}"
    except OSError as error:
        raise TilerankError(f"can't listen on {address}: {os.strerror(error.errno or 0)}") from error


@contextlib.contextmanager
def _metrics(options: Options) -> Iterator[str | None]:
    if not options.metrics_listen:
        yield None
        return
    host, port = split_address(address := _free(options.metrics_listen))
    with tempfile.TemporaryDirectory() as folder:
        registry = prometheus_client.REGISTRY
        if options.workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
            multiprocess.MultiProcessCollector(registry := prometheus_client.CollectorRegistry())  # type: ignore[no-untyped-call]
        prometheus_client.start_http_server(port, host.strip("[]"), registry)
        yield address


class _Workers(contextlib.AbstractContextManager["_Workers"]):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._context = multiprocessing.get_context("spawn")
        self._processes: list[BaseProcess] = []
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    def start(self, count: int | None = None) -> dict[str, object]:
        pipes = []
        for _ in range(count or self._options.workers):
            ours, theirs = self._context.Pipe(duplex=False)
            self._processes.append(self._context.Process(target=_work, args=(self._options, theirs)))
            self._processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            reports = [pipe.recv() for pipe in pipes]
        except EOFError:
            raise TilerankError("a worker died while starting") from None
        for report in reports:
            if isinstance(report, TilerankError):
                raise report
        return dict(reports[0])

    def keep_alive(self) -> None:
        while True:
            wait([process.sentinel for process in self._processes])
            for process in [process for process in self._processes if not process.is_alive()]:
                telemetry.event("worker died", logging.ERROR, worker=process.pid, exit_code=process.exitcode)
                self._processes.remove(process)
                if self._options.metrics_listen:
                    multiprocess.mark_process_dead(process.pid)  # type: ignore[no-untyped-call]
                self.start(1)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.join(self._options.grace_s + 2)
            process.kill()
        return kind is KeyboardInterrupt


def _work(options: Options, report: Connection) -> None:
    exit_with_parent()
    telemetry.log_as_json()
    try:
        worker.run(options, report.send)
    except TilerankError as error:
        report.send(error)
        sys.exit(1)
