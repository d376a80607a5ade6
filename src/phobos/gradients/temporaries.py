"""Tensors that carry a value from one launch to another: what the forward kernel saves, and what a backward one stores.

Such a tensor has an axis for each range that the value depends on, and one for each of the tile's other long axes:

    [BR, 1] for each h, b and row in range(0, L, BR)       is       Shift[h, b, row :+ BR], of shape [H, B, L]

Indexed by position like this, it can be written with one tile size and read with another.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from phobos.dtypes import I64, DType
from phobos.frozen import frozen
from phobos.gradients import build
from phobos.gradients.build import ZERO
from phobos.gradients.integers import poly, proves
from phobos.gradients.nodes import INDEX, Node, Shape, Symbol, Tensor
from phobos.gradients.ranges import counter_of, farthest, forward_size, is_free_size, is_tiled, step_of
from phobos.gradients.shapes import ONE


@frozen
class Temporary:
    place: Node
    shape: Shape  # of the value
    ranges: tuple[Node, ...]  # that it has an axis for
    counted: tuple[Node, ...]  # those of them that number its first axes by their steps, and not by position

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.place.attr
        return tensor

    def loaded(self, dtype: DType) -> Node:
        if not self.shape:
            return build.convert(build.element(build.load(self.place)), dtype)
        return build.convert(build.reshape(build.load(self.place), self.shape), dtype)

    def stored(self, value: Node) -> Node:
        value = build.broadcast(build.convert(value, self.place.dtype), self.shape)
        return build.reshape(value, self.place.shape)


def temporary(
    name: str,
    dtype: DType,
    shape: Shape,
    depends: Collection[Symbol],
    scope: Sequence[Node],
    tiles: dict[Node, int] | None = None,
) -> Temporary | None:
    """None if the launcher could not size it. `tiles` has the sizes of the tiled ranges that the shape lacks."""
    needed = set(depends)
    for over in reversed(scope):
        if counter_of(over).attr in needed or (is_tiled(over) and step_of(over) in shape):
            needed |= counter_of(over).free.union(*(bound.free for bound in over.args[1:3]))
    ranges = [over for over in scope if counter_of(over).attr in needed]
    along = {
        step_of(over): over
        for over in ranges
        if step_of(over) is not ONE and shape.count(step_of(over)) == 1 and proves(poly(over.args[1]))
    }
    counted = [over for over in ranges if over not in along.values()]
    cuts, extents = [], list[Node | None]()
    for over in counted:
        counter, low, high, step = over.args[:4]
        if is_tiled(over) and step not in (tiles or {}):
            return None
        cuts.append(build.span(build.div(build.sub(counter, low), step), ONE))
        length = farthest(poly(high) - low, scope)
        extents.append(length and build.cdiv(length, build.const(tiles[step]) if tiles and step in tiles else step))
    for size in (size for size in shape if size is not ONE):
        if size not in along and is_free_size(size):
            return None
        if size not in along:
            cuts.append(build.span(ZERO, size))
            extents.append(size)
            continue
        counter, low, high, _ = along[size].args[:4]
        end = farthest(poly(high), scope)
        if end and not is_tiled(along[size]):  # its last tile counts in full
            is_whole = low is ZERO and poly(end).over(poly(size)) is not None
            end = end if is_whole else build.mul(build.cdiv(end, size), size) if low is ZERO else build.add(end, size)
        cuts.append(build.span(counter, size))
        extents.append(end)
    if None in extents:
        return None
    sizes = [forward_size(size) for size in extents if size]
    sizes = [size if proves(poly(size)) else build.apply("max", size, ZERO) for size in sizes]
    tensor = Tensor(name, I64 if dtype == INDEX else dtype, tuple(sizes) or (ONE,))
    return Temporary(build.place(tensor, cuts or [build.span(ZERO, ONE)]), shape, tuple(ranges), tuple(counted))


def title(name: str) -> str:
    """`d_scores` is held in `dScores`."""
    words = [word[:1].upper() + word[1:] for word in name.removeprefix("d_").split("_")]
    return ("d" if name.startswith("d_") else "") + "".join(words)


def lower_name(name: str) -> str:
    """A tile of `dScores` is `d_scores`."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
