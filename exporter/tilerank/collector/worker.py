"""One GPU's worker. Kernels run in a child process, so one that crashes or hangs costs a restart and no more."""

import logging
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from tilerank.collector import kernels
from tilerank.collector.kernels import Binary, Family, Kernel
from tilerank.core.configs import Config
from tilerank.core.errors import TilerankError
from tilerank.core.gpus import Gpu
from tilerank.core.problem import Problem
from tilerank.core.processes import exit_with_parent

log = logging.getLogger("tilerank")
_START_TIMEOUT_S = 120.0
_MOST_RESTARTS_A_PROBLEM = 4


class Device(NamedTuple):
    gpu: Gpu
    capability: int
    software: dict[str, str]


class Measured(NamedTuple):
    """`ms` is infinite for a config that did not build, launch or give the right result."""

    ms: list[float]
    repeats: list[int]
    cublas_ms: float


class Timer(Protocol):
    device: Device

    def load(self, binaries: Mapping[Kernel, Binary]) -> None: ...

    def measure(self, problem: Problem, configs: Sequence[Config], trying: Callable[[int], None]) -> Measured:
        """Calls `trying` with a config's place before a launch that may go wrong, and with -1 after it."""


def cuda_timer() -> Timer:
    from tilerank.collector.timer import CudaTimer

    return CudaTimer()


class Rig(NamedTuple):
    """How a worker compiles and times. Both functions run in other processes."""

    make_timer: Callable[[], Timer] = cuda_timer
    build: Callable[[Kernel, int, int], Binary] = kernels.build
    hang_timeout_s: float = 30.0


class Worker:
    def __init__(self, rig: Rig, compilers: int) -> None:
        self._rig = rig
        self._context = multiprocessing.get_context("spawn")
        self._suspect = self._context.Value("i", -1, lock=False)
        self._builds: dict[Kernel, Future[Binary]] = {}
        self._broken: set[Kernel] = set()
        self._start()
        self._pool = ProcessPoolExecutor(compilers, self._context, initializer=_become_compiler)

    def describe(self) -> Device:
        return self._device

    def prepare(self, wanted: Iterable[Kernel]) -> bool:
        """Starts to compile what is missing. True once all of `wanted` is done."""
        return all([self._build(kernel).done() for kernel in wanted])  # noqa: C419

    def measure(self, problem: Problem, configs: Sequence[Config]) -> Measured | None:
        """None if the problem itself can't be run, as when it does not fit in memory."""
        family = Family.of(problem)
        each = [Kernel.of(family, config, problem.k) for config in configs]
        needed = [*each, *([Kernel(family)] if problem.epilogue != "none" else [])]
        self.prepare(needed)
        for _ in range(_MOST_RESTARTS_A_PROBLEM):
            binaries = {kernel: binary for kernel in needed if (binary := self._binary(kernel))}
            if not (places := [place for place, kernel in enumerate(each) if kernel in binaries]):
                break
            fresh = {kernel: binary for kernel, binary in binaries.items() if kernel not in self._loaded}
            self._loaded.update(fresh)
            try:
                self._pipe.send((fresh, problem, [configs[place] for place in places]))
                some: Measured = self._receive(self._rig.hang_timeout_s)
            except (TilerankError, OSError) as error:
                suspect = self._suspect.value
                log.warning("%s, %s: %s", problem, configs[places[suspect]] if suspect >= 0 else "skipped", error)
                self._stop_child()
                self._start()
                if suspect < 0:
                    break
                self._broken.add(each[places[suspect]])
                continue
            measured = Measured([float("inf")] * len(configs), [0] * len(configs), some.cublas_ms)
            for place, ms, repeats in zip(places, some.ms, some.repeats, strict=True):
                measured.ms[place], measured.repeats[place] = ms, repeats
            return measured
        return None

    def close(self) -> None:
        self._stop_child()
        self._pool.shutdown(cancel_futures=True)

    def _build(self, kernel: Kernel) -> Future[Binary]:
        if kernel not in self._builds:
            self._builds[kernel] = self._pool.submit(
                self._rig.build, kernel, self._device.capability, self._device.gpu.sms
            )
        return self._builds[kernel]

    def _binary(self, kernel: Kernel) -> Binary | None:
        if kernel in self._broken:
            return None
        if error := self._build(kernel).exception():
            log.warning("%s does not compile: %.200s", kernel.config, error)
            self._broken.add(kernel)
            return None
        binary = self._build(kernel).result()
        return binary if binary.shared_bytes <= self._device.gpu.shared_bytes else None

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        self._suspect.value = -1
        self._loaded: set[Kernel] = set()
        self._child = self._context.Process(
            target=_serve, args=(theirs, self._rig.make_timer, self._suspect), daemon=True
        )
        self._child.start()
        theirs.close()
        self._device: Device = self._receive(_START_TIMEOUT_S)

    def _receive(self, timeout_s: float) -> Any:
        if not self._pipe.poll(timeout_s):
            raise TilerankError(f"the GPU did not answer within {timeout_s:g} s")
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise TilerankError("the GPU process died") from None
        if isinstance(answer, str):
            raise TilerankError(answer)
        return answer

    def _stop_child(self) -> None:
        self._child.kill()
        self._child.join()
        self._pipe.close()


def _serve(pipe: Connection, make_timer: Callable[[], Timer], suspect: Any) -> None:
    exit_with_parent()
    try:
        timer = make_timer()
        pipe.send(timer.device)
        while True:
            binaries, problem, configs = pipe.recv()
            timer.load(binaries)
            pipe.send(timer.measure(problem, configs, lambda place: setattr(suspect, "value", place)))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:  # A failed kernel spoils the CUDA context, so this process is finished.
        pipe.send(str(error) if isinstance(error, TilerankError) else f"{type(error).__name__}: {error}")


def _become_compiler() -> None:
    os.nice(10)
    exit_with_parent()
