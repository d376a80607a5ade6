"""Places one launch against the GPU's limits."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from phobos.frozen import frozen
from phobos.peak.theory import Theory
from phobos.peak.work import Work, count_work
from phobos.runtime.arguments.call import Binder
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.host import SIM_RESIDENT
from phobos.runtime.plan import Plan
from phobos.runtime.timer import interleaved
from phobos.runtime.tune.sandbox import Sandbox


@frozen
class Placement:
    """All but `work` is None without a GPU."""

    work: Work
    seconds: float | None = None
    theory: Theory | None = None
    l2_bytes: int | None = None

    def peak(self, unit: str, dtype: str) -> float | None:
        if not self.theory:
            return None
        on_fma = self.theory.fma.get(dtype) if dtype == "f64" else None  # where no tensor cores take its products
        return getattr(self.theory, unit).get(dtype, on_fma)

    @property
    def least_seconds(self) -> dict[str, float]:
        """What `memory`, `fma` and `tensor` each need at their peak. One whose peak is unknown is left out."""
        least = {"memory": self.work.bytes / self.theory.bytes_per_second} if self.theory else {}
        for (unit, dtype), count in self.work.operations.items():
            if peak := self.peak(unit, dtype):
                least[unit] = least.get(unit, 0.0) + count / peak
        return least


def place(plan: Plan, args: Sequence[Any]) -> Placement:
    """Counts the work of `plan(*args)`, for NumPy arrays, and times it on copies if the plan is for a GPU."""
    variant, device, job = plan._variant, plan._device, plan._variant.job
    named = dict(zip(plan._variants.parameters, args, strict=True))
    call = Binder(plan._variants.header(job.constants)).call(named)
    kernel = job.unit.check(job.name, job.constants, job.index_bits)
    resident = device.gpu.sm_count if isinstance(device, Cuda) else SIM_RESIDENT
    work = count_work(kernel, [named[name] for name in call.order], variant.grid(plan._grid, call, lambda: resident))
    if not isinstance(device, Cuda):
        return Placement(work)
    read = [parameter["name"] for parameter in plan.parameters if parameter.get("read")]
    sandbox = Sandbox(device, call, read, variant.summary.written)
    try:
        launch = sandbox.launcher(variant, plan._grid)
        sandbox.run_once(launch)
        (samples,) = interleaved([sandbox.burst(launch)])
    finally:
        sandbox.close()
    seconds = statistics.median(samples)
    return Placement(work, seconds, Theory.of_gpu(device.gpu), device.gpu.attribute("L2_CACHE_SIZE"))
