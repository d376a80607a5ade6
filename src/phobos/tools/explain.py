"""`phobos explain`: what each source line became, and why. It needs a GPU only to profile."""

from __future__ import annotations

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from phobos.tools.common import (
    UsageError,
    add_decline_option,
    add_source_options,
    is_colored,
    spare_sources,
    split_settings,
    write_whole,
)
from phobos.tools.run import grid_argument, pick_kernel, prepare

if TYPE_CHECKING:
    from phobos.explain import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .ph file, or a .py file that defines kernels")
    values = "explain the launch that `phobos run` makes with these values, and what its sizes cost"
    parser.add_argument("values", metavar="NAME=VALUE", nargs="*", default=[], help=values)
    parser.add_argument("--grid", type=grid_argument, metavar="X[,Y[,Z]]", help="its grid, if that cannot be inferred")
    profiled = "run that launch on the GPU under ncu, and show each line's share of the time and its main stall"
    parser.add_argument("--profile", action="store_true", help=profiled)
    parser.add_argument("--kernel", metavar="NAME", help="only this kernel (default: all)")
    line = "follow this line through the MLIR, the PTX and the SASS, and draw which thread holds which element"
    parser.add_argument("--line", type=int, metavar="N", help=line)
    parser.add_argument("--full", action="store_true", help="with --line, list every instruction")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    page = "write a web page with the source, the IR and the PTX linked line by line"
    parser.add_argument("--html", metavar="OUT", type=Path, help=page)
    assumed = parser.add_mutually_exclusive_group()
    launched = "explain what a launch from Python gets for dense, aligned tensors (default: what `compile` gives)"
    assumed.add_argument("--launched", action="store_true", help=launched)
    layouts = "assume nothing about the tensors' strides, alignment or overlap"
    assumed.add_argument("--any-layout", action="store_true", help=layouts)
    add_decline_option(parser)
    add_source_options(parser)


def run(options: argparse.Namespace) -> int:
    from phobos.explain import NoSuchLine, Terminal, render
    from phobos.tools.checking import report_remarks

    if options.full and options.line is None:
        raise UsageError("--full goes with --line")
    if options.html:
        spare_sources(options.html, options)
    with_sass = options.line is not None or bool(options.html)
    is_one_launch = options.values or options.grid or options.profile
    reports = [_of_launch(options, with_sass)] if is_one_launch else _of_source(options, with_sass)
    if reports is None:
        return 1

    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else 120
    terminal = Terminal(columns, is_colored(sys.stdout, options))
    try:
        if options.html:
            write_whole({options.html: render(reports, options.line, "html").encode()})
        if options.json or not options.html:
            sys.stdout.write(render(reports, options.line, "json" if options.json else "text", terminal, options.full))
    except NoSuchLine as error:
        raise UsageError(str(error)) from None
    sys.stdout.flush()
    warnings = [remark for report in reports for remark in report.remarks if remark.level == "warning"]
    return 0 if report_remarks(warnings, options) else 1


def _of_source(options: argparse.Namespace, with_sass: bool) -> list[Report] | None:
    from phobos.explain import report_on
    from phobos.runtime.compile.assumed import ahead_of_time, as_launched
    from phobos.tools.checking import check_all, load_reporting_all, target_of

    target, module = target_of(options), load_reporting_all(options.file, options)
    name = None
    if options.kernel is not None:
        try:
            name = module[options.kernel].name
        except LookupError as error:
            raise UsageError(str(error)) from None
    kernels = check_all(module, options.file, options, only=name)
    if kernels is None:
        return None
    reports = []
    for kernel in kernels:
        assumed = ahead_of_time(kernel.parameters, target, options.any_layout)
        assumed = as_launched(kernel.parameters, target) if options.launched else assumed
        reports.append(report_on(kernel, replace(assumed, declined=frozenset(options.decline)), target, with_sass))
    return reports


def _of_launch(options: argparse.Namespace, with_sass: bool) -> Report:
    from phobos import toolkit
    from phobos.runtime.module import load
    from phobos.runtime.plan import report_on_plan
    from phobos.tools.checking import target_of
    from phobos.tools.inputs import make_inputs
    from phobos.tools.profiled import profile

    if options.any_layout or options.index_bits or options.no_std or options.stdlib:
        raise UsageError("--any-layout, --index-bits, --no-std and --stdlib do not go with the values of a launch")
    if options.decline:
        raise UsageError("--decline does not go with the values of a launch; try `--launched` in their place")
    device = f"sim:{target_of(options).name}"
    if options.profile:
        toolkit.require("ncu")
        device = f"cuda:{options.chip.name}" if options.chip else "cuda"
    kernel = pick_kernel(load(options.file), options.kernel, options.file)
    words = [*options.values, *split_settings(options.set)]
    plan = prepare(kernel, make_inputs(kernel, words, seed=0), options.grid, device)
    return report_on_plan(
        plan, with_sass, profile(plan, options.file, words, options.grid) if options.profile else None
    )
