"""What each line of a kernel became, and why: as text, as JSON or as a web page.

report, gathering, facts   compile a kernel, and collect what is known of each line
facts from the IR          tiles, transfers, sorting, schedule, shared_map, occupancy, pictures
facts from the PTX         listings, addresses, banks, sectors
what costs most            effort, costs, waste, profile
showing it                 text, page, notebook
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from phobos.diagnostics import Error
from phobos.explain.page import page
from phobos.explain.report import VERSION, Report, report_on
from phobos.explain.text import Terminal

__all__ = ["FORMATS", "NoSuchLine", "Report", "Terminal", "render", "report_on"]

FORMATS = ("text", "json", "html")


class NoSuchLine(Error):
    """The line to follow is in none of the kernels."""


def render(
    reports: Sequence[Report],
    line: int | None = None,
    format: str = "text",
    terminal: Terminal | None = None,
    in_full: bool = False,
) -> str:
    """With a `line`, text and JSON are about that line alone, in each kernel that has it."""
    chosen = [(report, None if line is None else report.line(line)) for report in reports]
    if line is not None and not (chosen := [pair for pair in chosen if pair[1]]):
        starts = ", ".join(f"`{report.name}` starts on line {report.job.kernel.span.line}" for report in reports)
        raise NoSuchLine(f"line {line} is not part of a kernel: {starts}")
    if format == "html":
        return page(reports, line)
    if format == "json":
        kernels = [report.to_json(only) for report, only in chosen]
        return json.dumps({"version": VERSION, "kernels": kernels}, indent=None if line else 1) + "\n"
    terminal = terminal or Terminal()
    return "\n".join(terminal.line(r, only, in_full) if only else terminal.kernel(r) for r, only in chosen)
