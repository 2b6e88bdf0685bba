"""Times kernels through the CUDA driver: clear L2, record an event, launch, record another."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilerank.collector import kernels
from tilerank.collector.kernels import Binary, Family, Kernel
from tilerank.collector.operands import Operands, elements, random_buffers
from tilerank.collector.worker import Device, Measured
from tilerank.core.configs import Config
from tilerank.core.errors import TilerankError
from tilerank.core.gpus import Gpu
from tilerank.core.problem import Problem

_CLOSE = 1.25  # Configs within this factor of the best are timed again.
_MOST_REPEATED = 14
_REPEATS_A_TURN = 3
_HEAD_START_CYCLES = 600_000

Launch = Callable[[], object]


class CudaTimer:
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise TilerankError("collecting needs an NVIDIA GPU, and torch sees none")
        import triton
        from cuda.bindings import driver

        self._cuda = driver
        card: Any = torch.cuda.get_device_properties(0)
        self._flush = torch.zeros(card.L2_cache_size // 4, dtype=torch.int32, device="cuda")
        self._scratch = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
        self._stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        self._events: list[tuple[Any, Any]] = []
        self._functions: dict[Kernel, tuple[Any, int]] = {}
        self._checked: set[Kernel] = set()
        self._buffers: dict[str, list[torch.Tensor]] = {}
        software = {
            "driver": str(_ok(driver.cuDriverGetVersion())),
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        }
        gpu = Gpu(card.name, card.multi_processor_count, card.shared_memory_per_block_optin)
        self.device = Device(gpu, card.major * 10 + card.minor, software)

    def load(self, binaries: Mapping[Kernel, Binary]) -> None:
        most_shared = self._cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel, (cubin, shared_bytes) in binaries.items():
            module = _ok(self._cuda.cuModuleLoadData(cubin))
            function = _ok(self._cuda.cuModuleGetFunction(module, kernels.NAME.encode()))
            if shared_bytes > 48 << 10:
                _ok(self._cuda.cuFuncSetCacheConfig(function, self._cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED))
                _ok(self._cuda.cuFuncSetAttribute(function, most_shared, shared_bytes))
            self._functions[kernel] = function, shared_bytes

    def measure(self, problem: Problem, configs: Sequence[Config], trying: Callable[[int], None]) -> Measured:
        family = Family.of(problem)
        buffers = self._buffers_for(problem)
        operands = Operands(problem, buffers)
        launches = [self._launcher(problem, family, config, buffers) for config in configs]
        separate = self._launcher(problem, family, None, buffers) if problem.epilogue != "none" else lambda: None
        expected = operands.compute(*operands.arguments)

        def cublas() -> None:
            operands.cublas()
            separate()

        def is_right(place: int) -> bool:
            operands.spoil()
            trying(place)
            launches[place]()
            right = operands.matches(expected)
            trying(-1)
            return right

        ms = np.zeros(len(configs))
        for place, config in enumerate(configs):
            if (kernel := Kernel.of(family, config, problem.k)) not in self._checked:
                if is_right(place):
                    self._checked.add(kernel)
                else:
                    ms[place] = np.inf
        cublas()
        good = np.flatnonzero(ms == 0)
        ms[good] = self._time([launches[place] for place in good])

        # cuBLAS takes turns with the close configs, so that all of them see the same clock speeds.
        close = [place for place in ms.argsort()[:_MOST_REPEATED] if ms[place] < _CLOSE * ms.min()]
        turn = [*(launches[place] for place in close), cublas]
        # A kernel's first launch also fetches its code, so it is not counted.
        turns = 2 if ms.min() < 0.3 else 1
        times = self._time([launch for launch in turn for _ in range(1 + _REPEATS_A_TURN)] * turns)
        medians = np.median(times.reshape(turns, len(turn), -1)[..., 1:], (0, 2))
        repeats = np.isfinite(ms).astype(int)
        ms[close], repeats[close] = medians[:-1], turns * _REPEATS_A_TURN
        if close and not is_right(best := int(ms.argmin())):
            ms[best], repeats[best] = np.inf, 0
        return Measured(ms.tolist(), repeats.tolist(), float(medians[-1]))

    def _buffers_for(self, problem: Problem) -> list[torch.Tensor]:
        size = elements(problem)
        if len(self._buffers.get(problem.dtype, [()])[0]) < size:
            self._buffers.pop(problem.dtype, None)
            if torch.cuda.memory_allocated() > torch.cuda.get_device_properties(0).total_memory // 2:
                self._buffers.clear()
            with torch.device("cuda"):
                self._buffers[problem.dtype] = random_buffers(problem, 1 << (size - 1).bit_length())
        return self._buffers[problem.dtype]

    def _launcher(self, problem: Problem, family: Family, config: Config | None, buffers: list[torch.Tensor]) -> Launch:
        function, shared_bytes = self._functions[Kernel.of(family, config, problem.k) if config else Kernel(family)]
        sizes = (problem.m, problem.n, problem.k, problem.batch, config.group_m if config else 0)
        # Triton's kernels end with two scratch pointers. The values come first here, then a pointer to each.
        values = [*(buffer.data_ptr() for buffer in buffers), *sizes, self._scratch.data_ptr(), 0]
        block = np.array(values * 2, np.uint64)
        block[len(values) :] = block.ctypes.data + 8 * np.arange(len(values))
        threads = 32 * (config.num_warps if config else 4)
        launch = functools.partial(
            self._cuda.cuLaunchKernel, function, *kernels.grid(problem, config, self.device.gpu.sms), 1,
            threads, 1, 1, shared_bytes, self._stream, block.ctypes.data + 8 * len(values), 0,
        )  # fmt: skip
        return lambda _alive=block: _ok(launch())  # type: ignore[misc]

    def _time(self, launches: Sequence[Launch]) -> np.ndarray:
        """A timing counts only if the GPU had yet to reach it once it was queued. Else it holds host time."""
        cuda, stream = self._cuda, self._stream
        while len(self._events) < len(launches):
            self._events.append((_ok(cuda.cuEventCreate(0)), _ok(cuda.cuEventCreate(0))))
        flush = (cuda.CUdeviceptr(self._flush.data_ptr()), 0, len(self._flush), stream)
        waiting = cuda.CUresult.CUDA_ERROR_NOT_READY
        head_start = _HEAD_START_CYCLES
        torch.cuda._sleep(head_start)
        for launch, (start, end) in zip(launches, self._events, strict=False):
            for attempt in range(8):
                cuda.cuMemsetD32Async(*flush)
                cuda.cuEventRecord(start, stream)
                launch()
                cuda.cuEventRecord(end, stream)
                if cuda.cuEventQuery(start)[0] == waiting:
                    break
                torch.cuda._sleep(head_start << attempt)
        torch.cuda.synchronize()
        return np.array([_ok(cuda.cuEventElapsedTime(*pair)) for pair in self._events[: len(launches)]])


def _ok(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"CUDA driver call failed: {returned[0]!r}")
    return returned[-1]
