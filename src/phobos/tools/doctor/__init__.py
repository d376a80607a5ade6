"""`phobos doctor`: what is installed and which chip each GPU gets, and with `--verify`, whether that chip is right."""

from __future__ import annotations

import argparse
from pathlib import Path

from phobos.tools.common import UsageError, table
from phobos.tools.doctor.findings import examine

_VERIFY_OPTIONS = ("device", "only", "programs", "timeout", "jobs", "report")


def _whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 7):
        raise argparse.ArgumentTypeError(f"expected a whole number below a million, but got `{text}`")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--verify", action="store_true", help="run the examples and generated programs on the GPU, against cpu")
    add("--device", help="cuda, cuda:N, cuda:CHIP, cuda:N:CHIP or sim:CHIP (default: the first GPU, as its own chip)")
    add("--only", metavar="PATTERN", help="run only the cases whose names match, as in `flash*` or `program 7`")
    add("--programs", type=_whole_number, metavar="N", help="how many programs to generate (default: 200)")
    add("--timeout", type=_whole_number, metavar="SECONDS", help="the longest that one case may take (default: 120)")
    add("--jobs", type=_whole_number, metavar="N", help="how many cases run at once (default: up to 4)")
    add("--report", type=Path, metavar="FILE", help="where to write the report (default: phobos-verify.json)")


def run(options: argparse.Namespace) -> int:
    if options.verify:
        from phobos.tools.doctor.verify import verify  # it needs all the packages, and `examine` must work without

        return verify(options)
    for name in _VERIFY_OPTIONS:
        if getattr(options, name) is not None:
            raise UsageError(f"--{name} goes with --verify")
    findings = examine()
    rows = []
    for one in findings:
        rows.append([one.topic, one.state])
        if one.cure:
            rows.append(["", f"help: {one.cure}"])
    print("\n".join(table(rows)))
    return int(any(finding.is_fault for finding in findings))
