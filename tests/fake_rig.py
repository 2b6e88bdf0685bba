"""A simulated GPU for the collector's processes, with kernels that crash, hang and fail to compile."""

import os
import time

from tilerank.collector.kernels import Binary
from tilerank.collector.worker import Device, Measured, Rig
from tilerank.core.configs import Config
from tilerank.core.gpus import Gpu

GPU = Gpu("NVIDIA Simulated 9", sms=100, shared_bytes=101_376)
CRASHES, HANGS, DOES_NOT_COMPILE = (Config(16, 16, block_k, 1, 1) for block_k in (16, 32, 64))


def milliseconds(problem, config):
    tiles = -(-problem.m // config.block_m) * -(-problem.n // config.block_n) * problem.batch
    work = -(-tiles // GPU.sms) * (config.block_m + config.block_n) * problem.k
    return 0.005 + 2e-8 * work * (1 + 1 / config.num_stages + 8 / config.block_k)


def build(kernel, _capability, _sms):
    if kernel.config == DOES_NOT_COMPILE:
        raise RuntimeError("ptxas failed")
    return Binary(b"", 0)


class Timer:
    device = Device(GPU, 90, {"driver": "1", "torch": "2", "triton": "3"})

    def load(self, binaries):
        pass

    def measure(self, problem, configs, trying):
        for place, config in enumerate(configs):
            trying(place)
            if config == CRASHES:
                os._exit(139)
            if config == HANGS:
                time.sleep(60)
        trying(-1)
        time.sleep(0.002)
        times = [milliseconds(problem, config) for config in configs]
        return Measured(times, [1] * len(configs), milliseconds(problem, Config(64, 64, 64, 4, 4)))


RIG = Rig(Timer, build, hang_timeout_s=1.0)
