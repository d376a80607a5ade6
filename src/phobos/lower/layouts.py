r"""Layout inference: gives every tile in registers a layout, and converts where two disagree.

A few ops care about layouts, and are *anchors*: an MMA dictates the layout of its accumulator, and a load or a store is
fastest when neighbouring lanes touch neighbouring addresses. Other ops only relate the layouts of their operands and
result, by the links of `ir.gpu.layout_rules`. So layouts spread from the anchors along the links, and each tile keeps
the first that reaches it. Here is a GEMM that scales each group of 32 columns by its maximum:

    acc = dot(a, b)                    [128, 128]   1  the anchor: fragments of the MMA
     |  two-way
    g = reshape(acc)                   [512, 32]    2  the same registers, under new coordinates
     |  \  one-way
     |   top = rowmax(g)               [512, 1]     5  g's layout without its columns: four lanes hold each maximum
     |  /  one-way, against the flow
    q = g / top                        [512, 32]    3  g's layout
     |  two-way
    out = reshape(q)                   [128, 128]   4  fragments again, which the store accepts

The numbers give the order:

- MMAs go first, then their left operands, then slices of tiles. The tiles that are left start from their loads and
  stores, the largest first, since those cost most to convert. `lower.anchors` chooses their layouts.
- Two-way links (elementwise ops, transposes, reshapes, what loops and branches carry) are followed before one-way links
  (reductions, broadcasts). Those lead only from the large tile to the small one, whose layout says too little about
  the large one's. `lower.layout_graph` has the links.
- Tiles made from `iota` and scalars alone take no part. They are computed again in each layout that wants them.

Nothing is revisited. Wherever a link does not hold in the end, or a layout would scatter the accesses of a load or a
store, a `pgpu.convert_layout` goes in, and `lower.scratch` decides how it moves the elements.

Ensures: every op obeys its rule, but for a reshape that no layout of either side passes through.
"""

from __future__ import annotations

from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.access import Width, memory_layout
from phobos.analysis.job import Job
from phobos.diagnostics import DoesNotFit
from phobos.ir.builder import Builder
from phobos.ir.editing import find, flows
from phobos.ir.gpu.layout_rules import Slice, in_registers, rule_of, sort_plan_of, steps_of
from phobos.ir.gpu.ops import ConvertLayoutOp
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.tile.sorting import SortOp
from phobos.ir.types import dtype_of, is_tile, layout_of, shape_of, value_type
from phobos.layout.algebra import resize
from phobos.layout.registers import Layout
from phobos.limits import MAX_SORTED_KEYS, MAX_THREAD_ELEMENTS
from phobos.lower.anchors import Anchors
from phobos.lower.layout_graph import LayoutGraph
from phobos.transforms.cleanup import clean_up


def _retype(value: SSAValue, layout: Layout) -> SSAValue:
    return Rewriter.replace_value_with_new_type(value, value_type(dtype_of(value), shape_of(value), layout))


def _check_size(job: Job, value: SSAValue, layout: Layout) -> None:
    if layout.registers > MAX_THREAD_ELEMENTS:
        op = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
        raise DoesNotFit(
            (span_of(op) if op else None) or job.kernel.span,
            f"this {list(shape_of(value))} tile has to be held whole, which gives each thread "
            f"{layout.registers} elements, and the limit is {MAX_THREAD_ELEMENTS}",
            "use a smaller tile, or launch more threads",
        )


def _check_sort(op: SortOp) -> None:
    plan = sort_plan_of(op)
    if plan.method == "network" and (keys := plan.lines.layout.registers) > MAX_SORTED_KEYS:
        message = f"this sort gives each thread {keys:,} keys, and the limit is {MAX_SORTED_KEYS}"
        raise DoesNotFit(span_of(op), message, "sort a smaller tile, keep fewer of it, or launch more threads")


def assign_layouts(job: Job) -> None:
    _Assignment(job).apply()
    clean_up(job)
    for op in find(job.kernel.func, SortOp):
        _check_sort(op)


class _Assignment:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.graph = LayoutGraph(job.kernel)
        self.anchors = Anchors(job, self.graph)

    def apply(self) -> None:
        graph = self.graph
        self._spread_dictated()
        self._spread_chosen()
        for value, layout in graph.layouts.items():
            _check_size(self.job, value, layout)
            _retype(value, layout)
        for op in graph.ops:
            if not (op.results and op.results[0] in graph.cheap):
                self._reconcile(op)

    def _spread_dictated(self) -> None:
        """From the layouts that instructions require: the results of dots, other results, and then operands."""
        graph = self.graph
        dictated = [(op, rule.result) for op, rule in graph.rules.items() if rule.result]
        graph.spread([(op.results[0], layout) for op, layout in dictated if isinstance(op, ops.DotOp)])
        graph.spread([(op.results[0], layout) for op, layout in dictated])
        lefts = [(op.operands[at], layout) for op, rule in graph.rules.items() for at, layout in rule.operands.items()]
        graph.spread([(value, layout) for value, layout in lefts if value not in graph.cheap])

    def _spread_chosen(self) -> None:
        """From slices of tiles, and then from each tile that no layout has reached yet."""
        graph = self.graph
        for op in graph.ops:
            if isinstance(op, Slice) and op.result not in graph.layouts:
                graph.spread([(op.result, self.anchors.for_slices(op))])
        for value, width in self.anchors.by_priority():
            if value not in graph.layouts and value not in graph.cheap:
                graph.spread([(value, self.anchors.for_anchor(value, width))])

    def _current(self, value: SSAValue) -> Layout:
        return memory_layout(self.job, Width(), shape_of(value)) if value in self.graph.cheap else layout_of(value)

    def _wanted(self, op: Operation, index: int) -> Layout:
        """The layout that the op needs this operand in, now that its result has one."""
        operand, rule = op.operands[index], self.graph.rules.get(op) or rule_of(op)
        if index in rule.operands:
            return rule.operands[index]
        if index in rule.alike:
            tiles = [op.operands[other] for other in rule.alike]
            return self._current(next((tile for tile in tiles if tile not in self.graph.cheap), operand))
        if link := rule.links.get(index):
            result = layout_of(op.results[0])
            if operand not in self.graph.cheap and link.holds(layout_of(operand), result):
                return layout_of(operand)
            return link.backward(result) or self._current(operand)
        if isinstance(op, ops.StoreOp):
            return self.anchors.for_access(op)
        for owner in (op, op.parent_op()):
            for value, feeds in flows(owner) if owner else ():
                if (op, index) in feeds:
                    return layout_of(value)
        return self._current(operand)

    def _reconcile(self, op: Operation) -> None:
        """Converts the op's operands and results wherever their layouts break its rule."""
        rule = self.graph.rules[op]
        if rule.result:
            self._produce(op.results[0], rule.result)
        elif isinstance(op, Slice):
            self._produce(op.result, self._sliceable(op))
        for index, operand in enumerate(op.operands):
            if in_registers(operand):
                op.operands[index] = self._provide(Builder.before(op), operand, self._wanted(op, index), {})
        if isinstance(op, ops.LoadOp):
            self._produce(op.result, self.anchors.for_access(op))
        for index, link in rule.links.items():
            source = layout_of(op.operands[index])
            for result in op.results:
                if not link.holds(source, layout_of(result)) and (derived := link.forward(source)):
                    self._produce(result, derived)

    def _sliceable(self, op: Slice) -> Layout:
        """For the op's result: its own layout if slices can be taken in that, else its source's, else a new one."""
        for tile in (op.result, op.source):
            if tile not in self.graph.cheap and (layout := resize(layout_of(tile), shape_of(op.result), steps_of(op))):
                return layout
        return self.anchors.for_slices(op)

    def _provide(self, builder: Builder, value: SSAValue, layout: Layout, made: dict[object, SSAValue]) -> SSAValue:
        """The value in this layout: converted, or computed again if it is cheap. `made` holds the copies so far."""
        kind = value_type(dtype_of(value), shape_of(value), layout)
        if value not in self.graph.cheap:
            return value if layout_of(value) == layout else builder.make(ConvertLayoutOp, [value], [kind]).result
        if (value, layout) not in made:
            assert isinstance(value, OpResult)
            copy = type(value.op).create(
                operands=value.op.operands, result_types=[kind], attributes=value.op.attributes
            )
            copy.location = value.op.location
            for index, operand in enumerate(copy.operands):
                if is_tile(operand):
                    copy.operands[index] = self._provide(builder, operand, self._wanted(copy, index), made)
            made[value, layout] = builder.insert(copy).results[0]
        return made[value, layout]

    def _produce(self, result: OpResult, layout: Layout) -> None:
        """Has the op give its result in `layout`, and converts that for its users."""
        if layout_of(result) != layout:
            convert = Builder.after(result.op).make(ConvertLayoutOp, [result], [result.type])
            result.replace_uses_with_if(convert.result, lambda use: use.operation is not convert)
            _retype(result, layout)
