"""The table of built-ins: how many arguments each takes, and which function checks it."""

from __future__ import annotations

from functools import partial

from phobos.check import (
    collectives,
    debugging,
    elementwise,
    generated,
    products,
    quantized,
    runs,
    synchronization,
    whole_tiles,
)
from phobos.check.calls import Builtin
from phobos.ir.tile.functions import FUNCTIONS
from phobos.limits import MAX_RANK, MAX_RUN


def _function(fn: str) -> Builtin:
    return Builtin(FUNCTIONS[fn].arity, FUNCTIONS[fn].arity, partial(elementwise.function, fn))


BUILTINS: dict[str, Builtin] = {
    **{fn: _function(fn) for fn in ("exp", "log", "sqrt", "rsqrt", "tanh", "sin", "cos", "pow")},
    **{fn: _function(fn) for fn in ("round", "floor", "ceil", "abs", "min", "max")},
    "tmax": _function("max"),
    "where": Builtin(3, 3, elementwise.where),
    "argsel": Builtin(4, 4, elementwise.argsel),
    "iota": Builtin(1, 1, elementwise.iota),
    "f16bits": Builtin(1, 1, elementwise.f16bits),
    "popcount": Builtin(1, 1, elementwise.popcount),
    "bitcast": Builtin(2, 2, elementwise.bitcast),
    "rowsum": Builtin(1, 1, partial(whole_tiles.reduce, "sum", -1)),
    "rowmax": Builtin(1, 1, partial(whole_tiles.reduce, "max", -1)),
    "rowargmax": Builtin(1, 1, partial(whole_tiles.reduce, "argmax", -1)),
    "cumsum": Builtin(1, 1, whole_tiles.cumsum),
    "tril": Builtin(1, 1, whole_tiles.tril),
    "transpose": Builtin(1, 1, whole_tiles.transpose),
    "reshape": Builtin(2, 1 + MAX_RANK, whole_tiles.reshape),
    "flat": Builtin(1, 1, whole_tiles.flat),
    "gather": Builtin(2, 2, whole_tiles.gather),
    "extent": Builtin(2, 2, whole_tiles.extent),
    "window": Builtin(1, 2, whole_tiles.window),
    "pick": Builtin(1, 1, whole_tiles.stray_pick),
    "dot": Builtin(2, 2, partial(products.product, transposed=False)),
    "dot_t": Builtin(2, 2, partial(products.product, transposed=True)),
    **quantized.BUILTINS,
    "generate": Builtin(1, 1, generated.generate),
    "sum": Builtin(1, 1, runs.total),
    "elem": Builtin(2, 2, runs.element),
    "word": Builtin(1, 2, runs.word),
    "store": Builtin(2, 1 + MAX_RUN, runs.store),
    "dp4a": Builtin(3, 3, runs.dp4a),
    "byteperm": Builtin(3, 3, runs.byteperm),
    "barrier": Builtin(0, 0, lambda call: synchronization.barrier(call.cx)),
    "grid_barrier": Builtin(0, 1, synchronization.grid_barrier),
    "atomic_add": Builtin(2, 3, synchronization.atomic_add),
    "atomic_cas": Builtin(4, 4, partial(synchronization.ordered, "cas")),
    "load_acquire": Builtin(2, 2, partial(synchronization.ordered, "load")),
    "store_release": Builtin(3, 3, partial(synchronization.ordered, "store")),
    "fetch_add": Builtin(3, 3, partial(synchronization.fetch, "add")),
    "fetch_max": Builtin(3, 3, partial(synchronization.fetch, "max")),
    "print": Builtin(1, 64, debugging.show),
    "assert": Builtin(1, 2, debugging.check),
    # Only the library sees names that start with `_`.
    "_like": Builtin(2, 2, elementwise.like),
    "_widened": Builtin(1, 1, elementwise.widened),
    "_i64_or_zero": Builtin(1, 1, elementwise.i64_or_zero),
    "_exp2": _function("exp2"),
    "_log2": _function("log2"),
    "_rowmin": Builtin(1, 1, partial(whole_tiles.reduce, "min", -1)),
    **{f"_col{kind}": Builtin(1, 1, partial(whole_tiles.reduce, kind, -2)) for kind in ("sum", "max", "min")},
}
COLLECTIVES: dict[str, Builtin] = {
    "sum": Builtin(1, 1, partial(collectives.fold, "add")),
    **{fn: Builtin(1, 1, partial(collectives.fold, fn)) for fn in ("max", "min")},
    **{mode: Builtin(1, 1, partial(collectives.vote, mode)) for mode in ("any", "all")},
    "argmax": Builtin(1, 1, collectives.argmax),
    "reduce": Builtin(2, 2, collectives.reduce),
    "shfl": Builtin(1, 1, collectives.shuffle),
}
