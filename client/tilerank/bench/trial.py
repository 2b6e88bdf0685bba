"""One case under one mode, in a process of its own: compile cold, check, then replay on request."""

import os
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from tilerank.bench import models
from tilerank.bench.cases import Case
from tilerank.bench.results import Trial
from tilerank.client import stopwatch
from tilerank.client.report import Decision
from tilerank.core.configs import Config
from tilerank.core.processes import exit_with_parent

_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 1e-2}
_TURN_MS = 25.0


def run(pipe: Connection, case: Case, mode: str, cache: str, log: Path, bundle: Path | None) -> None:
    """Sends a `Trial`, then a run time for each message. `bundle` holds a slow compile's result, or will."""
    exit_with_parent()
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which is reported as leaked once this process is killed.
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=os.path.join(cache, "triton"))
    try:
        trial, graph = _prepare(case, mode, bundle)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Trial(failure=f"{type(error).__name__}: {error!s:.200}"))
        return
    replays = max(1, round(_TURN_MS / stopwatch.replay_ms(graph, 3)))
    pipe.send(trial)
    while pipe.recv():
        pipe.send(stopwatch.replay_ms(graph, replays))


def _prepare(case: Case, mode: str, bundle: Path | None) -> tuple[Trial, torch.cuda.CUDAGraph]:
    if not torch.cuda.is_available():
        raise RuntimeError("comparing needs an NVIDIA GPU, and torch sees none")
    built = models.build(case, "cuda")
    wanted = _tensors(built.run(built.model))
    if bundle and bundle.exists():
        torch.compiler.load_cache_artifacts(bundle.read_bytes())
    trial = Trial(gpu=torch.cuda.get_device_name(), torch=str(torch.__version__))
    arguments = _compile_arguments(mode, trial, per_choice=case.problem is not None)

    torch.cuda.synchronize()
    began = time.perf_counter()
    compiled = torch.compile(built.model, **arguments)
    got = _tensors(built.run(compiled))
    torch.cuda.synchronize()
    trial.compile_s = time.perf_counter() - began
    print(
        torch._dynamo.utils.compile_times("str", aggregate=True),
        dict(torch._dynamo.utils.counters["inductor"]),
        flush=True,
    )

    trial.error = distance(got, wanted)
    if not trial.error <= _TOLERANCE.get(wanted[0].dtype, 1e-2):
        trial.failure = f"the output differs from eager's by {trial.error:.1e}"
    if bundle and not bundle.exists() and (saved := torch.compiler.save_cache_artifacts()):
        bundle.write_bytes(saved[0])
    graph = stopwatch.capture([lambda: built.run(compiled)])
    graph.keeps_alive = built, compiled  # type: ignore[attr-defined]
    return trial, graph


def distance(got: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    """Relative to the norm of `wanted`, or absolute if that is all zeros."""
    difference = torch.stack([(a.double() - b.double()).norm() for a, b in zip(got, wanted, strict=True)]).norm()
    return float(difference) / (float(torch.stack([b.double().norm() for b in wanted]).norm()) or 1.0)


def _compile_arguments(mode: str, trial: Trial, *, per_choice: bool) -> dict[str, Any]:
    def note(decisions: list[Decision]) -> None:
        trial.sources = sorted({*trial.sources, *(decision.ranking.source for decision in decisions)})
        for decision in decisions if per_choice else ():
            timed = decision.measured_ms or {decision.chosen: 0.0}
            trial.choices += [[*c[:6], ms] for c, ms in timed.items() if isinstance(c, Config)]

    if mode == "plain":
        return {}
    if mode == "stock":
        if per_choice:
            from tilerank.client.inductor import feedback

            feedback.on_timing(lambda config, ms: trial.choices.append([*config[:6], ms]))
        return {"options": {"max_autotune_gemm": True}}
    name, _, server = mode.partition("@")
    options = {"top_k": name.partition("-")[2] or None, "server": server or None, "log": True, "on_report": note}
    return {"backend": "tilerank", "options": options}


def _tensors(output: Any) -> list[torch.Tensor]:
    return [leaf.detach() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
