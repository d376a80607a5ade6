"""Compiles from the inside: checked kernels, their gpu IR, and launches of PTX by its contract."""

import phobos
from phobos.check import check_kernel, module_index_bits
from phobos.compiler import lower_kernels
from phobos.ir.gpu.verify import verify_module, verify_ops
from phobos.runtime.compile import build
from phobos.runtime.compile.assumed import ahead_of_time, as_launched
from phobos.syntax import make_source, parse_program
from phobos.target import find_target


def jobs_of(text, chip, is_ahead_of_time=False, **constants):
    """Each kernel of the text, with the options that dense tensors give it."""
    program, target = parse_program(make_source(text, "test.ph")), find_target(chip)
    bits = module_index_bits(program, constants, None)
    kernels = [check_kernel(program, name, constants, bits) for name in program.kernels]
    if is_ahead_of_time:
        return [(kernel, ahead_of_time(kernel.parameters, target, False)) for kernel in kernels]
    return [(kernel, as_launched(kernel.parameters, target)) for kernel in kernels]


def verified_gpu_ir(jobs, chip):
    """The gpu IR of the jobs. The IR is verified after every pass."""
    module, _ = lower_kernels(jobs, find_target(chip), lambda phase, job: verify_ops(job.kernel.func))
    verify_module(module)
    return module


def kernel_with_code(monkeypatch, signature, stand_in, translation):
    """A kernel with this signature, which launches the translation's PTX by its contract in place of its own.

    `stand_in` is a body that reads and writes the same tensors.
    """
    (contract,) = translation.contracts
    monkeypatch.setattr(build, "build", lambda job: build.Compiled(translation.ptx, contract, []))
    name, bits = contract["entry"], contract["index_bits"]
    return phobos.parse(f"@index_bits({bits}) kernel {name}({signature}) {{ {stand_in} }}")[name]
