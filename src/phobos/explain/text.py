"""A report as text for a terminal."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from phobos.analysis.resources import registers
from phobos.explain.facts import Fact, count, listed
from phobos.explain.listings import Code
from phobos.explain.pictures import Picture
from phobos.explain.report import Line, Report
from phobos.explain.schedule import schedule_rows
from phobos.frozen import frozen

TITLES = {"checked": "MLIR as checked", "scheduled": "MLIR as scheduled", "ptx": "PTX", "sass": "SASS"}
MOST_CODE = 40  # lines of one listing, unless all are asked for
MOST_ROWS = 18  # of a picture
BAR_WIDTH = 32
_BOLD, _DIM, _HELP = "1", "2", "32"
_LEVELS = {"chose": "36", "declined": "33", "note": "33", "warning": "1;31"}
_WARPS = ("31", "32", "33", "34", "35", "36", "91", "92")


def heading(report: Report) -> str:
    constants = " ".join(f"{name}={value}" for name, value in report.contract["constants"].items())
    title = f"{report.name} for {report.contract['chip']}"
    return f"{title} with {constants}" if constants else title


def cost_rows(report: Report) -> Iterator[tuple[str, str]]:
    """What costs most, each with its cure."""
    for rank, cost in enumerate(report.costs, 1):
        where = f", on line {cost.place.line}" if cost.place else ""
        if cost.place and cost.place.file != report.job.kernel.span.source.name:
            where += f" of {cost.place.file}"
        yield f"cost {rank}", f"{cost.kind}{where}: {cost.message}"
        yield "  help", cost.cure


def summary(report: Report) -> list[tuple[str, str]]:
    """The facts about the kernel as a whole, by topic."""
    job, used, fit = report.job, report.resources, report.occupancy
    threads = f"{job.kernel.threads} in {count(job.warps, 'warp')}"
    if job.producer_threads:
        threads += f", and {job.extra_threads} more for the producer{' and the issuer' * bool(job.issuer_threads)}"
    tensors = job.options.tensors.values()
    if not job.options.ahead_of_time:
        assumed = "as the launcher compiles it, for one specialization"
    elif any(facts.unit_axis is not None for facts in tensors):
        assumed = "ahead of time, for dense rows at aligned addresses"
    else:
        assumed = "ahead of time, for any layout"
    rows = [*cost_rows(report), ("compiled", assumed), ("threads", threads), *schedule_rows(report.schedule)]
    if used and fit:
        spills = f"spills {used.spill_store_bytes} bytes" if used.spill_store_bytes else "no spills"
        budget = registers(job)
        more = f", and up to {budget.consumer} once the producer gives up its own" if budget.are_traded else ""
        rows.append(("registers", f"{used.registers} in each thread{more}; {spills}"))
        warps = f"{fit.warps} of {fit.most_warps} warps"
        rows.append(("occupancy", f"{count(fit.ctas, 'CTA')} on an SM, {warps}, limited by {listed(fit.limited_by)}"))
    else:
        rows.append(("registers", f"not known, nor are spills and occupancy: {report.missing}"))
    kind = "dynamic" if job.is_dynamic else "static"
    shared = f"{job.shared_bytes} bytes, {kind}, of the chip's {job.target.shared_bytes}"
    return [*rows, ("shared", shared if job.shared_bytes else "none")]


def printable(text: str) -> str:
    """A comment must not be able to drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text.expandtabs(4))


@frozen
class Terminal:
    width: int = 120
    color: bool = False

    def _paint(self, text: str, style: str) -> str:
        return f"\033[{style}m{text}\033[0m" if self.color else text

    def _entry(self, label: str, text: str, style: str, indent: int) -> Iterator[str]:
        room = max(30, self.width - indent - 12)
        first, *rest = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False)
        yield " " * indent + self._paint(label.ljust(11), style) + " " + first
        yield from (" " * (indent + 12) + more for more in rest)

    def _fact(self, fact: Fact) -> Iterator[str]:
        yield from self._entry(fact.label, fact.message, _LEVELS[fact.level], 9)
        if fact.help:
            yield from self._entry("  help", fact.help, _HELP, 9)

    def _source(self, line: Line) -> Iterator[str]:
        yield f"{self._paint(f'{line.number:>4} |', _DIM)} {self._paint(printable(line.text), _BOLD)}".rstrip()
        for fact in line.facts:
            yield from self._fact(fact)

    def costs(self, report: Report) -> Iterator[str]:
        for label, text in cost_rows(report):
            yield from self._entry(label, text, _LEVELS["declined"], 0)

    def kernel(self, report: Report) -> str:
        out = [self._paint(heading(report), _BOLD)]
        for topic, text in summary(report):
            style = _HELP if topic == "  help" else _LEVELS["declined" if topic.startswith("cost") else "chose"]
            out += self._entry(topic, text, style, 2)
        total = max(1, report.job.shared_bytes)
        for region in report.regions:
            end = region.offset_bytes + region.size_bytes
            first = min(BAR_WIDTH - 1, BAR_WIDTH * region.offset_bytes // total)
            bar = ("." * first + "#" * max(1, round(BAR_WIDTH * end / total) - first)).ljust(BAR_WIDTH, ".")
            out.append(f"    {bar} {region.offset_bytes:>6} to {end:<6} {region.what} (line {region.line})")
        last = None
        for line in report.lines:
            if last != (line.file, line.number - 1):
                out += [""] if last and last[0] == line.file else ["", self._paint(printable(line.file), _DIM)]
            out += self._source(line)
            last = line.file, line.number
        return "\n".join(out) + "\n"

    def line(self, report: Report, line: Line, in_full: bool = False) -> str:
        out = [self._paint(heading(report), _BOLD), "", *self._source(line)]
        for name, title in TITLES.items():
            if name not in report.listings:
                out += ["", f"{self._paint(title, _BOLD)}: not shown, since {report.missing}"]
            else:
                out += ["", *self._listing(title, list(filter(line.holds, report.listings[name])), in_full)]
        for picture in filter(line.holds, report.pictures):
            out += ["", *self._picture(picture)]
        return "\n".join(out) + "\n"

    def _listing(self, title: str, listing: Sequence[Code], in_full: bool) -> Iterator[str]:
        if title.startswith("MLIR") or not listing:
            yield self._paint(title, _BOLD) + ("" if listing else ": nothing")
            yield from ("  " + printable(code.text.strip()) for code in listing)
            return
        counts = Counter(code.opcode for code in listing)
        yield f"{self._paint(title, _BOLD)}: {count(len(listing), 'instruction')}"
        tally = ", ".join(f"{number}\0{opcode}" for opcode, number in counts.most_common(None if in_full else 12))
        for text in textwrap.wrap(tally, self.width - 2, break_long_words=False, break_on_hyphens=False):
            yield "  " + self._paint(text.replace("\0", " x "), _LEVELS["chose"])
        shown = list(listing)
        if not in_full and len(listing) > MOST_CODE:  # the first few of each kind, so that none is left out
            most, ranks = max(1, MOST_CODE // len(counts)), {opcode: itertools.count() for opcode in counts}
            shown = [code for code in listing if next(ranks[code.opcode]) < most]
        for code in shown:
            yield "  " + (code.text if in_full else _short_vectors(code.text)).strip()
        if len(shown) < len(listing):
            yield self._paint(f"  ... and {len(listing) - len(shown)} more of these kinds, which --full shows", _DIM)

    def _picture(self, picture: Picture) -> Iterator[str]:
        owners = picture.owners()
        yield f"{self._paint(picture.name, _BOLD)}: {count(len(picture.registers), 'element')} in each thread"
        if picture.replicas > 1:
            yield f"  {picture.replicas} threads hold each element, and the first is shown"
        if len(picture.shape) > 2:
            yield "  at position 0 of all but the last two axes"
        yield "  the thread that holds each element:"
        yield from self._grid(owners, 32)
        if len(np.unique(owners // 32)) > 1:
            yield "  the warp:"
            yield from self._grid(owners // 32, 1)

    def _grid(self, numbers: np.ndarray, per_warp: int) -> Iterator[str]:
        """Its top left corner. Neighbouring rows or columns that are alike are drawn once."""
        rows, cols = _ranges(numbers), _ranges(numbers.T)
        margin = max(len(label) for _, label in rows[:MOST_ROWS]) + 4
        widths = [max(len(label), len(str(numbers.max()))) + 1 for _, label in cols]
        fitting = max(1, sum(end <= self.width - margin - 6 for end in itertools.accumulate(widths)))
        shown = list(zip(cols[:fitting], widths, strict=False))
        more = " ..." if fitting < len(cols) else ""
        yield self._paint(" " * (margin + 1) + "".join(label.rjust(width) for (_, label), width in shown) + more, _DIM)
        for row, label in rows[:MOST_ROWS]:
            cells = [(numbers[row, col], width) for (col, _), width in shown]
            painted = (self._paint(f"{n:>{width}}", _WARPS[n // per_warp % len(_WARPS)]) for n, width in cells)
            yield self._paint(f"{label:>{margin}} ", _DIM) + "".join(painted)
        if len(rows) > MOST_ROWS:
            yield self._paint("...".rjust(margin), _DIM)


def _short_vectors(text: str) -> str:
    return re.sub(r"\{(%\w+)(?:, %\w+){4,}, (%\w+)\}", r"{\1 .. \2}", text)


def _ranges(numbers: np.ndarray) -> list[tuple[int, str]]:
    """The first row of each run of equal ones, with the run's label."""
    starts = [0, *(np.flatnonzero((numbers[1:] != numbers[:-1]).any(axis=1)) + 1).tolist(), len(numbers)]
    return [(a, f"{a}-{b - 1}" if b - a > 1 else str(a)) for a, b in itertools.pairwise(starts)]
