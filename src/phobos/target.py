"""What each chip can do. Passes ask these fields, and never compare chip numbers."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

KB = 1024
STATIC_SHARED_BYTES = 48 * KB
REGISTERS_PER_SM = 65536
MAX_THREADS = 1024
GRID_LIMITS = (2**31 - 1, 65535, 65535)
MAX_EXTENT = 2**46 - 1  # of any tensor's axis. Only a broadcast view could be longer. It keeps positions from wrapping.
# Under a 32-bit index or a tensor map. A tile may reach past its tensor, and its last position must not wrap either.
MAX_NARROW_EXTENT = 2**31 - 2**20


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one CTA may ask for
    resident_warps: int  # the most on one SM
    resident_ctas: int
    reserved_shared_bytes: int = KB  # that the driver keeps for each CTA
    ptx_version: tuple[int, int] = (8, 0)
    mma_depth_bytes: int = 32  # bytes along k in one `mma.sync`
    bf16: bool = True  # tensor cores and conversions
    tf32: bool = True
    fp8: bool = False  # tensor cores and conversions
    short_fp8_sums: bool = False  # its fp8 tensor cores keep only about 14 bits of a sum
    packed_convert: bool = True  # `cvt.rn.f16x2.f32`
    cp_async: bool = True
    stmatrix: bool = False
    bf16_atomics: bool = False
    wgmma: bool = False
    tma: bool = False  # with it come the ABI's extras: a producer warp, clusters, scratch, a persistent grid


SM_75 = Target("sm_75", (7, 5), 64 * KB, 32, 16, reserved_shared_bytes=0, mma_depth_bytes=16)
SM_75 = replace(SM_75, bf16=False, tf32=False, packed_convert=False, cp_async=False)
SM_80 = Target("sm_80", (8, 0), 163 * KB, 64, 32)
SM_90 = Target("sm_90", (9, 0), 227 * KB, 64, 32, fp8=True, stmatrix=True, bf16_atomics=True)

TARGETS = {
    target.name: target
    for target in (
        SM_75,
        SM_80,
        Target("sm_86", (8, 6), 99 * KB, 48, 16),
        Target("sm_89", (8, 9), 99 * KB, 48, 24, fp8=True, short_fp8_sums=True),
        SM_90,
        replace(SM_90, name="sm_90a", short_fp8_sums=True, wgmma=True, tma=True),
        Target("sm_120", (12, 0), 99 * KB, 48, 24, ptx_version=(8, 7), fp8=True, stmatrix=True, bf16_atomics=True),
    )
}
DEFAULT_CHIP = "sm_75"


def find_target(chip: str) -> Target:
    """The target for `sm_80`, `SM_80`, `sm80` or `80`. Raises ValueError, with the valid names, for any other."""
    name = "sm_" + re.sub(r"^sm[_-]?", "", chip.strip().lower())
    if name not in TARGETS:
        raise ValueError(f"unknown chip `{chip}`; the chips are {', '.join(TARGETS)}")
    return TARGETS[name]


def runs_on(target: Target, capability: tuple[int, int]) -> bool:
    """Whether a card of this compute capability accepts the target's PTX."""
    return target.capability == capability if target.name.endswith("a") else target.capability <= capability
