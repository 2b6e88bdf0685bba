"""Replaces a cuBLAS call in the scheduler's graph, as Inductor does when it finalises an autotuned GEMM."""

from typing import Any, NamedTuple
from unittest import mock

from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from tilerank.client.inductor import epilogue, templates
from tilerank.client.report import Candidate, log
from tilerank.core.configs import Config


class Site(NamedTuple):
    """`call` is the scheduler's cuBLAS node, and `follower` the pointwise node that a template would absorb."""

    call: Any
    inputs: Any
    op: str
    follower: Any


def swap(scheduler: Any, nodes: list[Any], swaps: list[tuple[Site, Candidate]]) -> list[Any]:
    scheduler.nodes = nodes
    places = {node: place for place, node in enumerate(nodes)}
    pairs = []
    for site, chosen in swaps:
        old = site.call
        scheduler._replace_node(_buffer(site, chosen), old.node, places[old], old)
        new = nodes[places[old]]
        # Keep any ordering that the old node had beyond its operands.
        for dep in old.unmet_dependencies:
            if dep.name not in new.read_writes.buffer_names():
                new.add_fake_dep(dep)
        if hasattr(scheduler, "node_to_stream") and old in scheduler.node_to_stream:
            scheduler.node_to_stream[new] = scheduler.node_to_stream[old]
        if site.follower and isinstance(chosen, Config):
            pairs.append((new, site.follower))

    remaining = OrderedSet(nodes)
    for template, follower in pairs:
        # Inductor compares accesses by their form, so both sides need the same one.
        epilogue.merge_loops(follower)
        template.read_writes.writes = OrderedSet(write.normalize() for write in template.read_writes.writes)
        if scheduler.can_fuse(template, follower) and not scheduler.will_fusion_create_cycle(template, follower):
            scheduler.fuse_two_nodes(template, follower, remaining)
        else:
            log.debug("Inductor would not fuse %s with %s", template.get_name(), follower.get_name())
    ordered: list[Any] = scheduler.topological_sort_schedule(sorted(remaining, key=lambda node: node.min_order))
    return ordered


def trial_node(scheduler: Any, site: Site, config: Config) -> Any:
    """A template node under the call's name that is not part of the graph, to generate a kernel from."""
    graph, buffer = V.graph, _buffer(site, config)
    del graph.name_to_buffer[graph.buffers.pop().get_name()]
    del graph.name_to_op[graph.operations.pop().get_operation_name()]
    buffer.name, buffer.operation_name = site.call.node.get_name(), site.call.node.get_operation_name()
    return scheduler.create_scheduler_node(buffer)


def _buffer(site: Site, chosen: Candidate) -> Any:
    old = site.call.node
    # Templates expect to be rendered during lowering, when there is no scheduler yet.
    with mock.patch.object(V.graph, "scheduler", None), ir.IRNode.current_origins(old.origins):
        if isinstance(chosen, Config):
            caller = templates.triton(site.inputs, site.op, chosen, old.layout)
        else:
            caller = templates.decompose_k(site.inputs, chosen, old.layout)
        buffer = caller.output_node().data.data
    buffer.origin_node = old.origin_node
    return buffer
