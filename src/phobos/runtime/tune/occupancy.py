"""The budgets of registers that are worth a trial.

Left to itself, ptxas may take a few registers more than would let another CTA onto the SM. Or it may hold loads back,
to save registers that let no further CTA in. Told how many CTAs to fit, it uses up to their share:

    256 threads, 68 registers     3 CTAs fit     for 2 CTAs: up to 128     for 3: 80     for 4: 64     for 5: 48

Which is fastest depends on the kernel, and only ptxas knows the count to start from.
"""

from __future__ import annotations

from phobos.intmath import round_up
from phobos.runtime.compile.build import Compiled
from phobos.target import REGISTERS_PER_SM, Target

LEAST_REGISTERS = 32  # with these an SM has room for all its threads
FEW_REGISTERS = 24  # ptxas has held nothing back in a kernel that needs no more
REGISTER_STEP = 8  # in which they are allotted
TRIALS = 3


def is_open(compiled: Compiled) -> bool:
    """Whether neither the author nor the compiler has set a budget. The compiler does for MMAs."""
    has_budget = ".minnctapersm" in compiled.ptx or ".maxnreg" in compiled.ptx
    return not has_budget and not compiled.contract["co_resident"]


def counts_to_try(threads: int, registers: int, target: Target) -> list[int]:
    """The numbers of CTAs on an SM to try: as many as fit now, a few more, and one that leaves 1.5x the registers."""
    allotted = max(LEAST_REGISTERS, round_up(registers, REGISTER_STEP))
    most = min(target.resident_ctas, target.resident_warps * 32 // threads)

    def fitting(budget: int) -> int:
        return max(1, min(most, REGISTERS_PER_SM // (budget * threads)))

    budgets = range(allotted, max(LEAST_REGISTERS, allotted // 2) - 1, -REGISTER_STEP)
    tighter = list(dict.fromkeys(map(fitting, budgets)))[:TRIALS] if allotted > LEAST_REGISTERS else []
    return list(dict.fromkeys([*tighter, fitting(allotted * 3 // 2)]))
