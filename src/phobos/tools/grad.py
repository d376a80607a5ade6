"""`phobos grad`: a kernel's backward kernels, as source."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from phobos import environment
from phobos.tools.common import UsageError, add_source_options, spare_sources, split_settings, write_whole


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .ph or .py file")
    parser.add_argument("--kernel", metavar="NAME", help="which kernel, if the file has several")
    inputs = "the inputs whose gradients are wanted (default: all that hold floats)"
    parser.add_argument("--wrt", action="append", metavar="X,W", help=inputs)
    parser.add_argument("-o", "--output", metavar="OUT.ph", help="write it here (default: to standard output)")
    add_source_options(parser)


def run(options: argparse.Namespace) -> int:
    from phobos.gradients.derivation import derive
    from phobos.runtime.module import load
    from phobos.tools.checking import library_of, settings_of

    module = load(options.file)
    if options.kernel is None and len(module) != 1:
        raise UsageError(f"say which kernel with --kernel; {options.file} has: {', '.join(module) or 'none'}")
    kernel = module[options.kernel or next(iter(module))]
    unit = replace(kernel.unit, library=library_of(options))
    constants = settings_of(options.set, [unit.program.kernels[kernel.name]], options.file)
    bits = unit.index_bits(constants, options.index_bits or environment.index_bits())
    wrt = options.wrt and split_settings(options.wrt)
    source = derive(unit.program, kernel.name, wrt, unit.with_sizes(kernel.name, constants), bits, unit.library).source
    if options.output in (None, "-"):
        sys.stdout.write(source)
    else:
        spare_sources(Path(options.output), options)
        write_whole({Path(options.output): source.encode()})
    return 0
