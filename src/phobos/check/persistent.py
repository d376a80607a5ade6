"""Persistent kernels: what differs among their CTAs, and where those must meet at a grid barrier."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.check.context import Context, site_of
from phobos.check.dataflow import Mark, Marks, controls
from phobos.check.ownership import Ownership, Sharing
from phobos.check.synchronization import meet_on_launchers_words
from phobos.check.values import Site
from phobos.diagnostics import CompileError, Remark
from phobos.ir.tile import flags, ops, threads
from phobos.ir.types import memory_of
from phobos.ir.walking import Access, accesses_in, blocks_of


def differing(cx: Context) -> Marks:
    """Marks what may differ among CTAs."""
    stores = [access for op in cx.body.ops for access in accesses_in(op) if access.writes]

    def rule(op: Operation, value: SSAValue, mark: Mark, marks: Marks) -> Mark:
        if isinstance(op, threads.AtomicOp) or (isinstance(op, ops.ContextOp) and op.field.data.startswith("block.")):
            return Mark(1, op)
        if isinstance(op, ops.AllocOp):
            return max((of_store(marks, s.op) for s in stores if s.root is value), key=lambda m: m.level, default=mark)
        return mark

    return Marks(cx.body, rule)


def of_store(marks: Marks, op: Operation) -> Mark:
    """Whether CTAs differ in what this op writes, or in where or whether it does."""
    if flags.ATOMIC.of(op):
        return Mark(1, op)
    return max(marks.highest(op.operands), marks.control(op)[0], key=lambda mark: mark.level)


def place_meetings(cx: Context, marks: Marks) -> None:
    """Needs: the per-thread ops are marked."""
    if cx.header.blocks:
        for op, clash in _plan(cx, marks, Ownership(cx.body, cx.header.blocks, cx.header.threads)).items():
            _meet_before(cx, op, clash)
    meetings = [op for op in cx.body.walk() if isinstance(op, threads.GridBarrierOp)]
    if cx.header.grid_barriers and (wanted := cx.header.grid_barriers[0]) != len(meetings):
        message = f"`@grid_barriers` insists on {wanted}, and the kernel has {len(meetings)}"
        notes = tuple((site_of(op).span, "there is a grid barrier before this") for op in meetings)
        raise CompileError(cx.header.grid_barriers[1], message, notes=notes)


Pending = frozenset[Access]
Clash = tuple[Access, Access]  # the earlier access, and the later one


def _plan(cx: Context, marks: Marks, ownership: Ownership) -> dict[Operation, Clash]:
    """The ops that need a grid barrier before them.

    Doubtful cases get one too, unless the program leaves no room for it. Then they get a warning, not an error.
    """
    careful = _Meetings(cx, marks, ownership, Sharing.DOUBTFUL)
    careful.block(cx.body, frozenset())
    count = len(careful.planned) + sum(isinstance(op, threads.GridBarrierOp) for op in cx.body.walk())
    breaks_count = cx.header.grid_barriers and cx.header.grid_barriers[0] != count
    if not careful.impossible and not breaks_count:
        return careful.planned
    trusting = _Meetings(cx, marks, ownership, Sharing.POSSIBLE)
    trusting.block(cx.body, frozenset())
    for old, new in trusting.impossible:
        message = f"this needs a grid barrier, as {_reason(cx, old)}, but some CTAs have jumped past it"
        raise site_of(new.op).error(message, "put the CTA's own work under an `if`, in place of the jump")
    for old, new in [*careful.planned.values(), *careful.impossible]:
        if ownership.sharing(old.op, new.op) == Sharing.DOUBTFUL:
            message = f"if a position wraps or a run starts past its row, {_reason(cx, old)}"
            help = "a grid barrier is placed here unless `@grid_barriers` or an earlier jump rules it out"
            cx.warn(site_of(new.op), "grid barrier", message, help)
    return trusting.planned


def _reason(cx: Context, old: Access) -> str:
    verb = "wrote" if old.writes else "read"
    return f"another CTA may touch what line {site_of(old.op).span.line} {verb} in `{cx.memory_names[old.root]}`"


def _meet_before(cx: Context, op: Operation, clash: Clash) -> None:
    old, new = clash
    span = site_of(new.op).span
    with cx.before(op):
        cx.at(Site(span, statement=-len(cx.remarks) - 1))
        meet_on_launchers_words(cx)
    cx.remarks.append(Remark(span, "grid barrier", f"all CTAs meet before this, because {_reason(cx, old)}"))


def _statement_of(op: Operation) -> Operation | int:
    """The author's branch or loop, or else the number of the statement that the op is a step of."""
    number = site_of(op).statement
    return op if any(site_of(inner).statement != number for inner in op.walk()) else number


@dataclass
class _Meetings:
    """Walks the statements that all CTAs run alike, with the accesses made since the last grid barrier."""

    cx: Context
    marks: Marks
    ownership: Ownership
    threshold: Sharing  # from which two accesses need a grid barrier
    planned: dict[Operation, Clash] = field(default_factory=dict)  # by the op that the barrier stands before
    impossible: list[Clash] = field(default_factory=list)  # where some CTAs have jumped past the place
    # What each loop left pending, since the last barrier was planned. Or each loop of a nest would double the work.
    known: dict[tuple[Operation, Pending], Pending] = field(default_factory=dict)

    def block(self, block: Block, pending: Pending, may_meet: bool = True) -> Pending:
        for _, group in itertools.groupby(list(block.ops), _statement_of):
            pending = self.statement(list(group), pending, may_meet)
        return pending

    def statement(self, steps: list[Operation], pending: Pending, may_meet: bool) -> Pending:
        op = steps[0]
        if any(isinstance(step, threads.GridBarrierOp) for step in steps):
            return frozenset()
        if op in self.planned:
            pending = frozenset()
        is_alike = _statement_of(op) is op and not (flags.VARYING.of(op) or self.marks.highest(controls(op)).level)
        if is_alike and isinstance(op, scf.IfOp):
            return frozenset().union(*(self.block(inner, pending, may_meet) for inner in blocks_of(op)))
        if is_alike:
            if (op, pending) not in self.known:
                self.known[op, pending] = self.loop(op, pending, may_meet)
            return self.known[op, pending]
        touches = [access for step in steps for access in accesses_in(step) if memory_of(access.root).space == "global"]
        if clash := self.clash(pending, touches):
            self.meet(op, clash, may_meet)
            pending = frozenset()
        if op in self.cx.guards:  # the statements that follow a jump
            self.block(op.regions[0].block, frozenset(), may_meet=False)
        return pending | frozenset(touches)

    def loop(self, loop: Operation, pending: Pending, may_meet: bool) -> Pending:
        """What came before is waited for once, before the loop. Then iterations run until one leaves nothing new."""
        touches = [access for access in accesses_in(loop) if memory_of(access.root).space == "global"]
        inside = [op for op in loop.walk() if op is not loop]
        meets = any(isinstance(op, threads.GridBarrierOp) or op in self.planned for op in inside)
        if not meets and (clash := self.clash(pending, touches)) and not self.clash(frozenset(touches), touches):
            self.meet(loop, clash, may_meet)
            pending = frozenset()
        while True:
            *test, body = blocks_of(loop)
            leaving = self.block(test[0], pending, may_meet) if test else pending
            after = self.block(body, leaving, may_meet)
            if after <= pending:
                return leaving
            pending |= after

    def clash(self, pending: Pending, touches: list[Access]) -> Clash | None:
        ordered = sorted(pending, key=lambda access: (site_of(access.op).statement, site_of(access.op).span.column))
        return next(((old, new) for new in touches for old in ordered if self.conflict(old, new)), None)

    def conflict(self, old: Access, new: Access) -> bool:
        if old.root is not new.root or not (old.writes or new.writes):
            return False
        if all(flags.ATOMIC.of(access.op) or isinstance(access.op, threads.AtomicOp) for access in (old, new)):
            return False
        return self.ownership.sharing(old.op, new.op) >= self.threshold

    def meet(self, op: Operation, clash: Clash, may_meet: bool) -> None:
        if may_meet:
            self.planned[op] = clash
            self.known.clear()
        else:
            self.impossible.append(clash)
