"""Which chip a GPU's launches are compiled for, when the device names none.

It is the newest whose PTX the GPU runs. But no GPU has run the code of some chips before a user's does. Such a chip
becomes the default only once `phobos doctor --verify` has passed on that model of GPU, and left a record in the cache.
The record holds for one Phobos and one driver, since each of them has a part in making the machine code.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from phobos.diagnostics import LaunchError
from phobos.runtime import driver
from phobos.runtime.compile import cache
from phobos.target import TARGETS, Target, runs_on

RECORD_VERSION = 1


class ChipChoice(NamedTuple):
    target: Target
    reason: str
    unverified: Target | None = None  # a newer chip that the GPU could run


def runnable_chips(gpu: driver.Gpu) -> list[Target]:
    """The best comes first."""
    found = [t for t in TARGETS.values() if runs_on(t, gpu.capability) and t.shared_bytes <= gpu.shared_bytes]
    if not found:
        major, minor = gpu.capability
        raise LaunchError(f"the {gpu.name} has compute capability {major}.{minor}, and Phobos needs 7.5 or more")
    return sorted(found, key=lambda target: (target.capability, target.is_for_one_capability), reverse=True)


def choose_chip(gpu: driver.Gpu) -> ChipChoice:
    chips = runnable_chips(gpu)
    best = chips[0]
    if best.is_default:
        return ChipChoice(best, "it is the newest chip whose PTX this GPU runs")
    record = cache.read("verified", _key(gpu, best), touch=False)
    if record == _record(gpu, best, passed=True):
        return ChipChoice(best, "`phobos doctor --verify` has passed on this model of GPU")
    if record == _record(gpu, best, passed=False):
        reason = f"{best.name} has failed `phobos doctor --verify` here"
    elif record:
        reason = f"Phobos or the driver has changed since {best.name} was verified here"
    else:
        reason = f"{best.name} has not been verified on this GPU"
    return ChipChoice(next(chip for chip in chips if chip.is_default), reason, best)


def how_to_unlock(target: Target) -> str:
    return f"`phobos doctor --verify` makes {target.name} the default if it passes; `cuda:{target.name}` forces it"


def record_verification(gpu: driver.Gpu, target: Target, passed: bool) -> bool:
    """Returns whether the record could be written."""
    return cache.write("verified", _key(gpu, target), _record(gpu, target, passed))


def _key(gpu: driver.Gpu, target: Target) -> str:
    return cache.digest(gpu.name, gpu.capability, target.name)


def _record(gpu: driver.Gpu, target: Target, passed: bool) -> dict[str, Any]:
    return {
        "version": RECORD_VERSION,
        "gpu": gpu.name,
        "chip": target.name,
        "compiler": cache.compiler_digest(),
        "driver": int(driver.call("cuDriverGetVersion")),
        "passed": passed,
    }
