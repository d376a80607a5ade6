"""Checks a whole kernel: its body, and then what only the whole body shows."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator
from importlib import resources
from typing import Literal

from xdsl.dialects import func
from xdsl.ir import Region
from xdsl.traits import Pure

from phobos.check import persistent, recovery, signatures, statements, uniformity, workspaces
from phobos.check.constants import literal
from phobos.check.context import Context, NeedsExtent, Observer
from phobos.check.idle_conversions import find_stale_views
from phobos.check.promotion import promote
from phobos.check.synchronization import BARRIER_WORDS
from phobos.check.values import Binding
from phobos.contract import GRID_AXES
from phobos.diagnostics import CompileError, Diagnostic
from phobos.dtypes import DTYPES, I64
from phobos.ir.kernel import Kernel, Parameter
from phobos.ir.tile import ops
from phobos.syntax import Program, header, make_source, tree
from phobos.syntax.headers import Constants
from phobos.syntax.library import Functions
from phobos.target import GRID_LIMITS

Library = Program | Literal["default"] | None


@functools.cache
def standard_library() -> Program:
    files = sorted((file for file in resources.files("phobos.std").iterdir() if file.name.endswith(".ph")), key=str)
    source = make_source("\n".join(file.read_text("utf-8") for file in files), "<std>")
    return Program(source, {}, Functions(source))


def library_of(library: Library) -> Program | None:
    if isinstance(library, str):
        return standard_library()
    for kernel in library.kernels.values() if library else ():
        raise CompileError(kernel.span, f"a library holds only functions, and `{kernel.name}` is a kernel")
    return library


def check_kernel(
    program: Program,
    name: str,
    constants: Constants | None = None,
    index_bits: int = 32,
    library: Library = "default",
    observer: Observer | None = None,
) -> Kernel:
    """The kernel in the tile IR. Names that `constants` leaves out take their first value."""
    definition, learned = program.kernels[name], set[Hashable]()
    try:
        facts = header(definition, constants)
    except CompileError as error:
        raise error.with_others(_beyond_header(program, definition, error, constants, index_bits, library)) from None
    while True:
        known = len(learned)
        cx = Context(program, library_of(library), facts, index_bits, learned)
        cx.observer = observer
        attempt(cx, definition)
        find_stale_views(cx)
        if len(learned) == known:
            break
    cx.at(definition.span)
    cx.builder.insert(func.ReturnOp())
    cx.uniformity = uniformity.infer(cx)
    uniformity.enforce(cx, cx.uniformity)
    if facts.persistent or facts.grid_barriers or facts.placements:
        marks = persistent.differing(cx)
        workspaces.place(cx, marks)
        persistent.place_meetings(cx, marks)
    uniformity.check_barriers(cx)
    promote(cx.body)
    _warn_of_narrowed_parameters(cx, definition)
    cx.at(definition.span)
    if words := cx.workspaces.pop(BARRIER_WORDS, None):
        cx.workspaces[BARRIER_WORDS] = {**words, "zeroed": True}
    function = func.FuncOp(name, ([arg.type for arg in cx.body.args], []), Region(cx.body))
    function.location = cx.builder.location
    _drop_unused(function)
    return Kernel(
        name,
        definition.span,
        function,
        tuple(Parameter(parameter.name, parameter.dtype, parameter.shape) for parameter in facts.parameters),
        index_bits,
        constants=facts.constants,
        aligned=signatures.aligned_extents(cx),
        threads=facts.threads,
        min_blocks=facts.min_blocks,
        max_registers=facts.max_registers,
        pipeline=facts.pipeline,
        pipeline_depth=facts.pipeline_depth,
        dynamic_shared=facts.dynamic_shared,
        precise=facts.precise,
        tensorcore=facts.tensorcore is not None,
        requirements=cx.requirements,
        wanted_extents=tuple(sorted(cx.wanted_extents)),
        folded_axes=_folded_axes(function),
        absent=facts.absent,
        remarks=[*facts.warnings, *cx.remarks],
        persistent=facts.persistent,
        blocks=facts.blocks,
        scratch=tuple(cx.workspaces.values()),
    )


def _beyond_header(
    program: Program,
    definition: tree.KernelDef,
    error: CompileError,
    constants: Constants | None,
    index_bits: int,
    library: Library,
) -> Iterator[Diagnostic]:
    """The kernel's other mistakes. They are found without each parameter or attribute that is wrong."""
    unknown = set[str]()
    while rest := recovery.without_culprit(definition, error):
        definition, names = rest
        unknown |= names - DTYPES.keys()
        try:
            facts = header(definition, constants)
        except CompileError as other:
            error = other
            if error.diagnostic.span and error.diagnostic.span.text not in unknown:
                yield error.diagnostic
            continue
        try:
            attempt(Context(program, library_of(library), facts, index_bits, set()), definition, unknown)
        except (NeedsExtent, recovery.FollowsMistake):
            pass
        except CompileError as others:
            yield from others.diagnostics
        return


def attempt(cx: Context, definition: tree.KernelDef, unknown: Iterable[str] = ()) -> None:
    """Builds the body. The caller throws it away, and tries again, if the attempt has added to `cx.learned`."""
    span = definition.span
    cx.at(span)
    for name, number in (*cx.header.constants.items(), *cx.header.floats.items()):
        cx.scope[name] = Binding(literal(cx, number), span, "a constant")
    for name, dtype in cx.header.bound_types.items():
        cx.scope[name] = Binding(dtype, span, "a type")
    signatures.bind_extents(cx)
    signatures.bind_parameters(cx, definition)
    recovery.forget(cx, [*cx.program.unparsed, *unknown], span)
    with recovery.collecting(cx):
        try:
            statements.run(cx, definition.body)
        except RecursionError:
            cx.mistakes.append(cx.error("this is nested too deeply", "name some of its parts with `let`"))


def _folded_axes(function: func.FuncOp) -> int:
    """The axes of the grid up to the last that the kernel reads, if those are more than the hardware has."""
    fields = [op.field.data for op in function.walk() if isinstance(op, ops.ContextOp)]
    count = max((GRID_AXES.index(field[-1]) + 1 for field in fields if field.startswith("block")), default=0)
    return count if count > len(GRID_LIMITS) else 0


def _drop_unused(function: func.FuncOp) -> None:
    for op in list(function.walk(reverse=True, region_first=False)):
        if op.results and not op.regions and op.has_trait(Pure) and not any(result.uses for result in op.results):
            op.detach()
            op.erase()


def _warn_of_narrowed_parameters(cx: Context, definition: tree.KernelDef) -> None:
    """The launcher takes this warning as its cue to widen the index. Ahead of time the ABI has fixed the width."""
    if cx.index == I64 or cx.header.index_bits:
        return
    for parameter, arg in zip(cx.header.parameters, cx.body.args, strict=False):
        if parameter.shape is not None or parameter.dtype != I64:
            continue
        users = [use.operation for read in arg.uses for index in read.operation.results for use in index.uses]
        if any(isinstance(op, ops.ElementwiseOp) and op.fn.data in ("add", "sub", "mul", "shl") for op in users):
            message = f"`{parameter.name}` is an `i64`, but arithmetic on it wraps at the index's 32 bits"
            cx.warn(cx.site_at(definition.span), "index", message, "put `@index_bits(64)` before the kernel")
