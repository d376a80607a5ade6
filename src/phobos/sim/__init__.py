"""Runs PTX in NumPy, and finds the faults and races that a GPU would hide. The files, in reading order:

parser, decoder, program     PTX text, as functions on a register file
instructions/, numbers       what each instruction does, with `specials`, and `bundles` for speed
grid, cta, threads           which threads run next
memory, storage              the bytes behind an address, with `tensor_map` and `tensor_memory`
barriers, in_flight          waiting for other threads, and for asynchronous work
clocks, shadow               the race detector
streams, deadlock, faults    the other checks, and how all report
inline                       the text of an `asm`
"""

from phobos.sim.grid import DEFAULT_STEP_LIMIT, launch
from phobos.sim.memory import Memory
from phobos.sim.streams import Stream
from phobos.sim.tensor_map import TensorMap

__all__ = ["DEFAULT_STEP_LIMIT", "Memory", "Stream", "TensorMap", "launch"]
