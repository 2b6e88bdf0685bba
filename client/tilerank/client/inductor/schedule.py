"""The scheduler pass: ranks a graph's GEMMs in one round trip, and puts Triton kernels where they win."""

import dataclasses
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor.virtualized import V

from tilerank.client import policy
from tilerank.client.inductor import epilogue, gemm, precompile, surgery, templates, timing
from tilerank.client.inductor.hook import MARK, Handler, Offer
from tilerank.client.report import CUBLAS, Candidate, Decision, log, warn_once
from tilerank.client.session import Session
from tilerank.core.configs import Config, ConfigList, launches
from tilerank.core.problem import Problem
from tilerank.core.ranking import Ranking

# Launches anywhere. Taken only where cuBLAS is forbidden and the ranking has no config.
_LAST_RESORT = Config(32, 32, 16, 1, 2)


@dataclass(frozen=True)
class _Kind:
    """GEMMs of one kind get one decision."""

    probes: tuple[Problem, ...]
    offer: Offer
    tma: bool
    splits: tuple[int, ...]
    shared_bytes: int


def choose_kernels(handler: Handler, nodes: list[Any]) -> list[Any]:
    began = time.perf_counter()
    scheduler = V.graph.scheduler
    left_alone: Counter[str] = Counter()
    try:
        sites = _sites(scheduler, nodes, left_alone)
        decisions = _decide(handler.session, sites)
    except Exception as error:  # Nothing has changed yet, so the graph is still a plain compile's.
        log.debug("ranking failed", exc_info=True)
        warn_once(f"keeping cuBLAS, after {type(error).__name__}: {error}")
        return nodes
    swaps = [(site, d.chosen) for kind, d in decisions.items() if d.chosen != CUBLAS for site in sites[kind]]
    if swaps:
        handler.swapped = True
        nodes = surgery.swap(scheduler, nodes, swaps)
        precompile.after_codegen(scheduler)
    if decisions or left_alone:
        handler.session.finish(list(decisions.values()), left_alone, time.perf_counter() - began)
    return nodes


def _sites(scheduler: Any, nodes: list[Any], left_alone: Counter[str]) -> dict[_Kind, list[surgery.Site]]:
    sites: dict[_Kind, list[surgery.Site]] = {}
    taken: set[Any] = set()
    # Backwards, so that of two GEMMs that feed one kernel, as in a gated activation, the later one takes it.
    for call in reversed(nodes):
        choice = getattr(call.node, "annotations", {}).get("ktc") if call.is_extern() else None
        if not (offer := choice and choice.annotations.get(MARK)):
            continue
        inputs = gemm.inputs_of(call.node, offer.op)
        try:
            probes = gemm.probes(call.node, inputs, offer.op)
            if probes[0].dtype == "tf32" and not templates.allows_tf32(inputs, offer.op) and offer.allow_cublas:
                raise gemm.Unsupported("Inductor would not use TF32 at this size")
        except gemm.Unsupported as reason:
            left_alone[str(reason)] += 1
            continue
        follower = epilogue.find(scheduler, call, taken)
        taken.add(follower.node)
        op, kind = probes[0].op, follower.kind
        if op == "addmm" and not gemm.has_own_bias(inputs):
            op, kind = "mm", "gated" if kind in ("gelu", "gated") else "residual"
        static = len(probes) == 1
        key = _Kind(
            tuple(dataclasses.replace(probe, op=op, epilogue=kind) for probe in probes),
            offer,
            static and templates.allows_tma(inputs),
            tuple(templates.k_splits(inputs, offer.op))
            if static and offer.allow_cublas and offer.configs is None
            else (),
            gemm.card(inputs).shared_memory_per_block_optin,
        )
        sites.setdefault(key, []).append(surgery.Site(call, inputs, offer.op, follower.node))
    return dict(reversed(sites.items()))


def _decide(session: Session, sites: dict[_Kind, list[surgery.Site]]) -> dict[_Kind, Decision]:
    deterministic = inductor_config.deterministic or torch.are_deterministic_algorithms_enabled()
    top_k = 1 if deterministic else session.settings.top_k
    rankings = _rank(session, list(sites), max(top_k or 0, policy.SHORT_LIST))
    decisions = {
        kind: Decision(kind.probes[0], probes[0], _trusted(session, kind, probes), len(sites[kind]))
        for kind, probes in rankings.items()
    }

    def hold(contests: dict[_Kind, list[Candidate]]) -> None:
        contests = {kind: candidates for kind, candidates in contests.items() if len(candidates) > 1}
        measured = timing.measure([(sites[kind][0], candidates) for kind, candidates in contests.items()])
        for kind, times in zip(contests, measured, strict=True):
            decisions[kind].measured_ms |= times
            decisions[kind].chosen = min(times, key=times.__getitem__, default=decisions[kind].chosen)

    timeable = {k: d for k, d in decisions.items() if top_k != 1 and len(k.probes) == 1 and d.ranking.source != "table"}
    hold({k: policy.to_time(d, top_k, k.splits, allow_cublas=k.offer.allow_cublas) for k, d in timeable.items()})
    if top_k and session.settings.wide:
        hold({kind: policy.regrouped(decision) for kind, decision in timeable.items() if kind.offer.configs is None})
    return decisions


def _rank(session: Session, kinds: list[_Kind], count: int) -> dict[_Kind, list[Ranking]]:
    """Kinds differ in their candidates only under a user's own choices class, so this is one call as a rule."""
    if not all(kind.tma for kind in kinds):
        count *= 4  # Enough should be left once the TMA configs are struck out.
    rankings = {}
    for configs in dict.fromkeys(kind.offer.configs for kind in kinds if kind.offer.configs != ()):
        alike = [kind for kind in kinds if kind.offer.configs == configs]
        problems = [probe for kind in alike for probe in kind.probes]
        known = session.rank(problems, count, ConfigList.of(configs) if configs else None)
        for kind in (kind for kind in alike if known.keys() >= set(kind.probes)):
            rankings[kind] = [_usable(known[probe], probe, kind) for probe in kind.probes]
    return rankings


def _trusted(session: Session, kind: _Kind, probes: list[Ranking]) -> Candidate:
    problem, allow_cublas = kind.probes[0], kind.offer.allow_cublas
    if config := policy.trusted(probes, allow_cublas=allow_cublas, fused=problem.epilogue != "none"):
        return config
    if not allow_cublas:
        return _LAST_RESORT
    return recorded if (recorded := session.recorded_splits(problem)) in kind.splits else CUBLAS


def _usable(ranking: Ranking, problem: Problem, kind: _Kind) -> Ranking:
    """Holds a ranking to this very card and these very operands, whatever its source believed."""

    def usable(config: Config) -> bool:
        return (kind.tma or config.template != "tma") and launches(config, problem, kind.shared_bytes)

    return ranking._replace(choices=tuple(c for c in ranking.choices if c.config is None or usable(c.config)))
