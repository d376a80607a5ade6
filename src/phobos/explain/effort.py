"""How often each op of a kernel runs, and about how long a launch would take if nothing held it back.

All times are in the cycles of one SM, over the whole launch. They are rough, and serve only to rank what `costs.py`
finds. Without a launch's sizes, the grid is taken to fill the GPU, and each extent to be `OPEN_EXTENT`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from xdsl.dialects import scf
from xdsl.ir import Operation

from phobos.analysis.reductions import count_iterations
from phobos.analysis.workload import arithmetic_cycles
from phobos.contract import evaluate
from phobos.explain.facts import Scheduled
from phobos.explain.listings import Code, Place
from phobos.explain.occupancy import Occupancy
from phobos.intmath import cdiv
from phobos.ir.editing import Loop
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import bytes_of, is_tile, memory_of
from phobos.ir.walking import enclosing
from phobos.options import Launch
from phobos.schedule.splits import MEMORY_BYTES_PER_CYCLE, SM_BYTES_PER_CYCLE

ACCESS_CYCLES = 4  # for one warp's global load or store, with its address and its mask
OPEN_EXTENT = 4096
OPEN_ITERATIONS = 16  # of a loop that cannot be counted
ISSUED_PER_CYCLE = 2.5  # of the 4 instructions that an SM can start, after addresses, masks and stalls have had theirs
# An instruction of PTX takes one of those slots, but for these. Accesses and their guards are counted elsewhere.
_SLOTS = {"mov.": 0, "ld.global": 0, "st.global": 0, "abs.f32": 0, "neg.f32": 0, "div.": 10, "rem.": 10, "sqrt.rn": 10}


def _issue_slots(code: Code) -> int:
    return next((slots for start, slots in _SLOTS.items() if code.opcode.startswith(start)), 1) if code.opcode else 0


class Effort:
    def __init__(self, kernel: Scheduled, fit: Occupancy | None, launch: Launch | None) -> None:
        self.kernel, self.launch, self._iterations = kernel, launch, dict[Operation, int]()
        most = fit.ctas if fit else kernel.job.kernel.min_blocks or 1
        self.sms = launch.sms if launch else kernel.job.target.sms
        coarsened = max(1, split.coarsened) if (split := kernel.job.schedule.split) else 1
        self.ctas = math.prod(launch.grid) * kernel.job.spread // coarsened if launch else self.sms * most
        self.ctas_in_sm = cdiv(self.ctas, self.sms)  # one after another, in the busiest SM
        self.resident = max(1, min(most, self.ctas_in_sm))  # and at once

    def runs(self, op: Operation) -> int:
        """How often the op runs in the busiest SM."""
        return self.ctas_in_sm * math.prod(self._count(loop) for loop in enclosing(op) if isinstance(loop, Loop))

    def runs_at(self, place: Place) -> int:
        here = [op for op in self.kernel.ops if self.kernel.place(op)[:2] == place[:2]]
        return max(map(self.runs, here), default=self.ctas_in_sm)

    def _count(self, loop: Loop) -> int:
        def size(_: str, tensor: str, axis: int) -> int:
            return self.launch.shapes[tensor][axis] if self.launch else OPEN_EXTENT

        if loop not in self._iterations:
            formula = count_iterations(self.kernel.job, loop) if isinstance(loop, scf.ForOp) else None
            self._iterations[loop] = OPEN_ITERATIONS if formula is None else evaluate(formula, size)
        return self._iterations[loop]

    def arithmetic(self, steps: Iterable[Operation]) -> float:
        return sum(self.runs(op) * self._cycles(op) for op in steps)

    def _cycles(self, op: Operation) -> float:
        """Of one run. Without dots, the instructions that it became are counted, since then they may set the pace."""
        job, sharers = self.kernel.job, self._sharers
        if op not in sharers or any(flags.UNROLL.get(outer) for outer in enclosing(op)):
            return arithmetic_cycles(job, op)
        codes = self.kernel.emitted(op, "")
        if any(code.opcode.startswith("fma") for code in codes):  # then `div.rn` is only for extreme numbers
            codes = [code for code in codes if not code.opcode.startswith("div.rn")]
        slots = sum(map(_issue_slots, codes))
        return slots * job.warps / ISSUED_PER_CYCLE / sharers[op]

    @cached_property
    def _sharers(self) -> dict[Operation, int]:
        """The arithmetic on tiles, each with the number of such ops that have its place, and so its instructions."""
        kernel = self.kernel
        if any(isinstance(op, ops.DotOp | ScaledDotOp) for op in kernel.ops):
            return {}
        steps = [op for op in kernel.ops if isinstance(op, ops.ElementwiseOp | ops.ReduceOp) and is_tile(op.result)]
        counts = Counter(map(kernel.place, steps))
        return {op: counts[kernel.place(op)] for op in steps}

    @cached_property
    def accesses(self) -> list[ops.SliceOp]:
        return [op for op in self.kernel.ops if isinstance(op, ops.SliceOp) and memory_of(op.memory).space == "global"]

    @cached_property
    def dots(self) -> float:
        return self.arithmetic(op for op in self.kernel.ops if isinstance(op, ops.DotOp))

    @cached_property
    def elementwise(self) -> float:
        return self.arithmetic(op for op in self.kernel.ops if not isinstance(op, ops.DotOp))

    @cached_property
    def moved_bytes(self) -> int:
        return sum(self.runs(op) * bytes_of(op.tile) for op in self.accesses)

    @cached_property
    def memory(self) -> float:
        """Device memory moves each byte once. With no sizes, a dot's operands are taken to come from L2."""
        moved_bytes = self.moved_bytes * self.ctas / max(1, self.ctas_in_sm * self.sms)
        if self.launch:
            moved_bytes = min(moved_bytes, self.launch.tensor_bytes / self.sms)
        elif self.dots:
            return 0
        return moved_bytes / MEMORY_BYTES_PER_CYCLE

    @cached_property
    def busy(self) -> float:
        """What the busiest SM needs, whatever device memory can do."""
        return max(self.moved_bytes / SM_BYTES_PER_CYCLE, self.dots)

    @cached_property
    def least(self) -> float:
        return max(self.memory, self.busy, 1)
