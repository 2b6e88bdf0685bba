"""Timings arranged for sampling: each problem's configs lie together, fastest first."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tilerank.core.errors import InvalidInput
from tilerank.exporter.timings import CONFIG, PROBLEM, codes


class Batch(NamedTuple):
    which: Tensor
    configs: Tensor
    log_ms: Tensor
    behind: Tensor  # log slowdown against the problem's best config


@dataclass(frozen=True)
class Dataset:
    """Takes 18 bytes a timing: features are worked out for each batch."""

    problems: Tensor
    files: Tensor
    log_cublas_ms: Tensor
    starts: Tensor
    counts: Tensor
    configs: Tensor
    log_ms: Tensor

    @classmethod
    def of(cls, frame: pd.DataFrame, device: str) -> Self:
        frame = frame[np.isfinite(frame.ms)]
        if frame.empty:
            raise InvalidInput("the timings hold no config that launched")
        groups = frame.groupby([*PROBLEM, "file"], observed=True)
        order = np.lexsort((frame.ms.to_numpy(), groups.ngroup().to_numpy()))
        each = groups.cublas_ms.agg(["median", "size"]).reset_index()
        counts = each["size"].to_numpy()
        arrays = (
            codes(each[PROBLEM]).astype(np.float32),
            each.file.to_numpy(np.int64),
            np.log(each["median"].to_numpy(np.float32)),
            counts.cumsum() - counts,
            counts,
            codes(frame[CONFIG])[order],
            np.log(frame.ms.to_numpy())[order],
        )
        return cls(*(torch.tensor(array, device=device) for array in arrays))

    def __len__(self) -> int:
        return len(self.problems)

    def sample(self, which: Tensor, configs_each: int) -> Batch:
        """Mostly fast configs, since they decide the ranking."""
        draw = torch.rand(len(which), configs_each, device=which.device)
        counts, starts = self.counts[which, None], self.starts[which, None]
        # The longer a problem's list, the smaller the share of it that is fast.
        places = (draw ** (counts.log() / 2.4).clamp(min=1) * counts).long().minimum(counts - 1)
        log_ms = self.log_ms[starts + places]
        return Batch(which, self.configs[starts + places].float(), log_ms, log_ms - self.log_ms[starts])
