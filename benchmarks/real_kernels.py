"""Times the model's picks as Inductor's real kernels: back to back in a CUDA graph, with their real epilogues."""

import contextlib
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from tilerank.client import policy
from tilerank.client.report import CUBLAS, Decision
from tilerank.core.configs import Config
from tilerank.core.files import locked
from tilerank.core.problem import Problem

PROCESSES = 14


class Contest(NamedTuple):
    """`defaults` are the configs of Inductor's default list, if they were asked for."""

    decision: Decision
    defaults: list[Config]


class Enough(BaseException):
    """Ends a compile once its GEMMs are timed."""


def contests(graphs: list[list[Problem]], seconds: float, *, with_defaults: bool) -> Iterator[Contest]:
    """Graphs compile in parallel and take turns on the GPU. Those not done within `seconds` are dropped."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
        results = pool.imap_unordered(functools.partial(_hold, f"{folder}/gpu", with_defaults), graphs)
        with contextlib.suppress(StopIteration, multiprocessing.TimeoutError):
            while True:
                yield from results.next(max(0, deadline - time.monotonic()))


def _hold(lock: str, with_defaults: bool, problems: list[Problem]) -> list[Contest]:
    import torch

    from tilerank.client.inductor import timing
    from tilerank.collector.operands import Operands, random_buffers

    decisions: list[Decision] = []
    defaults: list[list[Config]] = []

    def note(made: list[Decision]) -> None:
        decisions.extend(made)
        raise Enough

    def widened(wanted: list[Any], measure: Any = timing.measure) -> Any:
        extra = [_default_list(site) if with_defaults else [] for site, _ in wanted]
        defaults.extend(extra)
        return measure([(site, [*{*ours, *more}]) for (site, ours), more in zip(wanted, extra, strict=True)])

    def alone(*args: Any, time: Any = timing.time_candidates) -> Any:
        with locked(lock):
            return time(*args)

    with locked(lock), torch.device("cuda"):
        operands = [Operands(problem, random_buffers(problem)) for problem in problems]
        inputs = [[x.clone() for x in o.arguments] for o in operands]
        torch.cuda.synchronize()
    torch._dynamo.reset()
    options = {"top_k": 2, "on_report": note, "compile_threads": 2}
    graph = torch.compile(
        lambda: [o.compute(*x) for o, x in zip(operands, inputs, strict=True)], backend="tilerank", options=options
    )
    with (
        mock.patch.multiple(timing, measure=widened, time_candidates=alone),
        mock.patch.object(policy, "regrouped", lambda _: []),
        contextlib.suppress(Enough),
    ):
        graph()
    torch.cuda.empty_cache()
    held = (d for d in decisions if len(d.ranking.choices) > 1)
    return [Contest(d, some) for d, some in zip(held, defaults, strict=True) if CUBLAS in d.measured_ms]


def _default_list(site: Any) -> list[Config]:
    from torch._inductor import config
    from torch._inductor.template_heuristics.registry import get_template_heuristic

    from tilerank.client.inductor import templates

    heuristic = get_template_heuristic(templates.plain_template(site.op).uid, "cuda", site.op)
    with config.patch(max_autotune_gemm=True):
        offered = [params.to_kwargs() for params in heuristic.get_template_configs(site.inputs, site.op)]
    return list(map(Config.from_arguments, offered))
