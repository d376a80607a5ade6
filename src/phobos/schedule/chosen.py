"""What came of a schedule for one kernel. `lower/chosen.py` reads it off the lowered IR."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Literal

from phobos.frozen import frozen
from phobos.ir.gpu.attributes import Engine, TileOrder
from phobos.schedule import Schedule


@frozen
class Mma:
    """How one dot is computed."""

    atom: str  # `tcgen05`, `wgmma`, `mma`, `dp4a` or `fma`
    dtype: str  # of the operands
    shape: tuple[int, int]  # of the result
    tiling: str


@frozen
class Pipeline:
    engine: Engine
    stages: int
    stage_bytes: int
    multicast: bool


@frozen
class Accumulators:
    """A pipeline in tensor memory."""

    stages: int
    stage_columns: int


@frozen
class Role:
    name: Literal["compute", "consumer", "producer", "issuer"]  # a kernel with no producer has only the first
    warps: int
    registers: int  # the most that each thread may have


@frozen
class Chosen:
    schedule: Schedule  # of the optional steps, only those that the kernel took are on
    mmas: tuple[Mma, ...]
    pipelines: tuple[Pipeline, ...]
    roles: tuple[Role, ...]
    cluster: int  # CTAs
    tile_order: TileOrder
    prepasses: tuple[str, ...]
    shared_bytes: int
    accumulators: tuple[Accumulators, ...] = ()
    tensor_memory_columns: int = 0

    def to_json(self) -> dict[str, Any]:
        """`neighbours` are the steps of which the tuner tries leaving out each, as in a contract's `optional`."""
        fields = asdict(self)
        return {**fields.pop("schedule"), **fields, "neighbours": self.schedule.steps}
