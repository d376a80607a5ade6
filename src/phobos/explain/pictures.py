"""Which thread holds which element of a tile."""

from __future__ import annotations

import numpy as np

from phobos.analysis.job import Job
from phobos.explain.facts import in_registers, tile_name
from phobos.explain.listings import Place
from phobos.frozen import frozen
from phobos.ir.gpu.ops import MmaWaitOp
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.types import layout_of, shape_of
from phobos.layout.registers import points


@frozen
class Picture:
    """Thread `t` holds, in its register `r`, the element at `threads[t] + registers[r]`, if that is in the shape."""

    place: Place
    name: str
    layout: str  # as the MLIR spells it
    shape: tuple[int, ...]
    threads: list[list[int]]
    registers: list[list[int]]

    @property
    def replicas(self) -> int:
        """How many threads hold each element."""
        return len(self.threads) // len(set(map(tuple, self.threads)))

    def owners(self) -> np.ndarray:
        """The first thread that holds each element of the last two axes, at position 0 on the others."""
        held = np.array(self.threads)[:, None] + np.array(self.registers)[None]
        inside = (held < (1,) * (len(self.shape) - 2) + self.shape[-2:]).all(axis=-1)
        found = np.full(self.shape[-2:], len(self.threads))
        np.minimum.at(found, tuple(held[inside].T[-2:]), np.nonzero(inside)[0])
        return found


def pictures(job: Job) -> list[Picture]:
    """A picture for each layout and shape on each line, the largest tile first."""
    found: dict[object, Picture] = {}
    for op in job.kernel.func.walk():
        span, tiles = span_of(op), [op.value] if isinstance(op, ops.StoreOp) else op.results
        if not span or op.regions or isinstance(op, MmaWaitOp):
            continue
        for tile in filter(in_registers, tiles):
            layout, shape, place = layout_of(tile), shape_of(tile), Place.of(span)
            if (key := (place[:2], layout, shape)) not in found:
                threads, registers = (points(modes, len(shape)).tolist() for modes in (layout.thread, layout.register))
                found[key] = Picture(place, tile_name(tile), str(layout), shape, threads, registers)
    return sorted(found.values(), key=lambda picture: (picture.place[:2], -np.prod(picture.shape)))
