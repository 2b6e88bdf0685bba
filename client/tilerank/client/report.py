"""What the plugin tells its user: a line for each thing that it leaves alone and, on request, its decisions."""

import functools
import logging
from collections import Counter
from dataclasses import dataclass, field

from tilerank.core.configs import Config
from tilerank.core.problem import Problem
from tilerank.core.ranking import Ranking

log = logging.getLogger("tilerank")

# A Triton config, or cuBLAS with K cut into this many parts.
Candidate = Config | int
CUBLAS = 1


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("tilerank: %s", message)


@dataclass
class Decision:
    """One distinct GEMM of a graph, which occurs `count` times there."""

    problem: Problem
    ranking: Ranking
    chosen: Candidate
    count: int = 1
    measured_ms: dict[Candidate, float] = field(default_factory=dict)


def candidate_name(candidate: Candidate | None) -> str:
    if isinstance(candidate, Config):
        return str(candidate)
    return "cuBLAS" if candidate in (None, CUBLAS) else f"decompose_k, {candidate} splits"


def describe(decisions: list[Decision], left_alone: Counter[str], seconds: float) -> str:
    lines = []
    for decision in decisions:
        times = f", {decision.count} times" if decision.count > 1 else ""
        lines.append(f"{decision.problem} (source: {decision.ranking.source}{times})")
        lines.append(f"    {'kernel':<44}{'predicted ms':>13}{'measured ms':>13}")
        predicted = {config or CUBLAS: ms for config, ms in decision.ranking.choices}
        shown = {CUBLAS, decision.chosen, *list(predicted)[:3], *decision.measured_ms}
        for candidate in (c for c in predicted | decision.measured_ms if c in shown):
            figures = "".join(
                f"{ms[candidate]:13.4f}" if candidate in ms else " " * 13 for ms in (predicted, decision.measured_ms)
            )
            lines.append(
                f"  {'*' if candidate == decision.chosen else ' '} {candidate_name(candidate):<44}{figures}".rstrip()
            )
    lines += [f"{count} left to cuBLAS: {reason}" for reason, count in left_alone.items()]
    triton = sum(d.count for d in decisions if isinstance(d.chosen, Config))
    lines.append(
        f"tilerank: {sum(d.count for d in decisions) + left_alone.total()} GEMMs, {len(decisions)} ranked, "
        f"{sum(bool(d.measured_ms) for d in decisions)} timed, {triton} on Triton, in {seconds:.2f} s"
    )
    return "\n".join(lines)
