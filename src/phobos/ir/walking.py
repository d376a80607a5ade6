"""What every analysis asks of the IR: what lies inside and around an op, and which memory it touches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.frozen import frozen
from phobos.ir.gpu.pipelines import CopyOp
from phobos.ir.tile import ops
from phobos.ir.types import MemoryType

Structured = scf.IfOp | scf.ForOp | scf.WhileOp
Node = TypeVar("Node", bound=Hashable)


def blocks_of(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def ops_in(root: Operation) -> list[Operation]:
    """`root` and all that is nested in it, in order. It is `list(root.walk())`, without its nested generators."""
    found = [root]

    def add_nested(outer: Operation) -> None:
        for block in blocks_of(outer):
            op = block.first_op
            while op is not None:
                found.append(op)
                if op.regions:
                    add_nested(op)
                op = op.next_op

    add_nested(root)
    return found


def enclosing(op: Operation) -> Iterator[Operation]:
    """The loops and branches around `op`, innermost first."""
    while isinstance(parent := op.parent_op(), Structured):
        yield parent
        op = parent


def ops_after(op: Operation) -> list[Operation]:
    """The ops that follow it in its block, with the terminator."""
    found = []
    while later := op.next_op:
        found.append(later)
        op = later
    return found


def post_order(roots: Iterable[Node], sources: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Each node under the roots once, after its sources. They must form no cycle.

    Values form a DAG. Plain recursion would visit the start of `x = x + x`, repeated n times, 2^n times.
    """
    found: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            pending.append((node, True))
            pending += [(source, False) for source in sources(node)][::-1]
    return list(found)


@frozen
class Access:
    op: Operation
    root: SSAValue  # a tensor, a workspace or a buffer
    reads: bool
    writes: bool


def root_of(memory: SSAValue) -> SSAValue:
    while isinstance(memory.owner, ops.ViewOp):
        memory = memory.owner.memory
    return memory


def access_of(op: Operation) -> Access | None:
    """What the op does to a memory, or None. Every op that touches one has it as its first operand."""
    first = next(iter(op.operands), None)
    if first is None or not isinstance(first.type, MemoryType) or isinstance(op, ops.ViewOp):
        return None
    if isinstance(op, CopyOp):
        return Access(op, root_of(op.memory), reads=True, writes=False)
    atomic = "atomic" in op.attributes
    return Access(op, root_of(first), reads=atomic or bool(op.results), writes=atomic or not op.results)


def accesses_in(op: Operation) -> Iterator[Access]:
    """The accesses of `op`, and of all that is nested in it."""
    return filter(None, map(access_of, ops_in(op)))
