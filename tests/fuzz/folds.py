"""Random folds and scans along any axis, also of tiles with three."""

from fuzz import tiles
from fuzz.program import EXACT, Expr


def _reshaped(value, shape):
    return Expr(f"reshape({{}}, {', '.join(map(str, shape))})", (value,), value.dtype, shape, value.bound)


def _call(world, kind, options, make, length):
    """A `reduce` or a `scan`, or a built-in one. `make(dtype, bound)` gives a tile. Its type is that of the result."""
    dtype, prefix = world.dtype(), "cum" if kind == "scan" else ""
    room = EXACT[dtype] // length
    widened = {"f16": "f32", "bf16": "f32", "i8": "i32"}.get(dtype, dtype)
    choices = {"sum": 2 * bool(room), "prod": 1, "max": 1, "link": 3 * bool(room), "latest": 2, "capped": 1}
    if kind == "reduce":
        choices |= {"min": 1, "argmax": 1, "argmin": 1, "any": 0.5, "all": 0.5}
    match name := world.pick(choices):
        case "sum" | "prod":
            a = make(dtype, room if name == "sum" else 1)
            return f"{prefix}{name}{options}({{}})", (a,), widened, a.bound * length if name == "sum" else 1
        case "link":
            parts = make(world.dtype(), 1), make(dtype, room)
            parts = tiles.convert(world, parts[0], dtype), parts[1]
            return f"{kind}{options}({{}}, {{}}, link)[1]", parts, dtype, parts[1].bound * length
    a = make(dtype, None)
    match name:
        case "latest" | "capped":
            return f"{kind}{options}({{}}, {name})", (a,), dtype, max(a.bound, 2)
        case "argmax" | "argmin":
            return f"{name}{options}({{}})", (a,), "i32", length
        case "any" | "all":
            return f"i32(where({name}{options}({{}} > 0), 1, 0))", (a,), "i32", 1
    return f"{prefix}{name}{options}({{}})", (a,), dtype, a.bound


def _along(world, kind, source, inner, axis, shape, depth):
    """The op on `axis` of a tile that is made as `source` and seen as `inner`. Its result is seen as `shape`."""
    counts_from_first = world.chance(0.3)  # a slice may have more axes, of size 1, so this needs a known rank

    def make(dtype, bound):
        value = tiles.tile(world, source, dtype, depth, bound)
        return _reshaped(value, inner) if counts_from_first or inner != source else value

    flag = ", reverse" if kind == "scan" and world.chance(0.4) else ""
    options = f"<axis {axis if counts_from_first else axis - len(inner)}{flag}>"
    form, parts, dtype, bound = _call(world, kind, options, make, inner[axis])
    if inner != source:
        form = f"reshape({form}, {shape[0]}, {shape[1]})"
    return Expr(form, parts, dtype, shape, bound)


def scan(world, shape, dtype, depth):
    rows, columns = inner = shape
    if world.chance(0.3):
        outer = world.rng.choice([size for size in range(1, rows + 1) if rows % size == 0])
        inner = outer, rows // outer, columns
    return _along(world, "scan", shape, inner, world.rng.randrange(len(inner)), shape, depth)


def fold(world, shape, dtype, depth):
    if 1 in shape and world.chance(0.8):
        axis = shape.index(1)
        source = (*shape[:axis], world.rng.choice(world.sizes), *shape[axis + 1 :])
        return _along(world, "reduce", source, source, axis, shape, depth)
    axis, length = world.rng.randrange(3), world.rng.choice((2, 3))
    source = (shape[0], shape[1] * length) if axis == 2 else (shape[0] * length, shape[1])
    return _along(world, "reduce", source, (*shape[:axis], length, *shape[axis:]), axis, shape, min(depth, 0))
