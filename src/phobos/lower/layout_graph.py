"""The graph along which layouts spread. `lower.layouts` explains the inference as a whole.

Each tile in registers is a node. Each link of an op's rule is an edge, whose function derives one end's layout from the
other's. Edges that work both ways are *ties*, and are followed first. The others, from a large tile to one that is
reduced from it or broadcast to it, are *projections*.
"""

from __future__ import annotations

import itertools
from collections import deque

from xdsl.ir import Operation, SSAValue

from phobos.ir.editing import Loop, closure, flows
from phobos.ir.gpu.layout_rules import Derive, Link, in_registers, rule_of, same
from phobos.ir.gpu.ops import ConvertLayoutOp
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.types import is_tile
from phobos.ir.walking import blocks_of
from phobos.layout.registers import Layout

Edge = tuple[SSAValue, Derive]
MOST_STEPS = 32  # of a cheap tile, which are computed again for each use


class LayoutGraph:
    def __init__(self, kernel: Kernel) -> None:
        self.ops = list(kernel.func.walk())
        self.rules = {op: rule_of(op) for op in self.ops}
        self.cheap = _cheap_tiles(self.ops)
        self.ties: dict[SSAValue, list[Edge]] = {}
        self.projections: dict[SSAValue, list[Edge]] = {}
        self.twins: dict[SSAValue, SSAValue] = {}  # a loop's result and its body's argument are the same registers
        self.layouts: dict[SSAValue, Layout] = {}  # those that have been decided so far
        for op in self.ops:
            self._link(op)

    def _link(self, op: Operation) -> None:
        if isinstance(op, Loop):
            for result, argument in zip(op.results[::-1], blocks_of(op)[-1].args[::-1], strict=False):
                self.twins |= {result: argument, argument: result}
        for value, feeds in flows(op):
            for user, index in feeds:
                self._connect(value, user.operands[index], Link(same, same))
        for index, link in self.rules[op].links.items():
            for result in op.results:
                self._connect(op.operands[index], result, link)
        for a, b in itertools.combinations(self.rules[op].alike, 2):
            self._connect(op.operands[a], op.operands[b], Link(same, same))
        if isinstance(op, ConvertLayoutOp):
            self._connect(op.source, op.result, Link(forward=same))

    def _connect(self, operand: SSAValue, result: SSAValue, link: Link) -> None:
        if in_registers(operand) and operand not in self.cheap and result not in self.cheap:
            edges = self.ties if link.is_two_way else self.projections
            edges.setdefault(operand, []).append((result, link.forward))
            edges.setdefault(result, []).append((operand, link.backward))

    def tied_to(self, value: SSAValue) -> list[SSAValue]:
        """It, and the tiles with no layout yet that two-way links lead to."""

        def neighbours(tile: SSAValue) -> list[SSAValue]:
            return [other for other, _ in self.ties.get(tile, []) if other not in self.layouts]

        return list(closure([value], neighbours))

    def reached(self, value: SSAValue, layout: Layout) -> dict[SSAValue, Layout]:
        """What two-way links would make of the layout, for the tiles that have none yet."""
        reached, pending = {value: layout}, [value]
        while pending:
            tile = pending.pop()
            for other, derive in self.ties.get(tile, []):
                if other not in reached and other not in self.layouts and (derived := derive(reached[tile])):
                    reached[other] = derived
                    pending.append(other)
        return reached

    def reaches_all(self, value: SSAValue, layout: Layout) -> bool:
        """Whether the layout would spread to all tiles that are tied to the value."""
        return len(self.reached(value, layout)) == len(self.tied_to(value))

    def spread(self, seeds: list[tuple[SSAValue, Layout]]) -> None:
        self.layouts |= self.spreading(seeds)

    def spreading(self, seeds: list[tuple[SSAValue, Layout]]) -> dict[SSAValue, Layout]:
        """What all links would make of these layouts, for the tiles that have none yet."""
        found: dict[SSAValue, Layout] = {}
        near, far = deque(seeds), deque[tuple[SSAValue, Layout]]()
        while near or far:
            value, layout = (near or far).popleft()
            if value not in self.layouts and value not in found:
                found[value] = layout
                if value in self.twins:
                    near.appendleft((self.twins[value], layout))
                for queue, edges in (near, self.ties), (far, self.projections):
                    for other, derive in edges.get(value, []):
                        if other not in self.layouts and other not in found and (derived := derive(layout)):
                            queue.append((other, derived))
        return found


def _cheap_tiles(everything: list[Operation]) -> set[SSAValue]:
    """The tiles that a few steps make from `iota` and scalars alone. They stay out of the graph."""
    steps_to: dict[SSAValue, int] = {}
    for op in everything:
        if isinstance(op, ops.IotaOp | ops.ElementwiseOp | ops.TransposeOp) and in_registers(op.result):
            steps = 1 + max((steps_to.get(arg, MOST_STEPS) for arg in op.operands if is_tile(arg)), default=0)
            if steps <= MOST_STEPS:
                steps_to[op.result] = steps
    return set(steps_to)
