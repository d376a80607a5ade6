"""What a compilation may assume about the arguments, and the other settings that shape the code."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.target import Target


@frozen
class TensorClass:
    """Facts about one tensor argument. The default assumes nothing."""

    unit_axis: int | None = None  # an axis whose stride is 1
    address_multiple: int = 1  # in bytes: a power of two, at most 16
    stride_multiple: int = 1  # in bytes, of the stride of every other axis that is longer than 1; likewise
    extent_multiple: int = 1  # in elements, of the extent of `unit_axis`: a power of two, at most 16 bytes' worth
    mappable: bool = False  # a tensor map can describe it: not empty, extents below 2^31, strides in [16, 2^40) bytes

    @classmethod
    def dense(cls, dtype: DType, rank: int, target: Target) -> TensorClass:
        """What PTX compiled ahead of time assumes by default."""
        if rank == 0:
            return cls(None, dtype.bytes, dtype.bytes)
        if rank == 1:
            return cls(0, 16, 16, 1, mappable=False)
        mappable = target.ahead_of_time.tma
        row_bytes = 16 if mappable else min(16, 4 * dtype.bytes)
        return cls(rank - 1, 16, row_bytes, row_bytes // dtype.bytes, mappable)


@frozen
class Split:
    """Which tiles of a grid share their reduction among several CTAs: those from `whole` on along `axis`."""

    parts: int
    axis: int = 0
    whole: int = 0
    streams: bool = False  # or else, by stream-K, the kernel's own CTAs share the loops of its last two waves
    held: int = 0  # or else a cluster of `parts` CTAs runs each tile, and each holds so many iterations of its loops
    coarsened: int = 0  # each CTA does the work of so many neighbours along `axis`, whose rows it may also hold

    @property
    def form(self) -> tuple[int, ...]:
        """Equal for the splits that have the same code."""
        if self.coarsened:
            return self.held, self.axis, self.coarsened
        return (self.parts, self.held) if self.held else (self.streams,)

    def tiles_of(self, grid: Sequence[int]) -> int:
        return math.prod(max(size - self.whole, 0) if axis == self.axis else size for axis, size in enumerate(grid))


STREAM_K = Split(1, streams=True)

# The names in `declined`, `--decline`, a contract's `optional` and stored tuning results, and their `Schedule` fields.
OPTIONAL_STEPS = {
    "persistent": "persistent",
    "pairs": "cluster_multicast",
    "sorting": "longest_first",
    "coarsening": "coarsen_ctas",
    "splitting": "split_reduction",
    "chaining": "overlap_prepasses",
    "rounding": "prepack_operands",
    "decoding": "predecode_operands",
    "precomputing": "precompute_operands",
    "preparing": "precompute_left_operands",
    "swapping": "swap_operands",
    "versions": "version_on_alignment",
    "flattening": "flatten_nests",
    "halos": "merge_overlapping_loads",
    "holding": "hold_rows",
    "boxes": "share_halos",
    "splicing": "splice_shifted_loads",
    "spreading": "spread_over_cluster",
    "unrolling": "unroll_scalar_loads",
    "producer": "warp_specialization",
    "gathering": "producer_gathers",
    "paging": "tma_pages",
    "unpacking": "stage_packed_operands",
    "batching": "batch_loop_loads",
    "merging": "merge_reductions",
    "recomputing": "rematerialize",
    "hoisting": "load_before_reductions",
    "evicting": "evict_after_last_read",
    "warming": "prefetch_for_later_ctas",
    "permuting": "permute_depth",
    "streams": "stream_loop_loads",
    "crossing": "stream_through_barriers",
    "tails": "stream_epilogue_loads",
    "sharing": "share_the_sm",
    "lookahead": "mmas_in_flight",
    "rotation": "intra_warpgroup_overlap",
    "turns": "ping_pong",
    "skips": "conditional_rescale",
}


class LaunchBounds(NamedTuple):
    """What the tuner chooses for the arguments of `@launch` that a kernel leaves out."""

    threads: int | None = None
    min_blocks: int | None = None

    @property
    def words(self) -> list[str]:
        templates = "with {} threads", "for {} CTAs an SM"
        return [template.format(number) for template, number in zip(templates, self, strict=True) if number]


@frozen
class Options:
    tensors: Mapping[str, TensorClass] = field(default_factory=dict)  # by parameter; a missing one assumes nothing
    # Pairs of tensors that may share bytes while one of them is written. A name paired with itself
    # is a written tensor in which two positions may be one address.
    overlaps: frozenset[tuple[str, str]] = frozenset()
    # Ahead of time the PTX tests its assumptions on entry, and prefers the 48 KB of static shared memory.
    ahead_of_time: bool = False
    # Steps to leave out, from a contract's `optional`. Whether they pay depends on the sizes, so the tuner asks.
    declined: frozenset[str] = frozenset()
    split: Split | None = None  # the launcher's choice, from the sizes and the GPU
    launch_bounds: LaunchBounds = field(default_factory=LaunchBounds)
    # If it is to start before the launches before it have ended: the tensors that none of those writes.
    early: frozenset[str] | None = None


@frozen
class Launch:
    """The sizes of one launch. They shape no code, and tell `explain` what costs most."""

    grid: tuple[int, ...]
    sms: int
    shapes: Mapping[str, tuple[int, ...]]  # by tensor
    tensor_bytes: int  # of all of them
