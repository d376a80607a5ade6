"""Names the pass at fault: the first that leaves invalid IR, or a tile IR from which `cpu` gets wrong values."""

import warnings
from dataclasses import replace

from fuzz.compare import Fault, Judge, arguments, describe, run

import phobos
from phobos import compiler
from phobos.ir.gpu.verify import verify_ops
from phobos.reference.transformed import run_transformed
from phobos.runtime.devices.device import choose_device
from phobos.runtime.matching import match


class Blamed(Exception):
    pass


def blame(case, device, declined=(), run_on_cpu=True):
    """A fault whose kind names the pass, or None. Without `run_on_cpu` the IR is only verified."""
    kernel, target = phobos.parse(case.source).test, choose_device(device, None).target
    variants = kernel._current
    call = match(variants, (*arguments(case).values(), *case.scalars), (), {}, {}, None).call(None)
    variant = variants.describe(call, variants.fixed_by(call, {}), target, declined)
    job, watch = variant.job, Watch(case, Judge(case, run(kernel, case, "cpu")[0]) if run_on_cpu else None)
    try:
        with warnings.catch_warnings(action="ignore"):
            checked = job.unit.check(job.name, job.constants, job.index_bits)
            compiler.lower_kernels([(checked, job.options)], target, watch)
    except Blamed as blamed:
        return blamed.args[0]
    except Exception as error:
        return Fault(f"the pass that follows {watch.last_phase} fails", describe(error).detail)
    return None


class Watch:
    """Sees the kernel after each pass, and then each of its prepasses."""

    def __init__(self, case, judge):
        self.case, self.judge = case, judge
        self.transforms = {transform.__name__.replace("_", "-") for transform in compiler.TRANSFORMS}
        self.transformed = {}  # the job of each kernel, by its name
        self.last_phase = None

    def __call__(self, phase, job):
        self.last_phase = phase
        try:
            verify_ops(job.kernel.func)
        except Exception as error:
            raise Blamed(Fault(f"invalid IR after {phase}", str(error))) from None
        if self.judge and phase in self.transforms:
            self.transformed[job.kernel.name] = job.with_schedule(job.schedule)  # a copy, which is never lowered
            if fault := self.fault_on_cpu(f"wrong on cpu after {phase}"):
                raise Blamed(fault)

    def fault_on_cpu(self, kind):
        job, arrays = self.transformed["test"], arguments(self.case)
        prepasses = [
            (self.transformed.get(first.kernel.name) or replace(job, kernel=first.kernel, spread=1), first.grid)
            for first in job.prepasses
        ]
        args = *arrays.values(), *(x for x in self.case.scalars if x is not None)
        try:
            run_transformed(job, args, self.case.grid, prepasses)
        except phobos.KernelError as error:
            return Fault(kind, str(error))
        return self.judge.fault(arrays, kind)
