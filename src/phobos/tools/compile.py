"""`phobos compile`: PTX and a launch contract, for any host."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from phobos import contract, environment
from phobos.runtime.compile.build import compiling, show_phase
from phobos.tools.common import UsageError, add_source_options, is_special, spare_sources, write_whole


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .ph file, or a .py file that defines kernels")
    output = "write the PTX here, and the launch contract to OUT.json (default: the PTX to standard output)"
    parser.add_argument("-o", "--output", metavar="OUT.ptx", help=output)
    layouts = "assume nothing about the tensors' strides, alignment or overlap"
    parser.add_argument("--any-layout", action="store_true", help=layouts)
    add_source_options(parser)


@compiling()
def run(options: argparse.Namespace) -> int:
    from phobos.analysis.pressure import assembler_remarks
    from phobos.compiler import compile_kernels
    from phobos.runtime.compile.assumed import ahead_of_time
    from phobos.runtime.devices.spills import resources
    from phobos.runtime.kernel import load
    from phobos.tools.checking import check_all, report_remarks, target_of

    paths, target = _output_paths(options), target_of(options)
    kernels = check_all(load(options.file), options.file, options)
    if kernels is None:
        return 1
    jobs = [(kernel, ahead_of_time(kernel.parameters, target, options.any_layout)) for kernel in kernels]
    output = compile_kernels(jobs, target, show_phase if environment.print_phases() else None)
    remarks, used = list(output.remarks), resources(output.ptx, target.name)
    for kernel in [job.kernel for job in output.jobs if job.kernel.name in used]:
        remarks += assembler_remarks(kernel, kernel.remarks, used[kernel.name])
    if not report_remarks([*(remark for kernel in kernels for remark in kernel.remarks), *remarks], options):
        return 1
    if not paths:
        sys.stdout.write(output.ptx)
        return 0
    contracts = json.dumps({"version": contract.VERSION, "kernels": output.contracts}, indent=1) + "\n"
    write_whole(dict(zip(paths, (output.ptx.encode(), contracts.encode()), strict=False)))
    return 0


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
