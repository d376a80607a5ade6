"""Work that a warp usually need not do, and skips on a vote."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from xdsl.ir import SSAValue

from phobos.codegen import numbers, ptx
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Guard, Value, all_of
from phobos.codegen.shared import read
from phobos.ir.editing import operands_if
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import LocalLoadOp
from phobos.ir.tile import flags, ops
from phobos.ir.types import shape_of
from phobos.layout.registers import COL, Layout, Mode


def _holds_in_warp(e: Emitter, conditions: Sequence[Value], test: Guard | None = None) -> Value:
    """Whether all the conditions hold in all lanes. `test` is a cheaper way to ask that for this lane."""
    distinct = dict.fromkeys(conditions)
    key = "holds in warp", frozenset(map(str, distinct))
    return e.f.once(key, lambda: ptx.vote(e.f.of(all_of(distinct) if test is None else test, "i1"), "all"))


def vote_on_sizes(
    e: Emitter, op: ops.ElementwiseOp, conditions: Sequence[Value], sizes: Sequence[Value], bound: Value
) -> None:
    """Votes on `sizes <= bound`, which is the op, for the branch that will ask whether all its `conditions` hold.

    Only the largest size is compared, or a predicate for each would be held until then. That passes over a NaN,
    which makes either side of the branch give NaN.
    """
    level = list(dict.fromkeys(sizes))
    level = min(level, _sizes_dealt_to_lanes(e, op) or level, key=len)
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [numbers.apply("max", a, b) for a, b in pairs] + level[len(level) // 2 * 2 :]
    _holds_in_warp(e, conditions, numbers.apply("le", level[0], bound))


def _sizes_dealt_to_lanes(e: Emitter, op: ops.ElementwiseOp) -> list[Value]:
    """If the sizes are those of a row that is still in shared memory, this lane's 32nd of them.

    In an MMA's layout each lane holds a quarter of the row, and eight lanes would test the same numbers.
    """
    load = next((tile.owner for tile in operands_if(op.args[0], "abs")), None)
    if not isinstance(load, LocalLoadOp) or not marks.STAGE_HELD.of(load) or load.parent is not op.parent:
        return []
    rows, cols = shape = shape_of(load.result)
    if rows > 1 or cols % 32:
        return []
    each = cols // 32
    layout = Layout((Mode(each, COL, 1),), (Mode(32, COL, each),), (Mode(e.entry.warps, None, 0),))
    row = read(e, e[load.sources[0]], layout, shape, "float")
    return [numbers.apply("abs", value) for value in row.values()]


def scale_unless_by_one(e: Emitter, values: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    are_ones = [numbers.apply("eq", factor, e.f.constant(factor.type, 1)) for factor in dict.fromkeys(factors)]
    return e.f.branch(
        _holds_in_warp(e, are_ones),
        lambda: values,
        lambda: [numbers.apply("mul", value, factor) for value, factor in zip(values, factors, strict=True)],
    )


def shortcut_operands(op: ops.ElementwiseOp) -> Sequence[SSAValue]:
    """`x`, `slope`, `offset` and `factor`, if the op selects `fma(x, slope, offset * factor)`."""
    args = operands_if(op.args[1], "fma") if flags.SHORTCUT.of(op) else ()
    factors = operands_if(args[2], "mul") if args else ()
    return (*args[:2], *factors) if factors else ()


def shortcut(
    e: Emitter, conditions: Sequence[Value], operands: Sequence[Sequence[Value]], general: Sequence[Value]
) -> list[Value]:
    """`where(condition, fma(x, slope, offset * factor), general)`, whose `general` is right everywhere, but slower.

    It is computed only if the condition fails somewhere in the warp: LLVM sinks it into that side of a branch. The
    arithmetic of the shortcut stays after the branch, among its users, and takes no registers before. The rare side
    hands it finished results, and operands that leave those as they are.
    """
    xs, *others = operands
    shared = [list(dict.fromkeys(values)) for values in others]
    neutrals = [
        e.f.constant("float", number) for number, values in zip((1, -0.0, 1), shared, strict=True) for _ in values
    ]

    def rarely() -> list[Value]:
        ptx.sync_warp(e.f)  # harmless, and it keeps LLVM from making selects of the branch
        return [*general, *neutrals]

    joined = iter(e.f.branch(_holds_in_warp(e, conditions), lambda: [*xs, *chain(*shared)], rarely))
    new_xs = [next(joined) for _ in xs]
    slopes, offsets, factors = ({value: next(joined) for value in values} for values in shared)
    return [
        numbers.apply("fma", x, slopes[slope], numbers.apply("mul", offsets[offset], factors[factor]))
        for x, slope, offset, factor in zip(new_xs, *others, strict=True)
    ]
