"""A gRPC load generator, in a closed loop or at a fixed rate. What it sends is up to its `Workload`."""

import asyncio
import contextlib
import itertools
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import grpc
import numpy as np
import uvloop

from tilerank.client.connection import Connection

_WARM_UP_S = 0.3
_TIMEOUT_S = 5.0
_MOST_CHECKED = 20_000
_HOT_PROBLEMS = 256

Call = Callable[[bytes], Awaitable[bytes]]


@dataclass(frozen=True)
class Load:
    """`rate` is messages a second over all clients; None is a closed loop."""

    clients: int = 8
    seconds: float = 5.0
    rate: float | None = None
    stream: bool = False
    batch: int = 8
    repeat: float = 0.0
    processes: int = 1


class Workload(Protocol):
    """A problem is known by a number, and different numbers are different problems."""

    unary: str
    streaming: str

    def request(self, numbers: Sequence[int]) -> bytes: ...

    def check(self, numbers: Sequence[int], reply: bytes) -> tuple[int, int]:
        """How many answers could be checked, and how many of them were wrong."""


@dataclass
class Outcome:
    load: Load
    seconds: float = 0.0
    latencies_ms: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    checked: int = 0
    wrong: int = 0

    def figures(self) -> dict[str, Any]:
        marks = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99, "p999_ms": 99.9, "max_ms": 100}
        done = len(self.latencies_ms)
        return {
            "problems_per_s": round(done * self.load.batch / self.seconds, 1),
            "messages_per_s": round(done / self.seconds, 1),
            **{
                name: round(float(np.percentile(self.latencies_ms, q)), 3) if done else None
                for name, q in marks.items()
            },
            "errors": self.failures.total() + self.wrong,
            "failed_calls": dict(self.failures),
            "wrong_answers": self.wrong,
            "checked_answers": self.checked,
            **asdict(self.load),
        }


def generate(connection: Connection, workload: Workload, load: Load) -> Outcome:
    count = min(load.processes, load.clients)
    seed = random.getrandbits(40)  # A second run must not find the first one's answers cached.
    if count == 1:
        return _run(connection, workload, load, range(load.clients), seed, None)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        gate = manager.Barrier(count, timeout=120)
        jobs = [
            pool.submit(_run, connection, workload, load, range(i, load.clients, count), seed, gate)
            for i in range(count)
        ]
        total = Outcome(load)
        for part in (job.result() for job in jobs):
            total.seconds = max(total.seconds, part.seconds)
            total.latencies_ms += part.latencies_ms
            total.failures += part.failures
            total.checked += part.checked
            total.wrong += part.wrong
    return total


def _run(connection: Connection, workload: Workload, load: Load, clients: range, seed: int, gate: Any) -> Outcome:
    outcome = Outcome(load)
    kept: list[tuple[list[int], bytes]] = []
    rng = random.Random(seed + clients.start)
    fresh = itertools.count(seed + _HOT_PROBLEMS + clients.start, clients.step)

    async def send(call: Call, due: float) -> None:
        """Latency counts from when the message was due, so a slow server can't hide behind a late sender."""
        numbers = [
            seed + rng.randrange(_HOT_PROBLEMS) if rng.random() < load.repeat else next(fresh)
            for _ in range(load.batch)
        ]
        request = workload.request(numbers)
        due = due or time.perf_counter()
        try:
            reply = await call(request)
        except grpc.aio.AioRpcError as error:
            outcome.failures[error.code().name] += due >= began
            await asyncio.sleep(0.001)
            return
        if due >= began:
            outcome.latencies_ms.append((time.perf_counter() - due) * 1000)
            # A uniform sample of the run's replies, to check once it is over.
            if len(kept) * load.batch < _MOST_CHECKED:
                kept.append((numbers, reply))
            elif (place := rng.randrange(len(outcome.latencies_ms))) < len(kept):
                kept[place] = numbers, reply

    async def client(number: int) -> None:
        async with _caller(connection, workload, stream=load.stream) as call, asyncio.TaskGroup() as sending:
            if not load.rate:
                while time.perf_counter() < ends:
                    await send(call, 0.0)
                return
            for turn in itertools.count(number, load.clients):
                if (due := began - _WARM_UP_S + turn / load.rate) >= ends or time.perf_counter() > ends + _TIMEOUT_S:
                    return
                # The loop's timers count whole milliseconds and may fire early.
                await asyncio.sleep(due - time.perf_counter())
                while time.perf_counter() < due:
                    await asyncio.sleep(0)
                sending.create_task(send(call, due))

    async def everyone() -> None:
        await asyncio.gather(*map(client, clients))

    if gate:
        gate.wait()
    began = time.perf_counter() + _WARM_UP_S
    ends = began + load.seconds
    uvloop.run(everyone())
    outcome.seconds = max(load.seconds, time.perf_counter() - began)
    outcome.failures = +outcome.failures
    if gate:
        gate.wait()
    for numbers, reply in kept:
        checked, wrong = workload.check(numbers, reply)
        outcome.checked, outcome.wrong = outcome.checked + checked, outcome.wrong + wrong
    return outcome


@contextlib.asynccontextmanager
async def _caller(connection: Connection, workload: Workload, *, stream: bool) -> AsyncIterator[Call]:
    metadata = connection.metadata
    async with connection.open(grpc.aio) as channel:
        unary, streaming = channel.unary_unary(workload.unary), channel.stream_stream(workload.streaming)
        turn, open_stream = asyncio.Lock(), None

        async def on_stream(request: bytes) -> bytes:
            nonlocal open_stream
            async with turn:
                if open_stream is None or open_stream.done():
                    open_stream = streaming(metadata=metadata)
                try:
                    async with asyncio.timeout(_TIMEOUT_S):
                        await open_stream.write(request)
                        if isinstance(reply := await open_stream.read(), bytes):
                            return reply
                    code = grpc.StatusCode.UNAVAILABLE
                except (TimeoutError, asyncio.InvalidStateError) as error:
                    code = (
                        grpc.StatusCode.DEADLINE_EXCEEDED
                        if isinstance(error, TimeoutError)
                        else grpc.StatusCode.UNAVAILABLE
                    )
                open_stream.cancel()
                raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata())

        yield on_stream if stream else lambda request: unary(request, timeout=_TIMEOUT_S, metadata=metadata)
