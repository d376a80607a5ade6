"""The schedule: how a kernel is to run, apart from what it computes.

`heuristics.py` proposes schedules, best first. The passes read one, and `analysis/resources.py` says whether it fits.
`chosen.py` holds what came of it, which `phobos explain` prints, and whose neighbours the tuner tries.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from phobos.frozen import frozen
from phobos.options import OPTIONAL_STEPS, Split


@frozen
class Schedule:
    """What the passes may do. Each takes its step wherever the kernel allows it."""

    shared_limit_bytes: int

    # The tile scheduler
    persistent: bool = True
    cluster_multicast: bool = True
    longest_first: bool = True
    coarsen_ctas: bool = True  # one CTA does the work of several small ones

    # Split-K
    split_reduction: bool = True
    split: Split | None = None  # only a launcher knows the sizes that call for one

    # Work on a dot's operand that a prepass does once for all CTAs
    prepack_operands: bool = True
    predecode_operands: bool = True
    precompute_operands: bool = True
    precompute_left_operands: bool = True
    overlap_prepasses: bool = True  # each launch of a call starts before the one before it has ended

    # Rewrites of a loop
    swap_operands: bool = True
    version_on_alignment: bool = True
    flatten_nests: bool = True
    merge_overlapping_loads: bool = True
    share_halos: bool = True
    unroll_scalar_loads: bool = True
    conditional_rescale: bool = True

    # Registers
    spread_over_cluster: bool = True  # the CTAs of a cluster each hold a part of a tile that is too large for one
    hold_rows: bool = True  # loops that pass over one row are written out, so that it is read once
    permute_depth: bool = True  # a lane takes runs of k, so both operands of a small dot are in registers
    merge_reductions: bool = True  # the threads meet once for several reductions, whose tiles are held meanwhile
    rematerialize: bool = True  # a long row of halves stays packed, and is widened again after each reduction
    splice_shifted_loads: bool = True  # a slice that starts inside a vector is taken from two aligned ones
    load_before_reductions: bool = True  # what is needed after a reduction is loaded before it, and held

    # Caches
    evict_after_last_read: bool = True  # a second pass over a tensor, and its stores, make room in L2
    prefetch_for_later_ctas: bool = True  # a CTA that computes for long asks L2 for a later one's slices

    # Pipelines
    least_stages: int = 2  # of a pipeline in a loop. Whatever shared memory is left adds more.
    warp_specialization: bool = True  # a producer copies the operands by TMA, in place of the kernel's own threads
    producer_gathers: bool = True  # a producer warpgroup copies picked rows and windows by `cp.async`
    tma_pages: bool = True  # or TMA does, where picked rows come in runs
    stage_packed_operands: bool = True  # the bytes from which an operand is unpacked travel in its dot's stage
    batch_loop_loads: bool = True  # a loop that loads little at a time copies many iterations' slices to a stage
    stream_loop_loads: bool = True  # TMA also brings the tiles that a loop needs in registers
    stream_epilogue_loads: bool = True  # and those before and after the loop
    stream_through_barriers: bool = True  # and a persistent kernel's weights, while its CTAs wait for each other

    # Overlap
    share_the_sm: bool = True  # several CTAs with small `wgmma` tiles fill each other's waits
    mmas_in_flight: bool = True
    intra_warpgroup_overlap: bool = True
    ping_pong: bool = True

    # Scratch in shared memory
    staged_stores: bool = True  # accumulators leave as whole rows
    wide_conversions: bool = True  # a change of layout takes few rounds, and not the smallest buffer
    deep_quantized_stages: bool = True  # a staged quantized dot takes long steps, splits k, and buffers twice

    @property
    def steps(self) -> tuple[str, ...]:
        """The optional steps that are on, by the names that users type."""
        return tuple(step for step, name in OPTIONAL_STEPS.items() if getattr(self, name))

    def without(self, steps: Iterable[str]) -> Schedule:
        """A name that is no step's changes nothing. Whoever took it from the user has warned of it."""
        off: dict[str, Any] = {OPTIONAL_STEPS[step]: False for step in steps if step in OPTIONAL_STEPS}
        return replace(self, **off)
