"""Finds the pointwise kernel that a GEMM's template would absorb, and names its kind."""

from typing import Any, NamedTuple

from torch._inductor import config
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.dependencies import MemoryDep, extract_read_writes
from torch._inductor.scheduler import FusedSchedulerNode, SchedulerNode, refresh_group_node_dependencies
from torch._inductor.virtualized import V

_COSTLY = frozenset({"erf", "exp", "exp2", "expm1", "log", "log1p", "pow", "sigmoid", "tanh", "sin", "cos", "erfc"})
# These need many registers or loads of their own, and the model was never shown them.
_UNFIT = frozenset({"rand", "randn", "randint64", "indirect_indexing", "masked", "bucketize"})
_MOST_OPS = 48
_MOST_EXTRA_TENSORS = 2


class Epilogue(NamedTuple):
    kind: str = "none"
    node: Any = None


def find(scheduler: Any, call: Any, taken: set[Any]) -> Epilogue:
    """Work that Inductor has already folded into a reduction, as a residual into a norm, costs no kernel.

    So only a pointwise kernel counts. `taken` has those that later GEMMs have claimed.
    """
    if not config.epilogue_fusion or config.emulate_precision_casts:
        return Epilogue()
    (result,) = call.get_outputs()
    users = dict.fromkeys(
        scheduler.name_to_fused_node.get(user.node.get_name()) for user in result.users if not user.is_weak
    )
    for node in users:
        if node not in taken and _is_plain_pointwise(node) and _follows_in_step(scheduler, call, node):
            ops = {name: count for part in node.get_nodes() for name, count in part._body.op_counts.items()}
            extra = _full_tensors(scheduler, call, node) + (len(users) > 1) - 1
            if ops.keys().isdisjoint(_UNFIT) and sum(ops.values()) <= _MOST_OPS and extra <= _MOST_EXTRA_TENSORS:
                kinds = ("relu", "residual") if ops.keys().isdisjoint(_COSTLY) else ("gelu", "gated")
                return Epilogue(kinds[extra > 0], node)
    return Epilogue()


def merge_loops(node: Any) -> None:
    """Inductor does this next. Until then, 2.11 does not see that a 3-D activation reads a 2-D product in order."""
    if config.loop_ordering_after_fusion:
        for part in node.get_nodes():
            part.merge_loops()
        if isinstance(node, FusedSchedulerNode):
            refresh_group_node_dependencies(node)


def _is_plain_pointwise(node: Any) -> bool:
    return (
        type(node) in (SchedulerNode, FusedSchedulerNode)
        and not (node.is_reduction() or node.is_template() or node.has_aliasing_or_mutation())
        and all(V.graph.get_dtype(name).itemsize <= 4 for name in node.read_writes.buffer_names())
    )


def _follows_in_step(scheduler: Any, call: Any, node: Any) -> bool:
    """Whether `node` reads each element of the product just where it is made, and waits for nothing later."""
    name, size = call.node.get_name(), V.graph.sizevars.simplify(call.node.get_numel())
    at = call.node.get_layout().make_indexer()
    write: Any
    (write,) = extract_read_writes(lambda i, _: V.ops.store(name, at(i), ""), call.node.get_size(), ()).writes
    reads = [read for read in node.read_writes.reads if read.name == name]
    if not all(isinstance(read, MemoryDep) and read.normalize() == write.normalize() for read in reads):
        return False
    sources = (
        scheduler.name_to_buf[dep.name].defining_op_name() for dep in node.unmet_dependencies if dep.name != name
    )
    waits = any(call.get_name() in scheduler.name_to_fused_node[source].ancestors for source in sources)
    tiles = all(SIMDKernel.is_compatible(call.node.get_size(), part.get_ranges()) for part in node.get_nodes())
    return tiles and not waits and node.group[1][0] == size and not scheduler.will_fusion_create_cycle(call, node)


def _full_tensors(scheduler: Any, call: Any, node: Any) -> int:
    """How many tensors as large as the product `node` reads or writes, the product aside."""
    inside = node.get_operation_names()
    written = sum(any(user.node.get_name() not in inside for user in out.users) for out in node.get_outputs())
    size = node.group[1][0]
    rows = call.node.get_size()[-2]
    read = {
        dep.name
        for dep in node.read_writes.reads
        if isinstance(dep, MemoryDep) and dep.get_numel() == size and rows != 1
    }
    return int(written + len(read - {call.node.get_name()}))
