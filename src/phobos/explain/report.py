"""Compiles a kernel, and gathers all that there is to say about it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from phobos import toolkit
from phobos.analysis.job import Job
from phobos.analysis.pressure import assembler_remarks
from phobos.compiler import compile_kernels
from phobos.contract import Contract
from phobos.diagnostics import Remark, Source
from phobos.explain.costs import Cost, main_costs
from phobos.explain.effort import Effort
from phobos.explain.facts import Fact, Scheduled
from phobos.explain.gathering import gather_facts
from phobos.explain.listings import Code, mlir_listing, ptx_listing, sass_listing
from phobos.explain.occupancy import Occupancy, occupancy
from phobos.explain.pictures import Picture, pictures
from phobos.explain.profile import Profile, profile_facts
from phobos.explain.shared_map import Region, shared_map
from phobos.frozen import frozen
from phobos.ir.kernel import Kernel, span_of
from phobos.lower.chosen import chosen_schedule
from phobos.options import Launch, Options
from phobos.schedule.chosen import Chosen
from phobos.target import Target

VERSION = 1  # of the JSON
# What that version calls some topics. Programs look facts up by these, and people read the `label`.
_JSON_TOPICS = {"dot": "product", "stages": "ring", "scheduler": "order", "prepass": "restage"}


@frozen
class Line:
    file: str
    number: int
    text: str
    facts: list[Fact]

    def holds(self, item: Code | Picture) -> bool:
        return item.place is not None and item.place[:2] == (self.file, self.number)


@frozen
class Report:
    job: Job
    contract: Contract
    schedule: Chosen
    remarks: list[Remark]
    lines: list[Line]
    regions: list[Region]
    pictures: list[Picture]
    listings: dict[str, list[Code]]  # `checked` and `scheduled` MLIR, `ptx`, and `sass` if it was asked for
    resources: toolkit.Resources | None
    occupancy: Occupancy | None
    missing: str | None  # why there are no resources or no SASS
    costs: list[Cost]  # the largest first

    @property
    def name(self) -> str:
        return self.job.kernel.name

    def line(self, number: int) -> Line | None:
        """The line with this number in the kernel's own file."""
        wanted = self.job.kernel.span.source.name, number
        return next((line for line in self.lines if (line.file, line.number) == wanted), None)

    def to_json(self, only: Line | None = None) -> dict[str, Any]:
        """With `only`, that line alone, with its code and its layouts."""
        contract = self.contract
        return {
            **{key: value for key, value in contract.items() if key in ("chip", "constants", "threads", "assumptions")},
            "name": self.name,
            "costs": list(map(_cost_json, self.costs)),
            "schedule": self.schedule.to_json(),
            "producer_threads": self.job.producer_threads,
            "shared_bytes": self.job.shared_bytes,
            "shared_map": [asdict(region) for region in self.regions],
            "resources": self.resources and asdict(self.resources),
            "occupancy": self.occupancy and asdict(self.occupancy),
            "missing": self.missing,
            "lines": [self._line_json(line, whole=bool(only)) for line in ([only] if only else self.lines)],
        }

    def _line_json(self, line: Line, whole: bool) -> dict[str, Any]:
        facts = [_fact_json(fact) for fact in line.facts]
        found: dict[str, Any] = {"file": line.file, "line": line.number, "text": line.text, "facts": facts}
        if whole:
            found["code"] = {
                name: [c.text.strip() for c in listing if line.holds(c)] for name, listing in self.listings.items()
            }
            drawn = [asdict(picture) for picture in self.pictures if line.holds(picture)]
            found["layouts"] = [{key: value for key, value in one.items() if key != "place"} for one in drawn]
        return found


def _cost_json(cost: Cost) -> dict[str, Any]:
    file, line = cost.place[:2] if cost.place else (None, None)
    return {"kind": cost.kind, "file": file, "line": line, "message": cost.message, "help": cost.cure}


def _fact_json(fact: Fact) -> dict[str, Any]:
    return {
        "column": fact.place.column or None,
        "topic": _JSON_TOPICS.get(fact.topic, fact.topic),
        "label": fact.label,
        "level": fact.level,
        "message": fact.message,
        "help": fact.help,
        **fact.details,
    }


def report_on(
    kernel: Kernel,
    options: Options,
    target: Target,
    with_sass: bool = False,
    launch: Launch | None = None,
    profile: Profile | None = None,
) -> Report:
    output = compile_kernels([(kernel, options)], target)
    job, contract = output.jobs[0], output.contracts[0]
    spans = [kernel.span, *filter(None, map(span_of, kernel.func.walk()))]
    touched: dict[Source, set[int]] = {}
    for span in [*spans, *(remark.span for remark in job.kernel.remarks if remark.span)]:
        touched.setdefault(span.source, set()).add(span.line)

    listings = {"checked": mlir_listing(kernel), "scheduled": mlir_listing(job.kernel)}
    listings["ptx"] = ptx_listing(output.ptx, kernel.name)
    remarks, used, fit, missing = list(job.kernel.remarks), None, None, None
    try:
        assembled = toolkit.assemble(output.ptx, target.name)
        used = assembled.entries[kernel.name]
        remarks += assembler_remarks(kernel, remarks, used)
        fit = occupancy(target, contract["threads"], used.registers, job.shared_bytes, job.tensor_memory_columns)
        if with_sass:
            files = [source.name for source in touched]
            listings["sass"] = sass_listing(toolkit.disassemble(assembled.cubin), kernel.name, files)
    except toolkit.ToolError as error:
        missing = str(error)

    scheduled = Scheduled(job, contract, listings["ptx"])
    facts = gather_facts(scheduled, remarks)
    costs = main_costs(Effort(scheduled, fit, launch), facts, used)
    if profile:
        facts[:0] = profile_facts(profile, [source.name for source in touched], scheduled.start)
    lines = [
        Line(source.name, number, source.line(number), [f for f in facts if f.place[:2] == (source.name, number)])
        for source, numbers in touched.items()
        for number in sorted(set(_definitions(source, numbers)))
    ]
    schedule, regions = chosen_schedule(job), shared_map(job)
    return Report(job, contract, schedule, remarks, lines, regions, pictures(job), listings, used, fit, missing, costs)


def _definitions(source: Source, numbers: set[int]) -> Iterator[int]:
    """The lines of the kernel and of the functions that these lines are in."""
    lines = ["", *source.text.split("\n"), ""]
    for number in numbers:
        first = last = number
        while first > 1 and not re.match(r"\s*(@.*\b)?(kernel|fn|def)\s", lines[first]):
            first -= 1
        while lines[first - 1].lstrip().startswith("@"):
            first -= 1
        while lines[last + 1].strip() == "}":
            last += 1
        yield from range(first, last + 1)
