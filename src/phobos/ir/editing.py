"""Small queries and edits that several passes need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue
from xdsl.traits import Pure

from phobos.contract import GRID_AXES
from phobos.ir.builder import Builder, constant_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import is_tile
from phobos.ir.walking import Structured, blocks_of, enclosing, ops_in

OpT = TypeVar("OpT", bound=Operation)
Loop = scf.ForOp | scf.WhileOp


def find(root: Operation, kind: type[OpT]) -> list[OpT]:
    return [op for op in ops_in(root) if isinstance(op, kind)]


def terminator(block: Block) -> Operation:
    assert block.last_op
    return block.last_op


def users(value: SSAValue) -> list[Operation]:
    return [use.operation for use in value.uses]


def is_pure(op: Operation) -> bool:
    return not op.regions and bool(op.results) and op.has_trait(Pure)


def is_repeatable(op: Operation) -> bool:
    """Whether each thread can compute any part of the op's tile by itself."""
    return isinstance(op, ops.IotaOp | ops.ElementwiseOp | ops.TransposeOp | ops.LoadOp)


def in_loop(op: Operation) -> bool:
    return any(isinstance(outer, Loop) for outer in enclosing(op))


def ancestor_in(block: Block, op: Operation) -> Operation:
    """`op`, or the op of `block` that holds it."""
    return next(outer for outer in (op, *enclosing(op)) if outer.parent is block)


def positions(block: Block) -> dict[Operation, int]:
    return {op: index for index, op in enumerate(block.ops)}


def defined_in(op: Operation, value: SSAValue) -> bool:
    return value.owner is not op and op.is_ancestor(value.owner)


def replace(op: Operation, *values: SSAValue) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.detach()
    op.erase()


def move_before(op: Operation, anchor: Operation) -> None:
    assert anchor.parent
    op.detach()
    anchor.parent.insert_op_before(op, anchor)


def after_definition(value: SSAValue) -> Builder:
    if isinstance(value, OpResult):
        return Builder.after(value.op)
    assert isinstance(value, BlockArgument)
    return Builder(value.block, value.block.first_op)


def operands_if(value: SSAValue, *fns: str) -> Sequence[SSAValue]:
    """The operands, if `value` is made by one of these elementwise functions. Otherwise there are none."""
    op = value.owner
    return op.args if isinstance(op, ops.ElementwiseOp) and op.fn.data in fns else ()


def factors_of(value: SSAValue) -> list[SSAValue]:
    """The factors that multiply to the value. A multiplication that has other uses too counts as one factor."""
    args = operands_if(value, "mul") if value.has_one_use() else ()
    return [factor for arg in args for factor in factors_of(arg)] or [value]


def splat_of(value: SSAValue) -> int | float | None:
    """The number, if `value` is a constant or a tile filled with one."""
    while args := operands_if(value, "copy"):
        value = args[0]
    return None if is_tile(value) else constant_of(value)


def is_zero(value: SSAValue) -> bool:
    while args := operands_if(value, "copy", "convert"):
        value = args[0]
    return not is_tile(value) and constant_of(value) == 0


def flows(op: Operation) -> list[tuple[SSAValue, list[tuple[Operation, int]]]]:
    """For a loop or a branch, each value that it defines by passing others on, with the operands that feed it.

    An operand is named by its op and its position. In `r = for i, carrying x = first: yield next`, both `x` and `r` are
    fed by `first` and by `next`.
    """
    if isinstance(op, scf.ForOp):
        end = terminator(op.body.block)
        pairs = zip(op.body.block.args[1:], op.results, strict=True)
        return [(value, [(op, 3 + i), (end, i)]) for i, pair in enumerate(pairs) for value in pair]
    if isinstance(op, scf.IfOp):
        return [(value, [(terminator(block), i) for block in blocks_of(op)]) for i, value in enumerate(op.results)]
    if isinstance(op, scf.WhileOp):
        before, after = blocks_of(op)
        pairs = zip(after.args, op.results, strict=True)
        return [(value, [(op, i), (terminator(after), i)]) for i, value in enumerate(before.args)] + [
            (value, [(terminator(before), 1 + i)]) for i, pair in enumerate(pairs) for value in pair
        ]
    return []


def controls(op: Operation) -> Sequence[SSAValue]:
    """The values that decide how often the body of a loop or a branch runs."""
    if isinstance(op, scf.WhileOp):
        return terminator(op.before_region.block).operands[:1]
    return op.operands[: 3 if isinstance(op, scf.ForOp) else 1]


def constant_range(loop: scf.ForOp) -> range:
    """The values that its counter takes. Empty if they are not known while compiling."""
    low, high, step = map(constant_of, controls(loop))
    if low is None or high is None or not step:
        return range(0)
    return range(int(low), int(high), int(step))


def definer_of(value: SSAValue) -> Operation:
    """The op that gives the value, or for a block's argument, the op that holds that block."""
    op = value.block.parent_op() if isinstance(value, BlockArgument) else value.owner
    assert isinstance(op, Operation)
    return op


def feeds_of(value: SSAValue) -> list[SSAValue]:
    """The values that a loop or a branch passes on as this one."""
    feeds = next((feeds for defined, feeds in flows(definer_of(value)) if defined is value), [])
    return [user.operands[index] for user, index in feeds]


def inputs(value: SSAValue) -> list[SSAValue]:
    """The values that `value` is computed from, with those that control it if a loop or a branch defines it."""
    op = definer_of(value)
    return [*controls(op), *feeds_of(value)] if isinstance(op, Structured) else list(op.operands)


def closure(
    values: Sequence[SSAValue], sources: Callable[[SSAValue], Sequence[SSAValue]] = inputs
) -> dict[SSAValue, None]:
    """The values with all that they depend on, as an ordered set."""
    found: dict[SSAValue, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found[value] = None
            pending += sources(value)
    return found


def block_axes(values: Iterable[SSAValue]) -> set[int]:
    """The grid axes that the values are read from. The third stands for all later ones too."""
    fields = [value.owner.field.data for value in values if isinstance(value.owner, ops.ContextOp)]
    return {min(GRID_AXES.index(field[-1]), 2) for field in fields if field.startswith("block.")}


def backward_slice(scope: Operation, values: Sequence[SSAValue]) -> list[Operation]:
    """The ops inside `scope` that compute `values`, in order, stopping at block arguments."""
    needed: set[Operation] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, OpResult) and value.op not in needed and defined_in(scope, value):
            needed.add(value.op)
            pending += value.op.operands
    return [op for op in ops_in(scope) if op in needed]


def clone_ops(builder: Builder, steps: Sequence[Operation], mapping: dict[SSAValue, SSAValue]) -> list[Operation]:
    """Inserts copies of `steps`, reading their operands through `mapping` and adding their results to it."""
    return [builder.insert(op.clone(mapping)) for op in steps]


def recarry(loop: scf.ForOp, keep: Sequence[int], extra: Sequence[tuple[SSAValue, SSAValue]] = ()) -> scf.ForOp:
    """Replaces the loop by one that carries only the values at `keep`, and then (first, next) pairs from `extra`.

    The values left out must have no uses but in a `yield` that is about to lose them too.
    """
    block = loop.body.block
    end = terminator(block)
    end.operands = [*(end.operands[i] for i in keep), *(following for _, following in extra)]
    for i in reversed(range(len(loop.results))):
        if i not in keep:
            block.erase_arg(block.args[1 + i])
    for first, _ in extra:
        block.insert_arg(first.type, len(block.args))
    firsts = [*(loop.iter_args[i] for i in keep), *(first for first, _ in extra)]
    new = Builder.before(loop).insert(scf.ForOp(loop.lb, loop.ub, loop.step, firsts, loop.detach_region(0)))
    new.attributes.update(loop.attributes)
    for result, i in zip(new.results, keep, strict=False):
        loop.results[i].replace_all_uses_with(result)
    loop.detach()
    loop.erase(safe_erase=False)
    return new


def rebranch(branch: scf.IfOp, keep: Sequence[int], extra: Sequence[SSAValue] = ()) -> scf.IfOp:
    """Replaces the branch by one that gives only the results at `keep`, and then each side's value from `extra`."""
    for side, block in enumerate(blocks_of(branch)):
        end = terminator(block)
        end.operands = [*(end.operands[i] for i in keep), *extra[side : side + 1]]
    regions = branch.detach_region(0), branch.detach_region(0)
    new = Builder.before(branch).insert(scf.IfOp(branch.cond, end.operand_types, *regions))
    new.attributes.update(branch.attributes)
    for result, i in zip(new.results, keep, strict=False):
        branch.results[i].replace_all_uses_with(result)
    branch.detach()
    branch.erase(safe_erase=False)
    return new


def contracted_factors(value: SSAValue) -> tuple[SSAValue, ...]:
    """The two factors, if the value is a product that is to be contracted."""
    is_contracted = isinstance(value.owner, Operation) and flags.CONTRACT.of(value.owner)
    return tuple(operands_if(value, "mul")) if is_contracted else ()
