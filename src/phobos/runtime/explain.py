"""Explains a variant that was compiled, by compiling it again with the passes' decisions kept."""

from __future__ import annotations

from phobos.diagnostics import Error
from phobos.explain import FORMATS, render, report_on
from phobos.runtime import build


def explain(job: build.Job, line: int | None, format: str) -> str:
    if format not in FORMATS:
        raise Error(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    with build.compiling():
        kernel = job.unit.check(job.name, job.constants, job.index_bits)
        report = report_on(kernel, job.options, job.target, line is not None or format == "html")
    return render([report], line, format)
