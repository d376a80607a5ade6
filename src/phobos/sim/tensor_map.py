"""What `cuTensorMapEncodeTiled` is told, and the rules that it enforces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from phobos.diagnostics import KernelError

ELEMENT_BYTES = {
    **dict.fromkeys(("u8", "i8", "f8e4m3", "f8e5m2", "f8e8m0"), 1),
    **dict.fromkeys(("u16", "i16", "f16", "bf16"), 2),
    **dict.fromkeys(("u32", "i32", "f32"), 4),
    **dict.fromkeys(("u64", "i64", "f64"), 8),
}


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map, innermost axis first. `strides_bytes` leaves out that axis, which is dense."""

    address: int
    dtype: str
    sizes: Sequence[int]
    strides_bytes: Sequence[int]
    box: Sequence[int]
    swizzle_bytes: int = 0
    steps: Sequence[int] = ()  # its element strides, by default 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", self.steps or [1] * len(self.box))
        for name in ("sizes", "strides_bytes", "box", "steps"):
            object.__setattr__(self, name, tuple(int(n) for n in getattr(self, name)))
        for problem in self._problems():
            raise KernelError(f"the driver would refuse {self}: {problem}")

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.element_bytes

    def _problems(self) -> Iterator[str]:
        rank = len(self.sizes)
        if self.dtype not in ELEMENT_BYTES:
            yield f"the type must be one of {', '.join(ELEMENT_BYTES)}"
        if not 1 <= rank <= 5:
            yield "the rank must be 1 to 5"
        if len(self.box) != rank or len(self.strides_bytes) != rank - 1:
            yield f"rank {rank} takes {rank} box sizes and {rank - 1} strides"
        if self.address % 16:
            yield "the address must be a multiple of 16"
        if not all(1 <= size <= 2**32 for size in self.sizes):
            yield "each size must be 1 to 2^32"
        if not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides_bytes):
            yield "each stride must be a multiple of 16 bytes, from 0 to below 2^40"
        if not all(1 <= size <= 256 for size in self.box):
            yield "each box size must be 1 to 256"
        if len(self.steps) != rank or self.steps[0] != 1 or not all(1 <= step <= 8 for step in self.steps):
            yield "each axis takes a step of 1 to 8, and the innermost only 1"
        if self.row_bytes % 16:
            yield "a row of the box must be a multiple of 16 bytes"
        if self.swizzle_bytes not in (0, 32, 64, 128):
            yield "the swizzle must be 0, 32, 64 or 128 bytes"
        if 0 < self.swizzle_bytes < self.row_bytes:
            yield "a row of the box must be no wider than the swizzle"
