"""How many CTAs of a kernel one SM holds, by the rules of NVIDIA's occupancy calculator."""

from __future__ import annotations

from phobos.frozen import frozen
from phobos.intmath import cdiv, round_up
from phobos.layout.tensor_memory import COLUMNS
from phobos.target import REGISTERS_PER_SM, Target


@frozen
class Occupancy:
    ctas: int
    warps: int
    most_warps: int
    limited_by: list[str]


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int, columns: int = 0) -> Occupancy:
    """A CTA that finds too few `columns` of tensor memory waits for them, and so does not count."""
    most_warps, most_ctas, reserved_bytes = target.resident_warps, target.resident_ctas, target.reserved_shared_bytes
    warps = cdiv(threads, 32)
    # Each quarter of an SM has its own register file, which it deals out to warps in blocks of 256.
    warps_by_registers = REGISTERS_PER_SM // 4 // round_up(32 * max(1, registers), 256) * 4
    taken_bytes = round_up(shared_bytes + reserved_bytes, 128 if reserved_bytes else 256)
    limits = {
        "registers": warps_by_registers // warps,
        "shared memory": (target.shared_bytes + reserved_bytes) // max(1, taken_bytes),
        "threads": most_warps // warps,
        "the count of CTAs": most_ctas,
    }
    if columns:
        limits["tensor memory"] = COLUMNS // columns
    ctas = min(limits.values())
    return Occupancy(ctas, ctas * warps, most_warps, [name for name, limit in limits.items() if limit == ctas])
