"""A GPU's theoretical peaks, from its attributes. All are dense, and count a multiply-add as two operations."""

from __future__ import annotations

from phobos.diagnostics import LaunchError
from phobos.frozen import frozen
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import parse_device
from phobos.runtime.driver import Gpu
from phobos.target import TARGETS, Rates

_HALVED_ON_GEFORCE = ("f16", "bf16", "tf32", "fp8")  # but a block-scaled fp8 MMA runs at the full rate
# Jetson Orin runs the PTX of sm_86, on tensor cores that are twice as fast.
_ORIN = Rates(fma={"f32": 256, "f16": 512}, tensor={"f16": 2048, "f16acc": 2048, "bf16": 2048, "i8": 4096})
_RATES = {chip.capability: chip.rates for chip in TARGETS.values()} | {(8, 7): _ORIN}
_BLOCK_SCALED = {chip.capability for chip in TARGETS.values() if chip.block_scaled_mma}
# These share a capability with other GPUs, but their tensor cores are missing, far fewer or slower.
_CUT_DOWN = ("GTX", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "H20", "L40")


@frozen
class Theory:
    """`fma` and `tensor` give operations a second at `clock_hz`, by type. What is unknown is left out."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    clock_hz: int  # the highest
    bytes_per_second: int
    fma: dict[str, float]
    tensor: dict[str, float]
    unknown: str | None  # why some figures are missing, if they are

    @classmethod
    def of(cls, name: str, capability: tuple[int, int], sm_count: int, clock_hz: int, bytes_per_second: int) -> Theory:
        per_clock = _RATES.get(capability, Rates())
        fma, tensor = per_clock.fma, per_clock.tensor
        unknown = None
        if not fma:
            unknown = f"the {name} has compute capability {capability[0]}.{capability[1]}, whose rates are unknown"
        elif any(word in _CUT_DOWN or word.startswith("MX") for word in name.replace("-", " ").split()):
            fma, tensor = {"f32": fma["f32"]}, {}
            unknown = f"the {name} is slower than others of its kind, so only its f32 rate is known"
        elif "GeForce" in name:
            halved = [kind for kind in _HALVED_ON_GEFORCE if kind != "fp8" or capability not in _BLOCK_SCALED]
            tensor = {kind: count // 2 if kind in halved else count for kind, count in tensor.items()}
        rates = ({kind: float(count * sm_count * clock_hz) for kind, count in unit.items()} for unit in (fma, tensor))
        return cls(name, capability, sm_count, clock_hz, bytes_per_second, next(rates), next(rates), unknown)

    @classmethod
    def of_gpu(cls, gpu: Gpu) -> Theory:
        return cls.of(gpu.name, gpu.capability, gpu.sm_count, gpu.clock_hz, gpu.memory_bytes_per_second)


def open_device(device: str | int) -> Cuda:
    kind, ordinal, target = parse_device(f"cuda:{device}" if str(device).isdecimal() else str(device))
    if kind != "cuda":
        raise LaunchError(f"only a GPU has peaks, and `{device}` is not one")
    return Cuda.open(ordinal or 0, target)


def theoretical(device: str | int = "cuda") -> Theory:
    """Runs nothing on the GPU."""
    return Theory.of_gpu(open_device(device).gpu)
