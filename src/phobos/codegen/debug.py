"""`print` and `assert`, through the two functions that the driver provides for them."""

from __future__ import annotations

import hashlib

from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Function, Value
from phobos.codegen.module import quoted
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, threads

_FORMATS = {"float": "%.7g", "double": "%.16g", "i64": "%lld"}


def _string(f: Function, text: str) -> str:
    """A typed pointer to the text."""
    data = (text + "\0").encode(errors="replace")
    name = f"@__text_{hashlib.sha256(data).hexdigest()[:16]}"
    f.declarations[name] = f"{name} = private addrspace(1) constant [{len(data)} x i8] c{quoted(data)}"
    return f"ptr addrspacecast (ptr addrspace(1) {name} to ptr)"


@emits(threads.PrintOp)
def _print(e: Emitter, op: threads.PrintOp) -> None:
    f, per_thread = e.f, flags.PER_THREAD.of(op)
    who = [e.context[f"block.{axis}"] for axis in e.entry.grid_axes] + ([e.thread] if per_thread else [])
    values: list[Value] = [e[value] for value in op.values]
    formats = [*(_FORMATS[value.type] for value in values), "\n"]
    template = f"block ({', '.join(['%lld'] * len(e.entry.grid_axes))}){' thread %lld' * per_thread}: "
    template += "".join(text.data.replace("%", "%%") + spec for text, spec in zip(op.texts, formats, strict=True))
    with f.when(True if per_thread else e.thread.equals(0)):
        slots = [number.resized("i64") for number in who]
        slots += [
            value if value.type == "i64" else value.cast("fpext", "double").cast("bitcast", "i64") for value in values
        ]
        packed = Value(f, f"[{len(slots)} x i64]", "zeroinitializer")
        for position, slot in enumerate(slots):
            packed = f.value(packed.type, f"insertvalue {packed.typed}, {slot.typed}, {position}")
        f.declarations["@vprintf"] = "declare i32 @vprintf(ptr, ptr)"
        f.value("i32", f"call i32 @vprintf({_string(f, template)}, ptr {f.variable(packed).name})")


@emits(threads.AssertOp)
def _assert(e: Emitter, op: threads.AssertOp) -> None:
    f, span = e.f, span_of(op) or e.span
    message, file, kernel = (_string(f, text) for text in (op.message.data, span.source.name, e.name))
    f.declarations["@__assertfail"] = "declare void @__assertfail(ptr, ptr, i32, ptr, i64)"
    # The driver prints a line for each thread that fails, so where all agree only one of them reports.
    fails = ~e[op.condition] if flags.PER_THREAD.of(op) else ~e[op.condition] & e.thread.equals(0)
    with f.when(fails):
        f.do(f"call void @__assertfail({message}, {file}, i32 {span.line}, {kernel}, i64 1)")
    if not flags.PER_THREAD.of(op):
        with f.when(~e[op.condition]):
            e.barrier()  # the others must not run on with what was asserted being false
