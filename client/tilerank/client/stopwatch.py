"""Times GPU work by replaying CUDA graphs, with the rivals taking turns."""

import functools
import itertools
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch

from tilerank.client.report import log

_CALLS_A_GRAPH = 8
_ROUNDS = 7
_BUDGET_MS = 60.0

Name = TypeVar("Name", bound=Hashable)
Run = Callable[[], object]


def race(rivals: Mapping[Name, Sequence[Run]]) -> dict[Name, float]:
    """Median milliseconds for a call. A rival's runs are cycled through; one that raises is left out."""
    graphs = {}
    for name, runs in rivals.items():
        try:
            graphs[name] = capture(list(itertools.islice(itertools.cycle(runs), _CALLS_A_GRAPH)))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            log.debug("%s did not run", name, exc_info=True)
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    for _ in range(_ROUNDS):
        for name, graph in graphs.items():
            samples[name].append(replay_ms(graph, 1) / _CALLS_A_GRAPH)
        if min(map(sum, samples.values()), default=0) * _CALLS_A_GRAPH > _BUDGET_MS:
            break
    return {name: statistics.median(times) for name, times in samples.items()}


def capture(runs: Sequence[Run]) -> torch.cuda.CUDAGraph:
    stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        runs[0]()  # Loads kernels and workspaces, which a capture may not.
        # `torch.cuda.graph` would empty the allocator's cache each time, and fail on other threads' CUDA calls.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for run in runs:
                run()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


def replay_ms(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """The mean of `replays`. One more goes first, to warm the cache and keep the GPU ahead of the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(100_000)
    graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / replays


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for every stream that it sees."""
    return torch.cuda.Stream(device)
