"""Runs each case's modes one after another, then lets them take turns on the GPU."""

import contextlib
import hashlib
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tilerank.bench import results
from tilerank.bench.cases import Case
from tilerank.bench.results import Results, Trial
from tilerank.core.errors import InvalidInput, TilerankError

# Each trial is forked from a process that has only imported these, so no mode's compile time includes start-up.
_PRELOADED = [
    "tilerank.bench.trial",
    "torch._inductor.compile_fx",
    "torch._inductor.compiler_bisector",
    "timm",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "whisper")),
]


def compare(cases: Sequence[Case], modes: Sequence[str], folder: Path, rounds: int, *, again: bool) -> Results:
    for mode in modes:
        if not re.fullmatch(r"plain|stock|tilerank(-[1-9][0-9]{0,2})?(@[\w.:-]+)?", mode):
            raise InvalidInput(
                f"a mode is plain, stock, tilerank or tilerank-K, with @HOST:PORT for a server; not {mode!r}"
            )
    folder.mkdir(parents=True, exist_ok=True)
    done = results.load(folder)
    os.environ.pop("TILERANK", None)  # It would put the plugin into the other modes too.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check would spoil CUDA for forked children.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    wanted = [case for case in cases if again or not _finished(done.get(case.name, {}), modes)]
    if wanted:
        # Not counted: a machine's first compile also reads the compilers from disk.
        with _process(context, Case("mlp-small"), "tilerank", folder / "warm-up.log", None) as pipe:
            if failure := _report(pipe).failure:
                raise TilerankError(f"a small compile failed ({failure}); see {folder / 'warm-up.log'}")
    for case in tqdm(wanted, desc="compare", unit="case", disable=None):
        done[case.name] = _compare_one(
            context, case, list(dict.fromkeys(modes)), done.get(case.name, {}), folder, rounds
        )
        results.save(done, folder)
    return done


def _finished(trials: dict[str, Trial], modes: Sequence[str]) -> bool:
    return all(mode in trials and trials[mode].run_ms for mode in modes)


def _report(pipe: Connection) -> Trial:
    try:
        trial: Trial = pipe.recv()
    except EOFError:
        return Trial(failure="its process died")
    return trial


def _compare_one(
    context: Any, case: Case, modes: list[str], earlier: dict[str, Trial], folder: Path, rounds: int
) -> dict[str, Trial]:
    stem = case.name if re.fullmatch(r"[\w-]+", case.name) else hashlib.sha256(case.name.encode()).hexdigest()[:12]
    bundle, slow = folder / f"{stem}.stock.bin", earlier.get("stock")
    if not (reuse := slow and not slow.failure and bundle.exists()):
        bundle.unlink(missing_ok=True)
    elif "stock" not in modes:
        modes.append("stock")  # Run times compare only when they come from the same turns.
    trials, pipes = {}, {}
    with contextlib.ExitStack() as stack:
        for mode in modes:
            pipe = stack.enter_context(
                _process(context, case, mode, folder / f"{stem}.{mode}.log", bundle if mode == "stock" else None)
            )
            trials[mode] = trial = _report(pipe)
            if p := case.problem:
                trial.problem = [p.op, p.dtype, p.m, p.k, p.n]
            if mode == "stock" and slow and reuse:
                trial.compile_s, trial.choices = slow.compile_s, slow.choices
            if not trial.failure:
                pipes[mode] = pipe
        for turn in range(rounds):
            for mode in list(pipes)[:: -1 if turn % 2 else 1]:
                pipes[mode].send(True)
                trials[mode].run_ms.append(pipes[mode].recv())
    return trials


@contextlib.contextmanager
def _process(context: Any, case: Case, mode: str, log: Path, bundle: Path | None) -> Iterator[Connection]:
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        process = context.Process(target=_trial, args=(theirs, case, mode, cache, log, bundle))
        process.start()
        theirs.close()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _trial(*args: Any) -> None:
    from tilerank.bench import trial  # Only the children import torch.

    trial.run(*args)
