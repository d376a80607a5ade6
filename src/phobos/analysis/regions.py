"""The region of a kernel that may run before an op in the same CTA, and the region that may run after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from xdsl.ir import Operation

from phobos.ir.editing import Loop
from phobos.ir.walking import enclosing


def may_run_before(anchors: Iterable[Operation]) -> set[Operation]:
    """The ops that may run before any of the anchors: the earlier ones, and all that share a loop with one.

    The other side of a branch around an anchor is not among them, unless a loop repeats that branch.
    """
    return _on_one_side(anchors, lambda op: op.prev_op)


def may_run_after(anchors: Iterable[Operation]) -> set[Operation]:
    return _on_one_side(anchors, lambda op: op.next_op)


def may_run_after_in_iteration(op: Operation) -> set[Operation]:
    """As `may_run_after`, but without what follows the op only in a later iteration of its innermost loop."""
    found: set[Operation] = set()
    for inner in (op, *enclosing(op)):
        if isinstance(inner, Loop):
            return found | may_run_after([inner])
        while following := inner.next_op:
            found.update(following.walk())
            inner = following
    return found


def _on_one_side(anchors: Iterable[Operation], neighbour: Callable[[Operation], Operation | None]) -> set[Operation]:
    found: set[Operation] = set()
    passed: set[Operation] = set()  # the rest of their blocks has been found
    for anchor in anchors:
        for op in (anchor, *enclosing(anchor)):
            if op is not anchor and isinstance(op, Loop) and op not in found:
                found.update(op.walk())
            while op not in passed and (following := neighbour(op)):
                passed.add(op)
                found.update(following.walk())
                op = following
    return found
