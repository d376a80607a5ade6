"""What a kernel does to memory, and in which of its regions.

Passes move loads: up, into a producer or a prepass, and down, to where the tile is used. A load gives the same tile
anywhere between the kernel's start and its last use, unless one of these may run in that region:

    a write that may alias it    of the same tensor, or of one that `Options.overlaps` pairs with it
    an acquire                   a synchronizing op whose result the kernel can see. It may tell of anyone's writes.
    any other synchronizing op   only if the kernel writes such memory somewhere, as then another of its CTAs may have

What runs later does not matter, so a split-K GEMM keeps its producer:

    for k: acc += dot(A[..], B[..])          nothing comes before these loads: they may run ahead
    W[part, ..] = acc
    if atomic_add(Done, tile, 1) == last:    an acquire
        C[..] = W[0, ..] + W[1, ..]          these stay where they are

In a loop, each op may run before every other. There are two exceptions.

- The tile scheduler's loop. Its tiles are different CTAs of the author's grid, and nothing that one CTA does orders the
  start of another. So a persistent producer may run into the next tile while the consumers still store and count the
  last. That fails only if CTAs wait for each other: see `Effects.ctas_may_wait`.
- The author's own loop over tiles, as in stream-K. A count that ends one iteration waits for nothing. If the next loads
  the same slices whatever the count was, of a tensor that the kernel never writes, it cannot be relying on that count.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.regions import may_run_after, may_run_after_in_iteration, may_run_before
from phobos.contract import Parameter
from phobos.ir.builder import constant_of
from phobos.ir.editing import closure, controls, find, in_loop, users
from phobos.ir.kernel import Kernel
from phobos.ir.tile import flags, ops, threads
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.types import MemoryType, is_tile
from phobos.ir.walking import access_of, accesses_in, enclosing, post_order, root_of
from phobos.options import Options


def tensor_uses(kernel: Kernel) -> tuple[set[str], set[str]]:
    """The names of the tensors that are read, and of those that are written."""
    read: set[str] = set()
    written: set[str] = set()
    for access in accesses_in(kernel.func):
        if isinstance(access.root, BlockArgument):
            name = kernel.parameters[access.root.index].name
            if access.reads:
                read.add(name)
            if access.writes:
                written.add(name)
    return read, written


def describe_parameters(kernel: Kernel) -> list[Parameter]:
    """The kernel's parameters, as the contract lists them."""
    read, written = tensor_uses(kernel)
    described: list[Parameter] = []
    for p in kernel.parameters:
        described.append({"name": p.name, "kind": "scalar" if p.shape is None else "tensor", "dtype": p.dtype.name})
        if p.shape is not None:
            described[-1].update({"shape": list(p.shape), "read": p.name in read, "written": p.name in written})
    return described


def is_acquire(op: Operation) -> bool:
    return bool(op.results) and flags.SYNCHRONIZES.of(op)


def _is_count(op: Operation) -> bool:
    """Whether it adds to a counter. Adding 0 is a way to poll."""
    return isinstance(op, threads.AtomicOp) and op.kind.data == "add" and constant_of(op.values[0]) != 0


def _is_steered_by(read: Operation, written: set[SSAValue]) -> bool:
    """Whether what was read from these roots decides where the read is, or whether it is made or used."""
    conditions = [value for op in _lifetime(read) for outer in enclosing(op) for value in controls(outer)]
    owners = [value.owner for value in closure([*read.operands, *conditions])]
    accesses = [access_of(owner) for owner in owners if isinstance(owner, Operation)]
    return any(access and (access.root in written or is_acquire(access.op)) for access in accesses)


def _lifetime(read: Operation) -> list[Operation]:
    """The read, and the ops to which a pass may move it down: those that use its tile, or one computed from that."""

    def later(op: Operation) -> list[Operation]:
        if isinstance(op, ops.DotOp | ops.ReduceOp | CombiningOp):  # these are never computed again
            return []
        passed_on = [value for value in op.results if is_tile(value) or isinstance(value.type, MemoryType)]
        return [user for value in passed_on for user in users(value)]

    return post_order([read], later)


class Effects:
    def __init__(self, kernel: Kernel, options: Options) -> None:
        self._kernel = kernel
        self._overlaps = options.overlaps

    def name(self, root: SSAValue) -> str | None:
        return self._kernel.parameters[root.index].name if isinstance(root, BlockArgument) else None

    def overlap(self, a: SSAValue, b: SSAValue) -> bool:
        """Whether different positions of these roots may be one address."""
        pair = self.name(a), self.name(b)
        return pair in self._overlaps or pair[::-1] in self._overlaps

    def may_alias(self, a: SSAValue, b: SSAValue) -> bool:
        return a is b or self.overlap(a, b)

    def written_in(self, op: Operation, memory: SSAValue) -> bool:
        """Whether anything in `op` may change what `memory` holds, or makes another CTA's change visible."""
        return self._may_change(op.walk(), root_of(memory))

    def may_run_ahead(self, load: ops.SliceOp) -> bool:
        """Whether the load gives the same tile at any time from the CTA's start to the tile's last use."""
        if self.read_only(load.memory):
            return True
        return not self._may_change(may_run_before(_lifetime(load)), root_of(load.memory))

    def read_only(self, memory: SSAValue) -> bool:
        """Whether the kernel never writes the memory, and has finished reading it before any acquire."""
        return not self._changing({root_of(memory)})

    def read_only_tensors(self) -> set[SSAValue]:
        tensors = set[SSAValue](self._kernel.body.args)
        return tensors - self._changing(tensors)

    def may_follow_acquire(self, op: Operation) -> bool:
        return any(map(is_acquire, may_run_before([op])))

    @property
    def ctas_may_wait(self) -> bool:
        """Whether a CTA may wait for another: at a grid barrier, or in a loop that polls.

        The grid must then be launched as it is. In another order, or with several tiles to a CTA, the tile that is
        waited for might never start. A count that no `while` repeats lets each CTA end whatever the others do.
        """
        for op in find(self._kernel.func, threads.AtomicOp):
            in_while = any(isinstance(outer, scf.WhileOp) for outer in enclosing(op))
            polls = is_acquire(op) and in_loop(op) and not _is_count(op)
            if polls or (op.results and in_while):
                return True
        return bool(find(self._kernel.func, threads.GridBarrierOp))

    @property
    def threads_release(self) -> bool:
        """Whether single threads release. Such a release cannot wait for what another thread has left to TMA."""
        atomics = find(self._kernel.func, threads.AtomicOp)
        return any(op.kind.data == "store" and flags.PER_THREAD.of(op) for op in atomics)

    def _may_change(self, region: Iterable[Operation], root: SSAValue) -> bool:
        region = list(region)
        if any(map(is_acquire, region)):
            return True
        if any(map(flags.SYNCHRONIZES.of, region)):
            region = self._kernel.func.walk()
        accesses = filter(None, map(access_of, region))
        return any(access.writes and self.may_alias(access.root, root) for access in accesses)

    def _changing(self, roots: set[SSAValue]) -> set[SSAValue]:
        """Those of the roots that are not read-only."""
        accesses = list(accesses_in(self._kernel.func))
        written = {access.root for access in accesses if access.writes}
        changing = {root for root in roots if any(self.may_alias(other, root) for other in written)}
        acquires = [access.op for access in accesses if is_acquire(access.op)]
        if not acquires:
            return changing
        # A read is `informed` if it may follow an acquire that could tell of a write. A count tells of none to later
        # iterations of its loop, unless it steers their reads: see the second exception above.
        after_any = may_run_after(acquires)
        informed = may_run_after(op for op in acquires if not _is_count(op)) | set(acquires)
        for count in filter(_is_count, acquires):
            informed |= may_run_after_in_iteration(count)
        for access in accesses:
            if access.root in roots and access.root not in changing:
                lifetime = _lifetime(access.op)
                is_steered = not after_any.isdisjoint(lifetime) and _is_steered_by(access.op, written)
                if is_steered or not informed.isdisjoint(lifetime):
                    changing.add(access.root)
        return changing
