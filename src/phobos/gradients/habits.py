"""Undoes a habit that makes a kernel seem to depend on its tiles: masking only the tiles that the mask cuts through.

    if col + BC > row { s = where(col + iota(-1) <= row + iota(-2), s, -inf) }

Where the test fails the mask holds throughout, so the `where` alone gives the same.
"""

from __future__ import annotations

from phobos.gradients import masks
from phobos.gradients.integers import inequality, poly, proves
from phobos.gradients.nodes import Node
from phobos.gradients.ranges import forward_size


def without_skipped_masks(old: Node, new: Node) -> Node:
    if new.op != "select" or new.args[0].shape:
        return new
    for holds in True, False:
        masking, plain = new.args[1:] if holds else new.args[:0:-1]
        if masking.op == "select" and plain in masking.args[1:]:
            tests = masks.conditions(masking.args[0], masking.args[1] is plain)
            goals, facts = [*map(inequality, tests)], map(inequality, masks.conditions(new.args[0], not holds))
            known = [poly(forward_size(fact.node)) for fact in facts if fact is not None]
            if all(goal is not None and proves(poly(forward_size(goal.node)), known) for goal in goals):
                return masking
    return new
