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
        inputs = gemm.inputs_of(call.node)
        try:
            probes = gemm.probes(call.node, inputs, offer.op)
            if probes[0].dtype == "tf32" and not templates.allows_tf32(inputs, offer.op) and offer.allow_cublas:
                raise gemm.Unsupported("Inductor would not use TF32 at this size")
        except gemm.Unsupported as reason:
            left_alone[str(reason)] += 1
            continue
        follower = epilogue.find(scheduler, call, taken)
        taken.add(follower.node)
        op, kind = offer.op, follower.kind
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
    # Kinds differ in their candidates only under a user's own choices class, so this is one call as a rule.
    wanted: dict[tuple[Config, ...] | None, list[Problem]] = {}
    for kind in sites:
        if kind.offer.configs != ():
            wanted.setdefault(kind.offer.configs, []).extend(kind.probes)
    count = max(top_k or 0, policy.SHORT_LIST)
    ranked = {
        some: session.rank(problems, count, ConfigList.of(some) if some else None) for some, problems in wanted.items()
    }

    decisions: dict[_Kind, Decision] = {}
    contests: dict[_Kind, list[Candidate]] = {}
    for kind, where in sites.items():
        known = ranked.get(kind.offer.configs, {})
        if not all(probe in known for probe in kind.probes):
            continue
        probes = [_usable(known[probe], probe, kind) for probe in kind.probes]
        problem, ranking = kind.probes[0], probes[0]
        allow_cublas = kind.offer.allow_cublas
        pick = policy.trusted(probes, allow_cublas=allow_cublas, fused=problem.epilogue != "none")
        chosen = pick or (CUBLAS if allow_cublas else _LAST_RESORT)
        if chosen == CUBLAS and (recorded := session.recorded_splits(problem)) in kind.splits:
            chosen = recorded
        decisions[kind] = Decision(problem, ranking, chosen, len(where))
        if len(probes) == 1 and top_k != 1 and ranking.source != "table":
            rivals: list[Candidate] = [
                *(c.config for c in policy.to_time(ranking, top_k) if c.config),
                *policy.spread(kind.splits),
            ]
            if rivals:
                contests[kind] = list(dict.fromkeys([*([CUBLAS] if allow_cublas else []), chosen, *rivals]))

    def hold(contests: dict[_Kind, list[Candidate]]) -> None:
        measured = timing.measure([(sites[kind][0], candidates) for kind, candidates in contests.items()])
        for kind, times in zip(contests, measured, strict=True):
            decisions[kind].measured_ms |= times
            decisions[kind].chosen = min(times, key=times.__getitem__, default=decisions[kind].chosen)

    hold(contests)
    if top_k and session.settings.wide:
        again = {k: policy.regrouped(d.problem, d.measured_ms) for k, d in decisions.items() if k.offer.configs is None}
        hold({kind: [decisions[kind].chosen, *configs] for kind, configs in again.items() if configs})
    return decisions


def _usable(ranking: Ranking, problem: Problem, kind: _Kind) -> Ranking:
    """Holds a ranking to this very card and these very operands, whatever its source believed."""

    def usable(config: Config) -> bool:
        return (kind.tma or config.template != "tma") and launches(config, problem, kind.shared_bytes)

    return ranking._replace(choices=tuple(c for c in ranking.choices if c.config is None or usable(c.config)))
