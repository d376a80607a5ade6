"""What each chip can do, and how fast. Passes ask these fields, and never compare chip numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field, replace
from typing import NamedTuple

from phobos.dtypes import F16, F32, DType
from phobos.frozen import frozen

KB = 1024
MUCH_SHARED_BYTES = 64 * KB  # it leaves less of an SM's L1 than kernels need that stream through registers
STATIC_SHARED_BYTES = 48 * KB
REGISTERS_PER_SM = 65536
MAX_THREADS = 1024
VECTOR_BYTES = 16  # the widest load or store of one thread
SECTOR_BYTES = 32  # the least that moves between L2 and an SM
CACHE_LINE_BYTES = 128
GRID_LIMITS = (2**31 - 1, 65535, 65535)
# Under a 32-bit index or a tensor map. A tile may reach past its tensor, and its last position must not wrap either.
MAX_NARROW_EXTENT = 2**31 - 2**20


class Driver(NamedTuple):
    cuda: int  # as `cuDriverGetVersion` gives it: 12080 is CUDA 12.8
    release: int


CUDA_12 = Driver(12000, 525)


@frozen
class Rates:
    """Dense operations of one SM in one clock, by type. A multiply-add counts as two."""

    fma: Mapping[str, int] = field(default_factory=dict)
    tensor: Mapping[str, int] = field(default_factory=dict)  # floats accumulate in f32, but `f16acc` is f16 in f16


@frozen
class Target:
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one CTA may ask for
    resident_warps: int  # the most on one SM
    resident_ctas: int
    sms: int  # of a common GPU with this chip, for choices that are made with none at hand
    reserved_shared_bytes: int = KB  # that the driver keeps for each CTA
    ptx_version: tuple[int, int] = (8, 0)
    first_driver: Driver = CUDA_12  # the first that reads `ptx_version`
    rates: Rates = field(default_factory=Rates, compare=False, repr=False)
    is_default: bool = True  # whether a launch may pick it by itself. If not, it must be verified or asked for.

    # Instructions
    mma_depth_bytes: int = 32  # bytes along k in one `mma.sync`
    f64_mma_shape: tuple[int, ...] = ()  # m and k of `mma.sync` on `f64`, where that is faster than the FMA units
    bf16: bool = True  # tensor cores and conversions
    tf32: bool = True
    fp8: bool = False  # tensor cores and conversions
    short_fp8_sums: bool = False  # its fp8 tensor cores keep only about 14 bits of an accumulator
    packed_convert: bool = True  # `cvt.rn.f16x2.f32`
    cp_async: bool = True
    redux: bool = True  # `redux.sync`, which folds an integer over a warp
    stmatrix: bool = False
    bf16_atomics: bool = False
    vector_atomics: bool = False  # `red.global.add.v4.f32`, and the same on pairs of halves
    dependent_launch: bool = False  # `griddepcontrol`, under which a launch starts before the last one has ended
    wgmma: bool = False
    tcgen05: bool = False  # MMAs with accumulators in tensor memory
    tcgen05_i8: bool = False
    tma: bool = False  # `cp.async.bulk.tensor`, and so tensor maps among the arguments

    register_trading: bool = False  # `setmaxnreg`
    block_scaled_mma: bool = False  # `mma.sync` with scales, which on a GeForce takes fp8 at twice the plain rate
    tma_into_own_cta: bool = False  # ptxas makes a call of each copy into `.shared::cluster`, so they name the CTA

    # What its launch contract may ask of a host, beyond a plain launch. Each is part of the chip's ABI.
    warp_specialization: bool = False  # threads beyond those of `@launch`, for a producer warp
    clusters: bool = False  # a launch in clusters, whose CTAs share copies by multicast
    persistent_grid: bool = False  # fewer CTAs than tiles, each of which loops over several
    prepasses: bool = False  # launches before the kernel's own, and the workspaces that they fill
    plain_abi: bool = False  # it was released without these and TMA, so only Phobos's own launcher gets them

    @property
    def is_for_one_capability(self) -> bool:
        """Whether its PTX has instructions that later GPUs lack."""
        return self.name.endswith("a")

    @property
    def ahead_of_time(self) -> Target:
        """The chip as PTX for another host sees it."""
        if not self.plain_abi:
            return self
        return replace(self, tma=False, warp_specialization=False, persistent_grid=False)

    def atomic_run(self, kind: str, dtype: DType) -> int:
        """How many neighbouring elements of a tensor one atomic `add`, `max` or `min` can take."""
        if kind != "add" or not (dtype == F32 or dtype.is_half):
            return 1
        if self.vector_atomics:
            return 16 // dtype.bytes
        return 2 if dtype == F16 or (dtype.is_half and self.bf16_atomics) else 1


SM_75 = Target(
    "sm_75",
    capability=(7, 5),
    shared_bytes=64 * KB,
    resident_warps=32,
    resident_ctas=16,
    sms=40,
    reserved_shared_bytes=0,
    rates=Rates(fma={"f32": 128, "f64": 4, "f16": 256}, tensor={"f16": 1024, "f16acc": 1024, "i8": 2048}),
    mma_depth_bytes=16,
    bf16=False,
    tf32=False,
    packed_convert=False,
    cp_async=False,
    redux=False,
)
SM_80 = Target(
    "sm_80",
    capability=(8, 0),
    shared_bytes=163 * KB,
    resident_warps=64,
    resident_ctas=32,
    sms=108,
    rates=Rates(
        fma={"f32": 128, "f64": 64, "f16": 512, "bf16": 256},
        tensor={"f16": 2048, "f16acc": 2048, "bf16": 2048, "tf32": 1024, "i8": 4096, "f64": 128},
    ),
    f64_mma_shape=(8, 4),
)
SM_86 = Target(
    "sm_86",
    capability=(8, 6),
    shared_bytes=99 * KB,
    resident_warps=48,
    resident_ctas=16,
    sms=82,
    rates=Rates(
        fma={"f32": 256, "f64": 4, "f16": 256, "bf16": 256},
        tensor={"f16": 1024, "f16acc": 1024, "bf16": 1024, "tf32": 512, "i8": 2048},
    ),
)
SM_89 = Target(
    "sm_89",
    capability=(8, 9),
    shared_bytes=99 * KB,
    resident_warps=48,
    resident_ctas=24,
    sms=128,
    rates=Rates(fma=SM_86.rates.fma, tensor={**SM_86.rates.tensor, "fp8": 2048}),
    fp8=True,
    short_fp8_sums=True,
)
SM_90 = Target(
    "sm_90",
    capability=(9, 0),
    shared_bytes=227 * KB,
    resident_warps=64,
    resident_ctas=32,
    sms=132,
    rates=Rates(
        fma={"f32": 256, "f64": 128, "f16": 512, "bf16": 512},
        tensor={"f16": 4096, "f16acc": 4096, "bf16": 4096, "tf32": 2048, "i8": 8192, "fp8": 8192, "f64": 256},
    ),
    f64_mma_shape=(16, 8),
    fp8=True,
    stmatrix=True,
    bf16_atomics=True,
    vector_atomics=True,
    dependent_launch=True,
    tma=True,
    warp_specialization=True,
    persistent_grid=True,
    plain_abi=True,
)
SM_90A = replace(
    SM_90,
    name="sm_90a",
    short_fp8_sums=True,
    wgmma=True,
    register_trading=True,
    clusters=True,
    prepasses=True,
    plain_abi=False,
)
SM_100A = Target(
    "sm_100a",
    capability=(10, 0),
    shared_bytes=227 * KB,
    resident_warps=64,
    resident_ctas=32,
    sms=148,
    ptx_version=(8, 7),
    first_driver=Driver(12080, 570),
    rates=Rates(
        fma={"f32": 256, "f64": 128, "f16": 256, "bf16": 256},
        tensor={"f16": 8192, "f16acc": 8192, "bf16": 8192, "tf32": 4096, "i8": 16384, "fp8": 16384, "f64": 128},
    ),
    is_default=False,
    register_trading=True,
    fp8=True,
    stmatrix=True,
    bf16_atomics=True,
    vector_atomics=True,
    dependent_launch=True,
    tcgen05=True,
    tcgen05_i8=True,
    tma=True,
    warp_specialization=True,
    clusters=True,
    persistent_grid=True,
    prepasses=True,
)
SM_103A = replace(
    SM_100A,
    name="sm_103a",
    capability=(10, 3),
    ptx_version=(8, 8),
    first_driver=Driver(12090, 575),
    rates=Rates(
        fma={**SM_100A.rates.fma, "f64": 4},
        tensor={**SM_100A.rates.tensor, "i8": 512, "f64": 4},
    ),
    tcgen05_i8=False,
)
SM_120 = Target(
    "sm_120",
    capability=(12, 0),
    shared_bytes=99 * KB,
    resident_warps=48,
    resident_ctas=24,
    sms=170,
    ptx_version=(8, 7),
    first_driver=Driver(12080, 570),
    rates=SM_89.rates,
    fp8=True,
    stmatrix=True,
    bf16_atomics=True,
    vector_atomics=True,
    dependent_launch=True,
)
SM_120A = replace(
    SM_120,
    name="sm_120a",
    is_default=False,
    tma=True,
    register_trading=True,
    block_scaled_mma=True,
    tma_into_own_cta=True,
    warp_specialization=True,
    persistent_grid=True,
)
SM_121A = replace(
    SM_120A, name="sm_121a", capability=(12, 1), sms=48, ptx_version=(8, 8), first_driver=Driver(12090, 575)
)

_CHIPS = SM_75, SM_80, SM_86, SM_89, SM_90, SM_90A, SM_100A, SM_103A, SM_120, SM_120A, SM_121A
TARGETS = {target.name: target for target in _CHIPS}
FP8_PTX_VERSION = (8, 4)  # a kernel with fp8 tensor-core instructions needs at least this, whatever its chip
VECTOR_ATOMICS_PTX_VERSION = (8, 1)  # likewise
# By the `.version` of PTX.
FIRST_DRIVERS = {"{}.{}".format(*target.ptx_version): target.first_driver for target in TARGETS.values()}
FIRST_DRIVERS["{}.{}".format(*FP8_PTX_VERSION)] = Driver(12040, 550)
FIRST_DRIVERS["{}.{}".format(*VECTOR_ATOMICS_PTX_VERSION)] = Driver(12010, 530)
DEFAULT_CHIP = "sm_75"


def find_target(chip: str) -> Target:
    """The target for `sm_80`, `SM_80`, `sm80` or `80`. Raises ValueError, with the valid names, for any other."""
    name = "sm_" + re.sub(r"^sm[_-]?", "", chip.strip().lower())
    if name not in TARGETS:
        raise ValueError(f"unknown chip `{chip}`; the chips are {', '.join(TARGETS)}")
    return TARGETS[name]


def runs_on(target: Target, capability: tuple[int, int]) -> bool:
    """Whether a GPU of this compute capability accepts the target's PTX."""
    return target.capability == capability if target.is_for_one_capability else target.capability <= capability
