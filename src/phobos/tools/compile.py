"""`phobos compile`: PTX and a launch contract, for any host."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from phobos import contract, environment
from phobos.diagnostics import CompileError, Source
from phobos.runtime.compile.build import compiling, show_phase
from phobos.tools.common import (
    UsageError,
    add_decline_option,
    add_source_options,
    is_special,
    spare_sources,
    write_whole,
)

Show = Callable[[str, str], None] | None
Compiled = tuple[str, list[contract.Contract]]  # the PTX, and the contract of each kernel


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a .ph file, a .py file that defines kernels, or a .mlir file of gpu IR"
    )
    output = "write the PTX here, and the launch contract to OUT.json (default: the PTX to standard output)"
    parser.add_argument("-o", "--output", metavar="OUT.ptx", help=output)
    layouts = "assume nothing about the tensors' strides, alignment or overlap"
    parser.add_argument("--any-layout", action="store_true", help=layouts)
    add_decline_option(parser)
    add_source_options(parser)


@compiling()
def run(options: argparse.Namespace) -> int:
    paths = _output_paths(options)
    compile_file = _compile_gpu_ir if Path(options.file).suffix.lower() == ".mlir" else _compile_source
    compiled = compile_file(options, show_phase if environment.print_phases() else None)
    if compiled is None:
        return 1
    ptx, contracts = compiled
    if not paths:
        sys.stdout.write(ptx)
        return 0
    version = max(found["version"] for found in contracts)
    described = json.dumps({"version": version, "kernels": contracts}, indent=1) + "\n"
    write_whole(dict(zip(paths, (ptx.encode(), described.encode()), strict=False)))
    return 0


def _compile_source(options: argparse.Namespace, show: Show) -> Compiled | None:
    """None if there were errors, which it reports."""
    from phobos.analysis.pressure import assembler_remarks
    from phobos.compiler import compile_kernels
    from phobos.runtime.compile.assumed import ahead_of_time
    from phobos.runtime.devices.spills import resources
    from phobos.tools.checking import check_all, load_reporting_all, report_remarks, target_of

    target = target_of(options)
    kernels = check_all(load_reporting_all(options.file, options), options.file, options)
    if kernels is None:
        return None
    jobs = [(k, ahead_of_time(k.parameters, target, options.any_layout, options.decline)) for k in kernels]
    output = compile_kernels(jobs, target, show)
    remarks, used = list(output.remarks), resources(output.ptx, target.name)
    for kernel in [job.kernel for job in output.jobs if job.kernel.name in used]:
        remarks += assembler_remarks(kernel, kernel.remarks, used[kernel.name])
    if not report_remarks([*(remark for kernel in kernels for remark in kernel.remarks), *remarks], options):
        return None
    return output.ptx, output.contracts


def _compile_gpu_ir(options: argparse.Namespace, show: Show) -> Compiled | None:
    from phobos.compiler import compile_gpu_ir
    from phobos.tools.checking import report_remarks

    for flag in "set", "index_bits", "any_layout", "decline", "no_std", "stdlib":
        if getattr(options, flag):
            raise UsageError(f"--{flag.replace('_', '-')} is for source files; {options.file} has settled that")
    try:
        text = Path(options.file).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise CompileError(None, f"cannot read {options.file}: {error.strerror}") from None
    translation = compile_gpu_ir(Source(options.file, text), show)
    chip = translation.contracts[0]["chip"]
    if options.chip and options.chip.name != chip:
        raise UsageError(f"{options.file} is for {chip}, and not for {options.chip.name}")
    return (translation.ptx, translation.contracts) if report_remarks(translation.remarks.values(), options) else None


def _output_paths(options: argparse.Namespace) -> list[Path]:
    """The PTX's, then the contract's."""
    if options.output in (None, "-"):
        return []
    ptx = Path(options.output)
    if not ptx.name or options.output.endswith(os.sep):
        raise UsageError(f"-o needs the name of a file, not `{options.output}`")
    if is_special(ptx):
        return [ptx]
    if ptx.suffix.lower() == ".json":
        raise UsageError(f"-o names the PTX, and the contract would overwrite it; try `-o {ptx.with_suffix('.ptx')}`")
    paths = [ptx, ptx.with_suffix(".json")]
    for path in paths:
        spare_sources(path, options)
    return paths
