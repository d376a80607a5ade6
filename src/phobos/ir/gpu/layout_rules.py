"""How the layouts of each op's operands and result depend on each other.

An op has one `Rule`. Layout inference follows its links to spread layouts, and converts an operand wherever a link does
not hold. The verifier asks the same rule, through `why_invalid`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from functools import partial

from xdsl.ir import Operation, SSAValue

from phobos.frozen import frozen
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.attributes import Buffer
from phobos.ir.gpu.clusters import AllGatherOp
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp, FoldOp
from phobos.ir.tile.shapes import FlipOp
from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.types import dtype_of, in_tensor_memory, is_shared, is_tile, layout_of, shape_of
from phobos.layout.algebra import reshape, resize, slice_steps
from phobos.layout.mma import Tiling
from phobos.layout.registers import COL, Layout
from phobos.layout.shuffles import Shuffles, plan_shuffles
from phobos.layout.sorting import SortPlan, plan_sort, takes_by_shuffles

Derive = Callable[[Layout], Layout | None]  # None: no layout goes with this one


def same(layout: Layout) -> Layout:
    return layout


def _nothing(layout: Layout) -> None:
    return None


def in_registers(value: SSAValue) -> bool:
    return is_tile(value) and not is_shared(value) and not in_tensor_memory(value)


@frozen
class Link:
    """Between one operand and the result. A broadcast has no `forward`, and a reduction no `backward`."""

    backward: Derive = _nothing  # the operand's layout, from the result's
    forward: Derive = _nothing  # the result's, from the operand's
    is_exact: bool = True  # what `forward` gives is always valid, and not just a good guess

    @property
    def is_two_way(self) -> bool:
        return _nothing not in (self.backward, self.forward)

    def holds(self, operand: Layout, result: Layout) -> bool:
        return self.backward(result) == operand or (self.is_exact and self.forward(operand) == result)


@frozen
class Rule:
    """Operands go by their position. One that is not named here may have any layout. All results share one."""

    links: dict[int, Link] = field(default_factory=dict)
    operands: dict[int, Layout] = field(default_factory=dict)  # those that the instruction dictates
    result: Layout | None = None  # likewise
    alike: tuple[int, ...] = ()  # operands that share one layout, where the links do not see to that


Slice = ops.ExtractSliceOp | ops.InsertSliceOp

_SAME = Link(same, same)


def rule_of(op: Operation) -> Rule:
    if isinstance(op, SortOp):
        return Rule({0: Link(forward=lambda layout: sort_plan_of(op, layout).result)})
    if not op.results or not all(map(in_registers, op.results)):
        return Rule()
    shape = shape_of(op.results[0])
    if isinstance(op, ops.ElementwiseOp):
        tiles = {index: shape_of(arg) for index, arg in enumerate(op.operands) if is_tile(arg)}
        return Rule({index: _broadcast(own, shape) for index, own in tiles.items()})
    if isinstance(op, ops.ReduceOp | gpu.ThreadReduceOp):
        return Rule({0: Link(forward=partial(Layout.without, axes=[op.axis.value.data]))})
    if isinstance(op, ops.TransposeOp):
        back = [op.order.index(axis) - len(shape) for axis in range(-len(shape), 0)]
        return Rule({0: Link(partial(Layout.permuted, order=back), partial(Layout.permuted, order=op.order))})
    if isinstance(op, FlipOp):
        return Rule({0: _SAME})
    if isinstance(op, ops.ReshapeOp):
        old = shape_of(op.source)
        return Rule(
            {0: Link(partial(reshape, shape=shape, new_shape=old), partial(reshape, shape=old, new_shape=shape))}
        )
    if isinstance(op, FoldOp):
        sources, link = tuple(range(len(op.outs))), Link(forward=partial(Layout.without, axes=[op.axis.value.data]))
        return Rule(dict.fromkeys(sources, link), alike=sources)
    if isinstance(op, CombiningOp):
        return Rule(dict.fromkeys(range(len(op.outs)), _SAME))
    if isinstance(op, AllGatherOp):
        return Rule(dict.fromkeys(range(len(op.sources)), _SAME))
    if isinstance(op, ops.GatherOp | TakeOp):
        return Rule({len(op.operands) - 1: _SAME})
    if isinstance(op, Slice):
        return _slice(op)
    if isinstance(op, ops.DotOp):
        return _dot(op, marks.TILING.of(op))
    if isinstance(op, gpu.MmaOp):
        return _dot(op, op.tiling.data)
    return Rule(result=marks.RESULT_LAYOUT.get(op))


def _broadcast(operand_shape: tuple[int, ...], shape: tuple[int, ...]) -> Link:
    if operand_shape == shape:
        return _SAME
    return Link(backward=partial(Layout.for_operand, shape=shape, operand_shape=operand_shape))


def steps_of(op: Slice) -> dict[int, int]:
    part = op.part if isinstance(op, ops.InsertSliceOp) else op.result
    return slice_steps(shape_of(op.source), [int(start) for start in op.starts.get_values()], shape_of(part))


def _slice(op: Slice) -> Rule:
    steps = steps_of(op)
    to_whole = partial(resize, shape=shape_of(op.source), steps=steps)
    if isinstance(op, ops.ExtractSliceOp):
        return Rule({0: Link(to_whole, partial(resize, shape=shape_of(op.result), steps=steps))})

    def if_sliceable(layout: Layout) -> Layout | None:
        return layout if to_whole(layout) else None

    # A part with padding in its registers would overwrite its neighbours.
    part = Link(partial(resize, shape=shape_of(op.part), steps=steps), to_whole, is_exact=False)
    return Rule({0: Link(if_sliceable, if_sliceable), 1: part})


def _dot(op: ops.DotOp | gpu.MmaOp, tiling: Tiling) -> Rule:
    left = {0: tiling.left_operand(shape_of(op.a)[COL], dtype_of(op.a).bytes)} if in_registers(op.a) else {}
    right = {1: tiling.right_operand(*shape_of(op.b))} if tiling.depth_run else {}
    return Rule({2: _SAME}, operands=left | right, result=tiling.layout)


def is_renaming(op: ops.ReshapeOp | gpu.ConvertLayoutOp) -> bool:
    """Whether every thread keeps its elements."""
    source, result = layout_of(op.source), layout_of(op.result)
    return rule_of(op).links[0].holds(source, result) if isinstance(op, ops.ReshapeOp) else source.renames(result)


def flips_within_warps(op: FlipOp) -> bool:
    return layout_of(op.source).flips_within_warps(op.axis.value.data, shape_of(op.source)[op.axis.value.data])


def shuffles_of(op: gpu.ConvertLayoutOp) -> Shuffles | None:
    """How the conversion can be done within each warp."""
    return plan_shuffles(layout_of(op.source), layout_of(op.result), len(shape_of(op.source)), dtype_of(op.source).bits)


def sort_plan_of(op: SortOp, source: Layout | None = None) -> SortPlan:
    layout = source or layout_of(op.source)
    return plan_sort(layout, op.axis.value.data, op.length, op.kept, dtype_of(op.source).bits)


def is_taken_by_shuffles(op: TakeOp) -> bool:
    return takes_by_shuffles(layout_of(op.source), shape_of(op.source), layout_of(op.result), op.axis.value.data)


def why_invalid(op: Operation) -> str | None:
    """For an op whose tiles all have layouts, and which has its shared memory if it is to get any."""
    if isinstance(op, gpu.ConvertLayoutOp):
        is_possible = marks.EXCHANGE.get(op) or is_renaming(op) or shuffles_of(op)
        return None if is_possible else "no shuffles can do this, so it needs a `pgpu.exchange`"
    if isinstance(op, ops.ReshapeOp):
        can_reshape = marks.BUFFER.get(op) or is_renaming(op)
        return None if can_reshape else "elements change their registers or threads, so it needs a `pgpu.buffer`"
    if isinstance(op, FlipOp) and not (marks.BUFFER.get(op) or flips_within_warps(op)):
        return "elements leave their warps, so it needs a `pgpu.buffer`"
    if isinstance(op, TakeOp) and in_registers(op.source) and not is_taken_by_shuffles(op):
        return "shuffles cannot do this well, so its source must be in shared memory"
    if isinstance(op, SortOp) and (needed := sort_plan_of(op).buffer_bytes) > (marks.BUFFER.get(op) or Buffer(0)).bytes:
        return f"it needs a `pgpu.buffer` of {needed} bytes"
    rule = rule_of(op)
    if not (rule.links or rule.result):
        return None
    result = layout_of(op.results[0])
    if any(layout_of(other) != result for other in op.results[1:]):
        return "its results must have one layout"
    if rule.result not in (None, result):
        return f"a tile must have the layout {rule.result}"
    for index, layout in rule.operands.items():
        if layout_of(op.operands[index]) != layout:
            return f"a tile must have the layout {layout}"
    for index, link in rule.links.items():
        if not in_registers(op.operands[index]):
            return f"operand {index} must be in registers"
        operand = layout_of(op.operands[index])
        if not link.holds(operand, result):
            wanted = link.backward(result) or link.forward(operand)
            return f"a tile must have the layout {wanted}" if wanted else "the threads do not repeat within the slice"
    if len({layout_of(op.operands[index]) for index in rule.alike}) > 1:
        return "its tiles must have one layout"
    return None
