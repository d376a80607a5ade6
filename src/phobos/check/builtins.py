"""Declares the built-ins. Those that are one function of the IR are declared in `ir/tile/functions.py`."""

from __future__ import annotations

from functools import partial

from phobos.check import (
    assembly,
    collectives,
    combiners,
    debugging,
    dots,
    elementwise,
    folds,
    generated,
    packing,
    quantized,
    rearranging,
    runs,
    signatures,
    sorting,
    synchronization,
    whole_tiles,
)
from phobos.check.calls import Builtin, by_name
from phobos.check.values import Value
from phobos.dtypes import I32
from phobos.ir.tile.functions import FUNCTIONS
from phobos.limits import MAX_RANK, MAX_RUN


def _elementwise(fn: str, name: str) -> Builtin:
    function = FUNCTIONS[fn]
    parameters = ", ".join(f"{parameter}: Value" for parameter in ("x", "ab", "abc")[function.arity - 1])
    result = "Number" if I32 in function.dtypes or function.keeps_integers else "Float"
    return Builtin(f"{name}({parameters}) -> {result}", function.doc, partial(elementwise.function, fn))


BUILTINS = by_name(
    # Elementwise
    *(_elementwise(fn, function.builtin) for fn, function in FUNCTIONS.items() if function.builtin),
    Builtin("tmax(a: Value, b: Value) -> Number", "Another name for `max`.", partial(elementwise.function, "max")),
    Builtin("where(c: Value, a: Value, b: Value) -> Number", "`a` where `c` holds, else `b`.", elementwise.where),
    Builtin(
        "argsel(va: Value, vb: Value, ia: Value, ib: Value) -> Number", "`where(va >= vb, ia, ib)`.", elementwise.argsel
    ),
    Builtin(
        "iota(axis: int) -> Tile",
        "Each element's `i32` position along an axis of the assignment's target.",
        elementwise.iota,
    ),
    Builtin("isnan(x: Value) -> Int", "Whether `x` is NaN.", elementwise.is_nan),
    Builtin("isinf(x: Value) -> Int", "Whether `x` is infinite, with either sign.", elementwise.is_infinite),
    Builtin("f16bits(x: Value) -> Float", "The `f16` with the low 16 bits of `x`.", elementwise.f16bits),
    Builtin("popcount(x: Value) -> Int", "The count of ones in the low 32 bits of `x`.", elementwise.popcount),
    *packing.BUILTINS,
    assembly.BUILTIN,
    # On a whole tile
    Builtin("rowsum(t: Tile) -> Tile", "The sum of each row, as `[R, 1]`.", partial(whole_tiles.reduce, "sum", -1)),
    Builtin("rowmax(t: Tile) -> Tile", "The largest of each row, as `[R, 1]`.", partial(whole_tiles.reduce, "max", -1)),
    Builtin(
        "rowargmax(t: Tile) -> Tile",
        "The column of each row's first largest element, as `[R, 1]` of `i32`.",
        partial(whole_tiles.reduce, "argmax", -1),
    ),
    Builtin("cumsum(t: Tile) -> Tile", "The inclusive running sum along axis 0.", whole_tiles.cumsum),
    Builtin("tril(t: Tile) -> Tile", "`t` with zeros above the diagonal.", whole_tiles.tril),
    Builtin("transpose(t: Tile) -> Tile", "`[R, C]` as `[C, R]`.", whole_tiles.transpose),
    Builtin(
        "reshape(t: Tile, *sizes: int) -> Tile",
        "The same elements in row-major order, in a constant shape.",
        whole_tiles.reshape,
        longest_list=MAX_RANK,
    ),
    Builtin(
        "flat(t: Tile) -> Tile",
        "A writable `[1, R * C]` view of a named tile, or of a tensor of constant shape.",
        whole_tiles.flat,
        views=True,
    ),
    Builtin("gather(table: Tile, idx: Value) -> Int", "`table[idx[..]]`, in the shape of `idx`.", whole_tiles.gather),
    Builtin(
        "extent(x: Tile, axis: int) -> int",
        "The size of an axis of a tile, a tensor, a slice or an expression.",
        whole_tiles.extent,
    ),
    Builtin("present(x: Tile | None) -> bool", "Whether an optional tensor is given: a constant.", signatures.present),
    Builtin(
        "window(view: Tile, fill: float = ...) -> Tile",
        "A view whose slices are masked at its own edges, and read `fill` outside them.",
        whole_tiles.window,
        views=True,
    ),
    Builtin(
        "pick(ids: Tile) -> slice",
        "As a subscript, selects the positions that the integer tile `ids` holds.",
        whole_tiles.stray_pick,
    ),
    Builtin(
        "generate(f: Callable[[int, int], float]) -> Tile",
        "The tile whose element `[row, unit]` is `f(row, unit)`.",
        generated.generate,
    ),
    *rearranging.BUILTINS.values(),
    *sorting.BUILTINS.values(),
    # Matmuls
    Builtin(
        "dot(a: Tile, b: Tile) -> Tile",
        "The matmul `[M, K] x [K, N]`, also written `a @ b` in Python.",
        partial(dots.dot, transposed=False),
        widens_index=True,
    ),
    Builtin(
        "dot_t(a: Tile, b: Tile) -> Tile",
        "The matmul `[M, K] x [N, K]`: `a` times the transpose of `b`.",
        partial(dots.dot, transposed=True),
        widens_index=True,
    ),
    *quantized.BUILTINS.values(),
    # A thread's runs and words
    Builtin("sum(x: Tile) -> Any", "The sum of an expression over a thread's runs.", runs.total),
    Builtin("elem(run: Tile, i: int) -> Any", "Element `i`, a constant, of a thread's run.", runs.element),
    Builtin(
        "word(run: Tile, t: int = ...) -> int",
        "Bytes `4t` to `4t + 3` of an 8-bit run, as an unsigned little-endian word.",
        runs.word,
    ),
    Builtin(
        "store(run: Tile, *values: float) -> None",
        "Writes a thread's run: one value for each element or, to an 8-bit run, one word for four.",
        runs.store,
        longest_list=MAX_RUN,
        writes=True,
    ),
    Builtin(
        "dp4a(x: Value, y: Value, acc: Value) -> Int",
        "`acc` plus the four products of the signed bytes of two words.",
        runs.dp4a,
    ),
    Builtin(
        "byteperm(x: Value, y: Value, sel: Value) -> Int",
        "Nibble `i` of `sel` picks byte `i` of the result from `x` (0 to 3) or `y` (4 to 7).",
        runs.byteperm,
    ),
    # Synchronization
    Builtin(
        "barrier() -> None",
        "All threads of the CTA meet, and see each other's stores.",
        lambda call: synchronization.barrier(call.cx),
    ),
    Builtin(
        "grid_barrier(bar: Tile = ...) -> None",
        "All CTAs meet, on two zeroed `i32` or, in a persistent kernel, on the launcher's.",
        synchronization.grid_barrier,
        writes=True,
    ),
    Builtin(
        "atomic_add(t: Tile, i: Value, v: float = ...) -> Any",
        "Adds `v` to `t[i]` once for the CTA, and gives the old value. Or adds a tile into a tensor's slice.",
        partial(synchronization.update, "add"),
        writes=True,
        widens_index=True,
    ),
    Builtin(
        "atomic_max(t: Tile, i: Value, v: float = ...) -> Any",
        "Raises `t[i]` to `v` once for the CTA, and gives the old value. Or raises a tensor's slice to a tile.",
        partial(synchronization.update, "max"),
        writes=True,
        widens_index=True,
    ),
    Builtin(
        "atomic_min(t: Tile, i: Value, v: float = ...) -> Any",
        "Lowers `t[i]` to `v` once for the CTA, and gives the old value. Or lowers a tensor's slice to a tile.",
        partial(synchronization.update, "min"),
        writes=True,
        widens_index=True,
    ),
    Builtin(
        "atomic_cas(t: Tile, i: int, expected: int, v: int) -> int",
        "Compares and swaps `t[i]` once for the CTA, and gives the old value.",
        partial(synchronization.ordered, "cas"),
        writes=True,
        widens_index=True,
    ),
    Builtin(
        "load_acquire(t: Tile, i: int, *, scope: str = ...) -> int",
        "`t[i]`, with all that was written before its release.",
        partial(synchronization.ordered, "load"),
        widens_index=True,
    ),
    Builtin(
        "store_release(t: Tile, i: int, v: int, *, scope: str = ...) -> None",
        "Writes `t[i]`, after the earlier writes of all the CTA's threads.",
        partial(synchronization.ordered, "store"),
        writes=True,
        widens_index=True,
    ),
    Builtin(
        "fetch_add(t: Tile, i: int, v: float) -> Any",
        "Each thread adds its `v` to `t[i]` atomically, and gets the old value.",
        partial(synchronization.fetch, "add"),
        writes=True,
        widens_index=True,
    ),
    Builtin(
        "fetch_max(t: Tile, i: int, v: float) -> Any",
        "Each thread raises `t[i]` to its `v` atomically, and gets the old value.",
        partial(synchronization.fetch, "max"),
        writes=True,
        widens_index=True,
    ),
    # Debugging
    Builtin(
        "print(*values: Value | str) -> None",
        "Shows labels, scalars and tiles, with the CTA's position.",
        debugging.show,
        longest_list=64,
    ),
    Builtin("assert(c: Value, message: str = ...) -> None", "Stops the kernel unless `c` holds.", debugging.check),
    # Only the library sees names that start with `_`.
    Builtin("_like(x: Value, other: Value) -> Number", "`x` in the type of `other`.", elementwise.like),
    Builtin("_widened(x: Value) -> Number", "`x` in the type that it is computed in.", elementwise.widened),
    Builtin("_accurate_or(x: Value, a: Value, b: Value) -> Number", "`a` if precise.", elementwise.accurate_or),
    Builtin("_i64_or_zero(x: Value) -> Int", "`x` if it is an `i64`, and else 0.", elementwise.i64_or_zero),
    Builtin("_unsigned_like(x: Value, other: Value) -> Number", "`x`, signed as `other`.", elementwise.unsigned_like),
    Builtin("_has_whole_rows(t: Tile) -> Int", "Whether a softmax may take `t` alone.", whole_tiles.has_whole_rows),
    Builtin(
        "_matrix_window(view: Tile) -> Tile", "A window with two subscripts.", whole_tiles.matrix_window, views=True
    ),
    Builtin("_matrix(t: Tile) -> Tile", "`t` as `[R, C]`, as `rowsum` sees it.", whole_tiles.matrix),
    Builtin("_colsum(t: Tile) -> Tile", "The sum of each column.", partial(whole_tiles.reduce, "sum", -2)),
)

# These take options. A call with options finds its name here, and one without looks here last.
COLLECTIVES = by_name(
    Builtin(
        "sum(x: Scalar, *, over: int, width: int = ...) -> Scalar",
        "The sum of `x` among the threads of `over`: `ctx.lane` or `ctx.thread`.",
        partial(collectives.fold, "add"),
    ),
    Builtin(
        "max(a: Scalar, *, over: int, width: int = ...) -> Scalar",
        "The largest `a` among the threads of `over`.",
        partial(collectives.fold, "max"),
    ),
    Builtin(
        "min(a: Scalar, *, over: int, width: int = ...) -> Scalar",
        "The smallest `a` among the threads of `over`.",
        partial(collectives.fold, "min"),
    ),
    Builtin(
        "any(c: int, *, over: int, width: int = ...) -> bool",
        "Whether `c` holds in any thread of `over`, which is `ctx.lane` or `ctx.thread`.",
        partial(collectives.vote, "any"),
    ),
    Builtin(
        "all(c: int, *, over: int, width: int = ...) -> bool",
        "Whether `c` holds in every thread of `over`, which is `ctx.lane` or `ctx.thread`.",
        partial(collectives.vote, "all"),
    ),
    Builtin(
        "argmax(x: float, *, over: int, width: int = ...) -> int",
        "The first lane or thread that has the largest `x`.",
        collectives.argmax,
    ),
    Builtin(
        "reduce(x: Scalar, f: Callable[[Scalar, Scalar], Scalar], *, over: int, width: int = ...) -> Scalar",
        "`x` folded among the threads of `over` by an associative, commutative `@ph.fn`.",
        collectives.reduce,
    ),
    Builtin(
        "shfl(v: Scalar, *, from_: int = ..., xor: int = ..., up: int = ..., down: int = ..., "
        "width: int = ...) -> Scalar",
        "`v` of another lane: `from_`, `lane ^ xor`, `lane - up` or `lane + down`.",
        collectives.shuffle,
    ),
)


def _along(name: str, handler: partial[Value], flags: str = "") -> Builtin:
    return Builtin(f"{name}(t: Tile, *, axis: int{flags}) -> Tile", "", handler)


# A call with `<axis a>` finds its name here first. These are also Python's methods, which `methods.FOLDS` describes.
_METHODS_TOO = (
    *(_along(kind, partial(folds.fold, kind)) for kind in ("sum", "prod", "max", "min")),
    *(_along(mode, partial(folds.vote, mode)) for mode in ("any", "all")),
    *(_along(f"arg{kind}", partial(folds.position_of, kind)) for kind in ("max", "min")),
    *(_along(f"cum{kind}", partial(folds.running, kind), ", reverse: bool = ...") for kind in ("sum", "prod", "max")),
)
BY_FUNCTION = (
    Builtin(
        "reduce(t: Value, *others_and_f: Value | Callable[..., Any], axis: Axes, keepdims: bool = ...) -> Any",
        "Folds n tiles in order along `axis`, by an associative function of n left and n right values.",
        combiners.reduce,
        longest_list=64,
    ),
    Builtin(
        "scan(t: Value, *others_and_f: Value | Callable[..., Any], axis: int, reverse: bool = ...) -> Any",
        "For each position on `axis`, the fold of n tiles up to it, by an associative function of 2 n values.",
        combiners.scan,
        longest_list=64,
    ),
)
ALONG_AXES = by_name(*_METHODS_TOO, *BY_FUNCTION)
