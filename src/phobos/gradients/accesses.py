"""Lifts loads and stores. A slice of a tensor becomes a `place`, and a subscripted tile becomes a value again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from phobos.analysis.steps import picks_of
from phobos.check.context import site_of
from phobos.gradients import build, picked_tiles
from phobos.gradients.build import NONE, ZERO
from phobos.gradients.equal_sizes import size_in_forward
from phobos.gradients.integers import poly
from phobos.gradients.lifted import Lifted, View
from phobos.gradients.nodes import (
    Node,
    Shape,
    Store,
    Symbol,
)
from phobos.gradients.shapes import ONE, long_axes, tile_shape, with_size
from phobos.ir.builder import constant_of
from phobos.ir.tile import ops, threads
from phobos.ir.types import dtype_of, memory_of


class Accesses(Lifted):
    def access(self, op: Any, args: list[Node]) -> Node | Sequence[Node]:
        if isinstance(op, ops.AllocOp):
            sizes = [self.traced.size(op.result, axis) for axis in range(len(memory_of(op.result).shape))]
            shape = [size if size is ONE else build.symbol(Symbol("", "size", True, size=size)) for size in sizes]
            self.buffers[op.result] = build.full(0, dtype_of(op.result), tile_shape(shape))
            return ()
        memory = op.operands[0] if op.operands else None
        if memory is not None and picks_of(memory)[0] in self.buffers:
            return self.buffer_access(op, args)
        if memory not in self.views:
            raise self.unknown()
        view = self.views[memory]
        rank = len(view.tensor.shape)
        starts = args[1 : 1 + rank]
        match op:
            case ops.FlatOp() if not rank:
                self.views[op.result] = view
            case ops.WindowOp():
                lows = [NONE if low is ZERO else low for low in starts]
                highs = zip(args[1 + rank :], view.tensor.shape, strict=True)
                edges = zip(lows, [NONE if high is size else high for high, size in highs], strict=True)
                self.views[op.result] = replace(view, edges=tuple(edges))
            case ops.PickOp():
                picks = [args[1] if axis == op.axis.value.data else ids for axis, ids in enumerate(view.picks)]
                self.views[op.result] = replace(view, picks=tuple(picks))
            case ops.LoadOp():
                place = self.place(view, op, starts, self.shape(op.result))
                numbers = [at if constant_of(at) is None else constant_of(at) for at in op.offsets]
                loaded = build.load(place).named(self.traced.names.get((op.memory, *numbers)), site_of(op))
                return self.fitted(loaded, op.result)
            case ops.GetOp():
                return build.get(build.place(view.tensor, [build.span(at, ONE) for at in starts]), self.guard)
            case ops.GatherOp():
                long = [size for size in args[1].shape if size is not ONE]
                total = math.prod(map(size_in_forward, long), start=poly(1)).node
                count = long[0] if len(long) == 1 else build.symbol(Symbol("", "size", True, size=total))
                cuts = [*[build.span(ZERO, ONE)] * (rank - 1), build.pick(build.reshape(args[1], (ONE, count)))]
                return build.reshape(build.load(build.place(view.tensor, cuts)).named(None, site_of(op)), args[1].shape)
            case ops.StoreOp() if op.update in (None, "add"):
                self.store(self.place(view, op, starts, args[-1].shape), args[-1], op.update == "add")
            case ops.SetOp() if not op.per_thread:
                self.store(build.place(view.tensor, [build.span(at, ONE) for at in starts]), args[-1], False)
            case threads.AtomicOp() if op.kind.data == "add" and not any(old.uses for old in op.old):
                if "per_thread" in op.attributes:
                    raise self.refuse("this is per-thread code", "write it in tiles")
                cuts = [build.span(at, ONE) for at in starts]
                self.store(build.place(view.tensor, cuts), args[-1], True)
            case _:
                raise self.unknown()
        return ()

    def place(self, view: View, op: ops.SliceOp, starts: list[Node], shape: Shape) -> Node:
        if op.attributes.keys() - {"axes", "atomic"}:
            raise self.unknown()
        lengths = dict(zip(op.axes, shape, strict=True))
        cuts = [
            _picked(ids, edges) if ids else build.span(start, lengths.get(axis, ONE), ONE, *edges)
            for axis, (start, edges, ids) in enumerate(zip(starts, view.edges, view.picks, strict=True))
        ]
        return build.place(view.tensor, cuts)

    def store(self, place: Node, value: Node, adds: bool) -> None:
        sizes = iter(size for size in value.shape if size is not ONE)
        shape = tuple(size if size is ONE else next(sizes) for size in place.shape)
        value = build.reshape(build.convert(value, place.dtype), shape)
        self.forward.stores.append(Store(place, value, self.guard, (), adds, site_of(self.op)))

    def buffer_access(self, op: Any, args: list[Node]) -> Node | Sequence[Node]:
        if isinstance(op, ops.PickOp):
            return ()
        memory, picked = picks_of(op.operands[0])
        whole, rank = self.buffers[memory], len(memory_of(memory).shape)
        picks = {
            axis - rank: self.values[pick.ids] for axis, pick in picked.items() if axis - rank >= -len(whole.shape)
        }
        if isinstance(op, ops.GatherOp) and not picked:
            return build.take(build.broadcast(whole, with_size(args[1].shape, -1, whole.shape[-1])), args[1], -1)
        if not isinstance(op, ops.LoadOp | ops.StoreOp | ops.GetOp | ops.SetOp):
            raise self.unknown()
        if op.attributes.keys() - {"axes"}:
            raise self.unknown()
        starts = (ZERO, ZERO, *args[1 : 1 + len(op.offsets)])[-len(whole.shape) :]
        if isinstance(op, ops.GetOp):
            return build.element(build.extract(whole, starts, (ONE,) * len(starts)))
        given = self.shape(op.result) if isinstance(op, ops.LoadOp) else args[-1].shape
        pairs = zip(whole.shape, (*[ONE] * len(starts), *given)[-len(starts) :], strict=True)
        sizes = tuple(own if size_in_forward(own) == size_in_forward(size) else size for own, size in pairs)
        sizes = tuple(whole.shape[axis] if axis in picks else size for axis, size in enumerate(sizes, -len(sizes)))
        if len(picks) < len(picked):
            raise self.unknown()
        if isinstance(op, ops.LoadOp):
            return picked_tiles.read(build.extract(whole, starts, sizes), picks)
        part = build.broadcast(build.convert(args[-1], whole.dtype), (ONE, ONE))
        if picks:
            cuts = {axis: _picked(ids, (NONE, NONE)) for axis, ids in picks.items()}
            if any(cut.op != "span" for cut in cuts.values()):
                raise self.refuse("several of these ids may be equal", "assign a slice with a step, or use `where`")
            steps = {axis: (cut.args[0], cut.args[2]) for axis, cut in cuts.items()}
            part = picked_tiles.written(build.extract(whole, starts, sizes), part, steps)
        self.buffers[memory] = part if sizes == whole.shape else build.insert(whole, part, starts)
        self.buffers[memory].named(self.traced.names.get((memory, *[0] * len(op.offsets))), site_of(op))
        return ()


def _picked(ids: Node, edges: tuple[Node, Node]) -> Node:
    """Ids that are evenly spaced are a slice with a step."""
    source = ids
    while source.op in ("permute", "reshape") and len(long_axes(source.args[0].shape)) == 1:  # a column of ids
        source = source.args[0]
    axis = next(iter(long_axes(source.shape)), -1)
    step, start = poly(source).split(build.iota(axis, ids.shape[-1])) or (poly(0), poly(0))
    if step.constant and not start.node.shape:
        return build.span(start.node, ids.shape[-1], build.const(step.constant), *edges)
    return build.pick(ids, *edges)
