"""Warnings that only an assembler can give: the driver's on a GPU, and `ptxas` ahead of time if it is installed.

Wording one takes the compiler, which is slow to import, so the words are cached.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from phobos import environment, toolkit
from phobos.diagnostics import Remark
from phobos.intmath import round_up
from phobos.runtime import driver
from phobos.runtime.compile import build, cache
from phobos.runtime.compile.build import Compiled, Job
from phobos.runtime.devices.function import load

PRICE_OF_A_CTA_BYTES = 32  # where the compiler itself capped the registers to fit more CTAs, so small a spill pays


def resources(ptx: str, chip: str) -> dict[str, toolkit.Resources]:
    """By entry. Empty if there is no `ptxas` that knows the chip, since the PTX is sound without one."""
    try:
        return toolkit.assemble(ptx, chip).entries
    except toolkit.ToolError as error:
        environment.logger().debug("spills are not known: %s", error)
        return {}


def _kept(key: str, find: Callable[[], list[Remark]]) -> list[str]:
    if (entry := cache.read("checked", key)) is None:
        entry = {"warnings": [str(remark.diagnostic()) for remark in find()]}
        cache.write("checked", key, entry)
    return list(entry["warnings"])


def _scheduled(job: Job) -> Any:
    from phobos.compiler import schedule

    with build.compiling():
        kernel = job.unit.check(job.name, job.constants, job.index_bits)
        return schedule(kernel, job.options, job.target).kernel


def ahead_of_time(job: Job, compiled: Compiled) -> list[str]:
    def find() -> list[Remark]:
        used = resources(compiled.ptx, job.chip).get(job.name)
        if not (used and (used.spill_store_bytes or used.losses)):
            return []
        from phobos.analysis.pressure import assembler_remarks

        kernel = _scheduled(job)
        return assembler_remarks(kernel, kernel.remarks, used)

    return _kept(cache.digest(job.key, "ptxas", toolkit.find("ptxas")), find)


def on_gpu(gpu: driver.Gpu, job: Job, compiled: Compiled) -> list[str]:
    local_bytes = load(gpu, compiled.ptx, compiled.contract).attribute("LOCAL_SIZE_BYTES")
    # The arguments of `print` lie in local memory too.
    declared = re.findall(r"__local_depot\d+\[(\d+)\]", compiled.ptx) if local_bytes else []
    spilled_bytes = local_bytes - max((round_up(int(size), 16) for size in declared), default=0)

    def find() -> list[Remark]:
        from phobos.analysis.pressure import spill_remarks

        kernel, amount = _scheduled(job), f"each thread keeps {spilled_bytes} bytes of them in local memory"
        if spilled_bytes <= PRICE_OF_A_CTA_BYTES and kernel.min_blocks != job.checked().min_blocks:
            return []
        return spill_remarks(kernel.name, kernel.span, kernel.remarks, amount)

    return _kept(cache.digest(job.key, "driver", spilled_bytes), find) if spilled_bytes > 0 else []
