"""Runs the front end and the compiler, behind the disk cache.

Importing either takes longer than a launch from the cache may, so each is imported where it is first needed.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from phobos import contract, environment
from phobos.contract import Contract, Formula, Parameter, Requirement
from phobos.diagnostics import Error, Remark
from phobos.frozen import frozen
from phobos.options import Launch, LaunchBounds, Options
from phobos.runtime import forks
from phobos.runtime.compile import cache, collector
from phobos.schedule.splits import Workloads
from phobos.syntax import Program, tree
from phobos.target import Target, find_target

if TYPE_CHECKING:
    from phobos.explain import Report
    from phobos.explain.profile import Profile
    from phobos.ir.kernel import Kernel

Constants = Mapping[str, int | str]
Library = Program | Literal["default"] | None


@contextmanager
def compiling() -> Iterator[None]:
    """One thread compiles at a time, and a fork waits for it."""
    with forks.postponed(), collector.paused():
        yield


@frozen(eq=False)
class Unit:
    """A program, and the library that it is checked against."""

    program: Program
    library: Library = "default"
    sizes: Mapping[str, int] = field(default_factory=dict)  # for extents that must be constants ahead of time

    @functools.cached_property
    def meaning(self) -> str:
        """A hash of the program without its layout, comments and file name. It outlasts an upgrade of Phobos."""
        library = _outline(self.library) if isinstance(self.library, Program) else self.library
        return cache.digest(_outline(self.program), library)

    @functools.cached_property
    def digest(self) -> str:
        """As `meaning`, but also of the compiler and of the source texts, since PTX and warnings name their lines."""
        programs = [found for found in (self.program, self.library) if isinstance(found, Program)]
        sources = [item.span.source for p in programs for item in (*p.kernels.values(), *p.functions.values())]
        texts = [(source.name, source.text) for source in dict.fromkeys(sources)]
        return cache.digest(cache.compiler_digest(), self.meaning, texts)

    def with_sizes(self, name: str, constants: Constants) -> dict[str, int | str]:
        """Adds those of `sizes` that the kernel needs or wants as constants."""
        found = dict(constants)
        while self.sizes:
            summary = summarize(self, name, found, None, False)
            asked = [summary] if isinstance(summary, str) else summary.wanted_extents
            if not (known := {extent: self.sizes[extent] for extent in asked if extent in self.sizes}):
                break
            found |= known
        return found

    @property
    def fixes_index_bits(self) -> bool:
        kernels = self.program.kernels.values()
        return any(attribute.name == "index_bits" for kernel in kernels for attribute in kernel.attributes)

    def index_bits(self, constants: Constants, requested: int | None) -> int:
        with compiling():
            from phobos.check import module_index_bits

            return module_index_bits(self.program, dict(constants), requested, **self._library_option)

    def check(self, name: str, constants: Constants, index_bits: int) -> Kernel:
        return _check(self, name, tuple(constants.items()), index_bits)

    def possibly_written(self, name: str, fixed: Mapping[str, int]) -> set[str]:
        """The tensors that a kernel writes with these constants and some values of the others, and perhaps more."""
        key = cache.digest(self.digest, name, fixed, "possibly written")
        if (entry := cache.read("checked", key)) is None:
            with compiling():
                from phobos.check.writes import possibly_written

                entry = {"written": sorted(possibly_written(self.program, name, fixed, self.library))}
            cache.write("checked", key, entry)
        return set(entry["written"])

    @property
    def _library_option(self) -> dict[str, Any]:
        return {} if self.library == "default" else {"library": self.library}

    def __reduce__(self) -> tuple[Any, ...]:
        return Unit, (self.program, self.library, self.sizes)  # the digest is of this machine's compiler


def _outline(program: Program) -> list[str]:
    """The program as a flat list of words, for hashing.

    Fields that are at their defaults are left out, so that a new one changes no older program's outline.
    """
    words = []
    stack: list[Any] = [*program.kernels.values(), *program.functions.values()]
    while stack:
        item = stack.pop()
        if isinstance(item, tree.Node):
            words.append(type(item).__name__)
            for part in fields(item):
                if part.name != "span" and (value := getattr(item, part.name)) != part.default:
                    stack += [value, part.name]
        elif isinstance(item, tuple):
            words.append(f"({len(item)}")
            stack += item
        else:
            words.append(repr(item))
    return words


@functools.lru_cache(maxsize=32)
def _check(unit: Unit, name: str, constants: tuple[tuple[str, int | str], ...], index_bits: int) -> Kernel:
    with compiling():
        from phobos.check import check_kernel

        return check_kernel(unit.program, name, dict(constants), index_bits, **unit._library_option)


@frozen
class Summary:
    """What the launcher must know of a checked kernel, before it can say which variant a call needs."""

    index_bits: int
    parameters: list[Parameter]
    aligned: dict[str, int]
    grid: list[Formula] | None
    warnings: list[str]
    co_resident: bool = False
    blocks: int | None = None  # the constant grid of `@persistent(n)`
    folded_axes: int = 0
    sizes: Sequence[Requirement] = ()
    signals: bool = False  # it has `load_acquire` or `store_release`, so it may wait for a kernel on another stream
    outputs: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)  # as `find_outputs` gives them
    wanted_extents: Sequence[str] = ()

    @functools.cached_property
    def written(self) -> list[str]:
        return [parameter["name"] for parameter in self.parameters if parameter.get("written")]


def summarize(unit: Unit, name: str, constants: Constants, requested_bits: int | None, wide: bool) -> Summary | str:
    """The kernel's summary, or the name of an extent that must first be among the constants.

    `wide` asks for an index of 64 bits, unless the source fixes its width.
    """
    key = cache.digest(unit.digest, name, constants, requested_bits, wide)
    if (entry := cache.read("checked", key)) is None:
        entry = _summarize(unit, name, constants, requested_bits, wide)
        cache.write("checked", key, entry)
    return entry.get("needs") or Summary(**entry)


@compiling()
def _summarize(unit: Unit, name: str, constants: Constants, requested_bits: int | None, wide: bool) -> dict[str, Any]:
    from phobos.analysis.effects import describe_parameters
    from phobos.analysis.grid import infer_grid
    from phobos.analysis.outputs import find_outputs
    from phobos.check import NeedsExtent

    try:
        bits = unit.index_bits(constants, requested_bits)
        may_widen = bits == 32 and not unit.fixes_index_bits
        kernel = unit.check(name, constants, 64 if wide and may_widen else bits)
        if may_widen and requested_bits is None and _has_wide_scalars(kernel):
            kernel = unit.check(name, constants, 64)
    except NeedsExtent as needed:
        return {"needs": needed.extent}
    summary = Summary(
        index_bits=kernel.index_bits,
        parameters=describe_parameters(kernel),
        aligned=kernel.aligned,
        grid=infer_grid(kernel),
        warnings=_warnings(kernel.remarks),
        co_resident=kernel.co_resident,
        blocks=kernel.blocks,
        folded_axes=kernel.folded_axes,
        sizes=kernel.requirements,
        signals=_signals(kernel),
        outputs=find_outputs(kernel),
        wanted_extents=kernel.wanted_extents,
    )
    return asdict(summary)


def _signals(kernel: Kernel) -> bool:
    from phobos.ir.tile.threads import AtomicOp

    return any(isinstance(op, AtomicOp) and op.kind.data in ("load", "store") for op in kernel.func.walk())


def _has_wide_scalars(kernel: Kernel) -> bool:
    """Whether the kernel reads or computes with `i64` scalars. The launcher cannot see if those would fit 32 bits."""
    from phobos.dtypes import I64
    from phobos.ir.tile import ops
    from phobos.ir.tile.threads import GetRunOp
    from phobos.ir.types import dtype_of

    if any(remark.topic == "index" for remark in kernel.remarks):  # it computes with an `i64` parameter
        return True
    return any(isinstance(op, ops.GetOp | GetRunOp) and dtype_of(op.memory) == I64 for op in kernel.func.walk())


def _warnings(remarks: Iterable[Remark]) -> list[str]:
    return list(dict.fromkeys(str(remark.diagnostic()) for remark in remarks if remark.level == "warning"))


@frozen(eq=False)
class Job:
    """All that one compilation needs. It pickles, so any process can do it."""

    unit: Unit
    name: str
    constants: Constants
    index_bits: int
    chip: str
    options: Options
    shared_bytes: int | None = None  # the GPU's limit for one CTA, which may be below the chip's
    folded_axes: int = 0  # of a grid that the hardware cannot take as it is

    @property
    def target(self) -> Target:
        target = find_target(self.chip)
        return replace(target, shared_bytes=self.shared_bytes or target.shared_bytes)

    @functools.cached_property
    def identity(self) -> tuple[Any, ...]:
        """Tells apart the jobs of one kernel."""
        constants = tuple(sorted(self.constants.items()))
        split = self.options.split and self.options.split.form
        return (
            constants,
            self.index_bits,
            self.chip,
            options_identity(self.options),
            self.shared_bytes,
            self.folded_axes,
            tuple(self.options.launch_bounds),
            split,
        )

    def with_launch_bounds(self, bounds: LaunchBounds | None) -> Job:
        return replace(self, options=replace(self.options, launch_bounds=bounds)) if bounds and any(bounds) else self

    def checked(self) -> Kernel:
        kernel = self.unit.check(self.name, self.constants, self.index_bits)
        return replace(kernel, folded_axes=max(kernel.folded_axes, self.folded_axes))

    @property
    def key(self) -> str:
        return cache.digest(self.unit.digest, self.name, self.identity, contract.VERSION)


def options_identity(options: Options) -> tuple[Any, ...]:
    classes = tuple((name, *vars(facts).values()) for name, facts in options.tensors.items())
    identity = classes, tuple(sorted(options.overlaps)), options.ahead_of_time, tuple(sorted(options.declined))
    return identity if options.early is None else (*identity, tuple(sorted(options.early)))


@frozen(eq=False)
class Compiled:
    ptx: str
    contract: Contract
    warnings: list[str]
    job: Job | None = None  # only in what `Kernel.compile` hands out, and never in the cache
    spills: bool = False  # the compiler foresees that its tiles do not fit in the registers
    workload: Workloads | None = None  # if a launch may ask for another form
    split_forms: dict[object, Compiled | None] = field(default_factory=dict)  # by `Split.form`; None does not fit

    def explain(self, line: int | None = None, format: str = "text") -> str:
        """What each line became, or all about one `line`, as `phobos explain` gives it: `text`, `json` or `html`."""
        assert self.job
        return explain(self.job, line, format)

    def __repr__(self) -> str:
        return f"<{self.contract['entry']} compiled for {self.contract['chip']} with {self.contract['constants']}>"


def explain(job: Job, line: int | None, format: str, launch: Launch | None = None) -> str:
    with compiling():
        from phobos.explain import FORMATS, render
        from phobos.explain.notebook import with_page

        if format not in FORMATS:
            raise Error(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    text = render([report(job, line is not None or format == "html", launch)], line, format)
    return text if format == "json" else with_page(text, lambda: explain(job, line, "html", launch))


@compiling()
def report(job: Job, with_sass: bool, launch: Launch | None, profile: Profile | None = None) -> Report:
    """Compiles the variant again, with the passes' decisions kept."""
    from phobos.explain import report_on

    return report_on(job.checked(), job.options, job.target, with_sass, launch, profile)


def show_phase(phase: str, text: str) -> None:
    print(f"// ---- after {phase} ----\n{text}", file=sys.stderr)


def compile_job(job: Job) -> Compiled:
    """Compiles the job, whether or not the cache has it."""
    with compiling():
        from phobos.compiler import compile_kernels

        started = time.perf_counter()
        kernel = job.checked()
        show = show_phase if environment.print_phases() else None
        output = compile_kernels([(kernel, job.options)], job.target, show)
        seconds = time.perf_counter() - started
    environment.logger().debug("compiled %s for %s with %s in %.2f s", job.name, job.chip, job.constants, seconds)
    spills = any(remark.topic == "registers" and remark.level == "warning" for remark in output.remarks)
    warnings = _warnings([*kernel.remarks, *output.remarks])
    choices = output.jobs[0].workload, output.jobs[0].passes, output.jobs[0].coarsening
    workload = Workloads(reduction=choices[0], passes=choices[1], coarsening=choices[2]) if any(choices) else None
    return Compiled(output.ptx, output.contracts[0], warnings, spills=spills, workload=workload)


def cached(job: Job) -> Compiled | None:
    entry = None if environment.print_phases() else cache.read("compiled", job.key)
    return Compiled(**entry) if entry else None


def keep(job: Job, compiled: Compiled) -> Compiled:
    cache.write("compiled", job.key, {**vars(compiled), "split_forms": {}})
    return compiled


def build(job: Job) -> Compiled:
    with compiling():  # so that threads which want the same variant compile it once
        return cached(job) or keep(job, compile_job(job))
