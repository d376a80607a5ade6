"""Chooses whether a launch holds its rows in registers, and in how many CTAs each. See `transforms/held_rows.py`.

A row stays in one CTA if that leaves room for others on the SM, and else takes the fewest CTAs that do. It takes more
if the grid would leave SMs idle. As with a split, the choice depends on the sizes, the grid and the GPU alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NotRequired, TypedDict

from phobos.contract import Formula
from phobos.intmath import cdiv
from phobos.options import Split

CLUSTER_SIZES = 1, 2, 4, 8, 16
HELD_ITERATIONS = 1, 2, 3, 4, 6, 8, 12, 16  # each is compiled apart, so there are few
GOOD_REGISTERS = 32  # for the row, in each thread
LEAST_REGISTERS = 16  # with fewer, a CTA has too little work to be worth sharing
LEAST_SHARED_ITERATIONS = 8  # of a single pass, which gains only by having more SMs


class Passes(TypedDict):
    """What the launcher knows of a kernel's loops over its row."""

    iterations: Formula
    registers: int  # that each thread needs to hold one iteration
    most_registers: int
    rereads: bool  # some slice is read in more than one of the loops
    spreads: bool  # the CTAs of a cluster can share the iterations
    follows_grid: bool  # a small grid may take larger clusters. As that is a split, declining `splitting` forbids it.
    only: NotRequired[Split]  # in a plan, which compiles no other form


def choose_holding(passes: Passes, tiles: int, sms: int, evaluate: Callable[[Formula], int]) -> Split | None:
    iterations = evaluate(passes["iterations"])
    if not tiles or not iterations:
        return None
    if only := passes.get("only"):
        return only if iterations <= only.parts * only.held else None
    tiles = tiles if passes["follows_grid"] else sms
    fitting = []
    for ctas in CLUSTER_SIZES if passes["spreads"] else CLUSTER_SIZES[:1]:
        held = next((count for count in HELD_ITERATIONS if count >= cdiv(iterations, ctas)), None)
        if held and held * passes["registers"] <= passes["most_registers"] and ctas < 2 * iterations:
            fitting.append(Split(ctas, held=held))

    def is_enough(split: Split) -> bool:
        registers = split.held * passes["registers"]
        return registers <= (GOOD_REGISTERS if tiles * split.parts >= sms else LEAST_REGISTERS)

    best = next(filter(is_enough, fitting), fitting[-1] if fitting else None)
    fills_idle_sms = best and best.parts > 1 and 2 * tiles <= sms and iterations >= LEAST_SHARED_ITERATIONS
    return best if passes["rereads"] or fills_idle_sms else None
