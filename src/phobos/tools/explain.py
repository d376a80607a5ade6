"""`phobos explain`: what each source line became, and why. It needs no GPU."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from phobos import environment
from phobos.tools.common import UsageError, add_source_options, spare_sources, write_whole


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .ph file, or a .py file that defines kernels")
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
    add_source_options(parser)


def run(options: argparse.Namespace) -> int:
    from phobos.explain import NoSuchLine, Terminal, render, report_on
    from phobos.runtime.compile.assumed import ahead_of_time, as_launched
    from phobos.runtime.module import load
    from phobos.tools.checking import check_all, report_remarks, target_of

    if options.full and options.line is None:
        raise UsageError("--full goes with --line")
    if options.html:
        spare_sources(options.html, options)
    target, module = target_of(options), load(options.file)
    if options.kernel is not None:
        try:
            name = module[options.kernel].name
        except LookupError as error:
            raise UsageError(str(error)) from None
    kernels = check_all(module, options.file, options)
    if kernels is None:
        return 1
    reports = []
    for kernel in kernels:
        if options.kernel is None or kernel.name == name:
            assumed = ahead_of_time(kernel.parameters, target, options.any_layout)
            assumed = as_launched(kernel.parameters, target) if options.launched else assumed
            reports.append(report_on(kernel, assumed, target, options.line is not None or bool(options.html)))

    is_terminal = sys.stdout.isatty()
    terminal = Terminal(shutil.get_terminal_size().columns if is_terminal else 120, is_terminal and environment.color())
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
