"""Which configs to time: those that the current model favours, their neighbours, and a few at random."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tilerank.collector.kernels import Family, Kernel
from tilerank.core.configs import Config, products_a_thread, space
from tilerank.core.gpus import Gpu
from tilerank.core.model import Model
from tilerank.core.problem import Problem
from tilerank.core.ranking import Query, predict

_FAVOURITES = 24
_STRANGERS = 10
_GROUP_SIZES = (1, 2, 4, 16)
# Without tensor cores Triton unrolls a tile's products, and long runs of them take minutes to compile.
_MOST_FP32_PRODUCTS_A_THREAD = 4096


class Plan:
    """Compiling costs far more than timing, so a family's problems share a pool of `size` kernels."""

    def __init__(self, sample: Sequence[Problem], size: int, guide: Model, gpu: Gpu, seed: int, explore: float) -> None:
        self.family = Family.of(sample[0])
        self._guide, self._gpu = guide, gpu
        self._rng = random.Random(f"{self.family}{seed}")
        self._space = space(wide=True)
        self._places = self._space.places
        votes: Counter[Kernel] = Counter()
        anything = []
        for problem, order in zip(sample, self._orders(sample), strict=True):
            allowed = set(order.tolist())
            for place, index in enumerate(order[:size].tolist()):
                config, weight = self._space[index], 600 // (place + 2)
                near = [c for c in self._neighbours(config) if self._places.get(c) in allowed] if place < 3 else []
                for candidate in (config, *near) if place < 8 or len(sample) * 8 < size else ():
                    votes[self._kernel(problem, candidate)] += weight if candidate is config else weight // 2
            anything += [self._kernel(problem, self._space[i]) for i in self._rng.choices(order.tolist(), k=8)]
        pool = {kernel for kernel, _ in votes.most_common(round(size * (1 - explore)))}
        pool.update(self._rng.sample(anything, min(len(anything), round(size * explore))))
        self.kernels = [*sorted(pool), *([Kernel(self.family)] if self.family.epilogue != "none" else [])]
        self._pool = pool

    def configs(self, problem: Problem) -> list[Config]:
        if not (order := next(self._orders([problem])).tolist()):
            return []
        pooled = {
            self._places[k.config] for k in self._pool if k.config and k.even_k == (problem.k % k.config.block_k == 0)
        }
        ready = [self._space[index] for index in order if index in pooled]
        chosen = dict.fromkeys(ready[:_FAVOURITES])
        for config in ready[:3]:
            chosen |= dict.fromkeys(c for c in self._neighbours(config) if c in ready)
        # On a large problem, the slowest configs would take most of the time.
        large = problem.batch * problem.m * problem.n * problem.k > 2e10
        rest = ready[_FAVOURITES : len(ready) * 2 // 3 if large else None]
        chosen |= dict.fromkeys(self._rng.sample(rest, min(len(rest), _STRANGERS // (2 if large else 1))))
        if ready and problem.m > 2 * ready[0].block_m:
            chosen |= dict.fromkeys(ready[0]._replace(group_m=size) for size in self._rng.sample(_GROUP_SIZES, 2))
        return self._rng.sample(list(chosen), len(chosen))

    def _kernel(self, problem: Problem, config: Config) -> Kernel:
        return Kernel.of(self.family, config, problem.k)

    def _orders(self, problems: Sequence[Problem]) -> Iterator[np.ndarray]:
        """For each problem, the places of its usable configs, fastest first by the guide."""
        quick = (self.family.dtype != "fp32") | (products_a_thread(self._space.rows) <= _MOST_FP32_PRODUCTS_A_THREAD)
        for _, places, times, _ in predict([Query(p, self._space, True, 1) for p in problems], lambda _: self._guide):
            for place, ms in zip(places, times, strict=True):
                order = ms.argsort()
                yield order[(quick & self._space.usable(problems[place], self._gpu.shared_bytes, trim=True))[order]]

    @staticmethod
    def _neighbours(config: Config) -> list[Config]:
        """Steps into the part of the wide space that a guide may never have seen."""
        deeper = [config._replace(num_stages=stages) for stages in (6, 8) if config.num_stages == 5]
        return [config._replace(template="tma" if config.template == "mm" else "mm"), *deeper]
