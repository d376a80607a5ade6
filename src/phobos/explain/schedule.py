"""The schedule that a kernel has got, in words."""

from __future__ import annotations

from collections.abc import Iterator

from phobos.explain.facts import count, listed
from phobos.ir.gpu.attributes import TileOrder
from phobos.layout.tensor_memory import COLUMNS
from phobos.options import OPTIONAL_STEPS
from phobos.schedule.chosen import Chosen, Pipeline
from phobos.target import KB

_OVERLAPS = {
    "mmas_in_flight": "MMAs stay in flight from one iteration to the next",
    "intra_warpgroup_overlap": "a dot runs under the arithmetic of the next iteration",
    "ping_pong": "warpgroups ping-pong at the tensor cores",
}


def schedule_rows(chosen: Chosen) -> Iterator[tuple[str, str]]:
    """The schedule as rows of a topic and its text. A topic with nothing to say is left out."""
    schedule = chosen.schedule
    for mma in chosen.mmas:
        yield "mma", f"{mma.tiling}, for {mma.shape[0]} x {mma.shape[1]} from {mma.dtype} operands"
    for pipeline in chosen.pipelines:
        yield "pipeline", _pipeline(pipeline)
    if chosen.accumulators:
        each = [f"{count(one.stages, 'stage')} of {one.stage_columns} columns" for one in chosen.accumulators]
        yield "tmem", f"{listed(each)}; a CTA takes {chosen.tensor_memory_columns} of the {COLUMNS} in tensor memory"
    roles = (f"{count(role.warps, f'{role.name} warp')} of at most {role.registers} registers" for role in chosen.roles)
    yield "roles", ", ".join(roles)
    if schedule.spread_over_cluster:
        yield "cluster", f"{chosen.cluster} CTAs stand for each one of the grid, and each holds a part of its tiles"
    elif chosen.cluster > 1:
        yield "cluster", f"{chosen.cluster} CTAs along {'xyz'[chosen.tile_order.axes[0]]}"
    yield "scheduler", _tile_scheduler(chosen.tile_order)
    if overlaps := [words for field, words in _OVERLAPS.items() if getattr(schedule, field)]:
        yield "overlap", "; ".join(overlaps)
    if chosen.tile_order.stream_k:
        yield "split", "stream-K: in the last two waves, one CTA starts a tile's loop and the next finishes it"
    elif (split := schedule.split) and split.held:
        yield "passes", f"the loops are written out, and each CTA holds {split.held} of their iterations in registers"
    elif split and not split.coarsened:
        tiles = f"each tile from {split.whole} on along {'xyz'[split.axis]}" if split.whole else "each tile"
        yield "split", f"{split.parts} CTAs share the reduction of {tiles}, and a fix-up runs its epilogue"
    if (split := schedule.split) and split.coarsened:
        yield "coarsened", f"each CTA does the work of {split.coarsened} neighbours along {'xyz'[split.axis]}"
    if chosen.prepasses:
        yield "prepasses", listed(chosen.prepasses)
    if schedule.least_stages == 1:
        limit = f"{schedule.shared_limit_bytes // KB} KB"
        yield "budget", f"to fit {limit}, all that trades shared memory for speed is left out"
    if schedule.steps:
        steps = [_step(step) for step in schedule.steps]
        yield "neighbours", f"the tuner also tries it without each of {listed(steps)}"


def _pipeline(pipeline: Pipeline) -> str:
    engine = "TMA" if pipeline.engine == "tma" else pipeline.engine
    stages = f"{count(pipeline.stages, 'stage')} of {pipeline.stage_bytes} bytes, filled by {engine}"
    return f"{stages} with multicast" if pipeline.multicast else stages


def _tile_scheduler(order: TileOrder) -> str:
    along = "xyz"[order.axes[0]]
    ctas = "persistent CTAs" if order.persistent else "a CTA for each tile"
    if order.longest_first:
        return f"{ctas}, the longest along {'xyz'[order.axes[1]]} first"
    if order.group:
        return f"{ctas}, in raster groups of {order.group} along {along}"
    return f"{ctas}, in the grid's order" if order.axes == (0, 1, 2) else f"{ctas}, along {along} first"


def _step(step: str) -> str:
    """The name to type, and what it stands for."""
    meaning = OPTIONAL_STEPS[step].replace("_", " ")
    return f"`{step}`" if meaning == step else f"`{step}` ({meaning})"
