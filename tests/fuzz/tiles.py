"""Random tile expressions of a given shape and type."""

from fuzz import folds, scalars, shapes
from fuzz.program import EXACT, Expr
from fuzz.scalars import OWN
from fuzz.world import STORED_BOUND

# The types whose tiles give this one when they are mixed with it.
NARROWER = {"f32": ("f16", "bf16", "i32", "i8"), "f64": ("f32", "f16", "i32"), "i32": ("i8",), "i64": ("i32", "i8")}
FIELDS = ("u1", "u2", "u4", "i2", "i4", "f4e2m1")
ON_WORDS = (
    'asm(i32, ".reg .b32 t; xor.b32 t, $1, $2; popc.b32 $0, t;", {}, i32({}))',
    "dp4a({}, {}, 1)",
    "(byteperm({}, {}, 0x6140) & 0xFFFF)",
)
ELEMENTARY = (
    "round(expm1({}))",
    "round(10.0 * log1p(abs({})))",
    "round(10.0 * sin({}))",
    "round(10.0 * atan2({}, 2.0))",
    "copysign({}, -1.0)",
)


def is_float(dtype):
    return not dtype.startswith("i")


def like(model, form, bound, *parts):
    return Expr(form, parts, model.dtype, model.shape, bound)


def fit(world, value, bound):
    """`value`, folded to at most `bound`. A remainder does that without hiding a wrong value, as clamping would."""
    if value.bound <= bound:
        return value
    if value.bound <= 3 * bound and world.chance(0.5):
        return like(value, f"min(max({{}}, -{bound}), {bound})", bound, value)
    modulus = world.rng.choice([m for m in (2, 3, 5, 7, 11, 13) if m <= bound + 1][-3:])
    form = f"{value.dtype}(i32({{}}) % {modulus})" if is_float(value.dtype) else f"({{}} % {modulus})"
    return like(value, form, modulus - 1, value)


def convert(world, value, dtype):
    if value.dtype == dtype:
        return value
    value = fit(world, value, EXACT[dtype])
    return Expr(f"{dtype}({{}})", (value,), dtype, value.shape, value.bound)


def tile(world, shape, dtype, depth, bound=None):
    """An expression of exactly this shape and type, within `bound`."""
    rows, columns = shape
    kinds = {leaf: 1} if depth <= 0 else {leaf: 2, arithmetic: 7, unary: 2, selection: 2, conversion: 1.5}
    if depth > 0:
        kinds |= {transposed: 1.2, running_sum: 0.5 * (rows < EXACT[dtype]), triangle: 0.4, gathered: 0.2}
        kinds |= {product: 2.5 if rows > 1 and columns > 1 else 0.5, reduction: 12 * (columns == 1)}
        kinds |= {ordered: 0.5, taken: 0.5}
        kinds |= {unpacked: 0.6, packed: 0.4, on_words: 0.3, elementary: 0.4}
        kinds |= shapes.EXPRESSIONS
        kinds |= {folds.scan: 1.2, folds.fold: 5 if 1 in shape else 0.4}
        kinds[transposed] += 5 * (rows == 1)
    value = convert(world, world.pick(kinds)(world, shape, dtype, depth - 1), dtype)
    return fit(world, value, min(bound or EXACT[dtype], EXACT[dtype]))


def window(world, shape, prefix=""):
    """The subscripts of a masked slice, and their parts."""
    starts = tuple(scalars.offset(world, size) for size in shape)
    return f"[{prefix}{{}} :+ {shape[0]}, {{}} :+ {shape[1]}]", starts


def inner_window(world, shape, outer):
    """The same for a slice that must stay inside a tile."""
    starts = tuple(scalars.position(world, whole - size + 1) for size, whole in zip(shape, outer, strict=True))
    return f"[{{}} :+ {shape[0]}, {{}} :+ {shape[1]}]", starts


def load(world, shape, dtype):
    tensor = world.input(dtype, shape)
    points = "".join(f"{world.rng.choice(('0', '1', 'ctx.block.y'))}, " for _ in tensor.shape[:-2])
    subscripts, starts = window(world, shape, points)
    return Expr(tensor.name + subscripts, starts, dtype, shape, tensor.bound)


def leaf(world, shape, dtype, depth):
    named = [variable for variable in world.variables if variable.shape == shape]
    larger = [v for v in world.variables if v.shape and v.mutable and v.shape[0] >= shape[0] and v.shape[1] >= shape[1]]
    match world.pick({"load": 3, "name": 6 * bool(named), "part": 0.7 * bool(larger), "stored": 2 * bool(world.slabs)}):
        case "name":
            variable = world.rng.choice(named[-3:])
            return Expr(variable.name, (), variable.dtype, shape, variable.bound)
        case "part":
            variable = world.rng.choice(larger)
            subscripts, starts = inner_window(world, shape, variable.shape)
            return Expr(variable.name + subscripts, starts, variable.dtype, shape, variable.bound)
        case "stored":
            slab = world.rng.choice(world.slabs)
            subscripts, starts = window(world, shape, f"{OWN}, ")
            return Expr(slab.name + subscripts, starts, slab.dtype, shape, STORED_BOUND)
    return load(world, shape, dtype)


def operand(world, shape, dtype, depth, bound):
    """Something that broadcasts to `shape` and leaves a tile of `dtype` in that type."""
    rows, columns = shape
    axes = [axis for axis in (-2, -1) if 1 < shape[axis] <= bound]
    match world.pick({"tile": 5, "column": 2, "row": 1.5, "literal": 2, "scalar": 1, "iota": bool(axes)}):
        case "literal":
            value = world.rng.randint(1, min(3, bound))
            return Expr(f"{value}.0" if is_float(dtype) else str(value), (), dtype, (), value)
        case "scalar":
            return scalars.small_integer(world, min(bound, 9))
        case "iota":
            axis = world.rng.choice(axes)
            return Expr(f"{dtype}(iota({axis}))", (), dtype, (), shape[axis])
        case "column":
            shape = (rows, 1)
        case "row":
            shape = (1, columns)
    if dtype in NARROWER and world.chance(0.15):
        dtype = world.rng.choice(NARROWER[dtype])
    return tile(world, shape, dtype, depth, bound)


def arithmetic(world, shape, dtype, depth):
    room = EXACT[dtype]
    symbol = world.pick({"+": 4, "-": 3, "*": 3, "min": 1, "max": 1.5, "^": 1.5 * (not is_float(dtype))})
    a = tile(world, shape, dtype, depth, room // 4)
    b = operand(world, shape, dtype, depth, room // max(a.bound, 4) if symbol == "*" else room // 4)
    parts = (a, b) if world.chance(0.7) else (b, a)
    if symbol in ("min", "max"):
        symbol += world.rng.choice(("", "", "imum"))
        return like(a, f"{symbol}({{}}, {{}})", max(a.bound, b.bound), *parts)
    if symbol == "^":
        return like(a, f"({{}} {world.rng.choice('^&|')} {{}})", 2 * max(a.bound, b.bound), *parts)
    return like(a, f"({{}} {symbol} {{}})", a.bound * b.bound if symbol == "*" else a.bound + b.bound, *parts)


def unary(world, shape, dtype, depth):
    if dtype == "f32" and world.chance(0.25):
        # These are approximate, but on such small whole numbers they come nowhere near a tie.
        a = tile(world, shape, dtype, depth, 100)
        return like(a, world.rng.choice(("round(sqrt(abs({})))", "round(exp(min({}, 3.0)))")), 20, a)
    a = tile(world, shape, dtype, depth)
    floats, integers = ("floor({} * 0.5)", "ceil({} * 0.25)", "round({} * 0.5)"), ("({} / 3)", "({} >> 1)", "({} / 4)")
    return like(a, world.rng.choice(("(-{})", "abs({})", *(floats if is_float(dtype) else integers))), a.bound, a)


def selection(world, shape, dtype, depth):
    a, b = tile(world, shape, dtype, depth), operand(world, shape, dtype, 0, EXACT[dtype])
    axes = [axis for axis in (-2, -1) if shape[axis] > 1]
    comparison = world.rng.choice(("<", "<=", ">", ">=", "==", "!="))
    if axes and world.chance(0.6):
        other = "iota(-2) + {}" if len(axes) == 2 and world.chance(0.5) else f"{shape[axes[-1]]} - {{}}"
        test = Expr(f"iota({axes[-1]}) {comparison} {other}", (scalars.integer(world),), "bool", shape, 1)
    else:
        compared = world.dtype()
        parts = tile(world, shape, compared, depth - 1), operand(world, shape, compared, 0, 9)
        test = Expr(f"{{}} {comparison} {{}}", parts, "bool", shape, 1)
    return like(a, "where({}, {}, {})", max(a.bound, b.bound), test, *((a, b) if world.chance(0.7) else (b, a)))


def conversion(world, shape, dtype, depth):
    return tile(world, shape, world.dtype(), depth)


def transposed(world, shape, dtype, depth):
    a = tile(world, shape[::-1], dtype, depth)
    return Expr("transpose({})", (a,), dtype, shape, a.bound)


def running_sum(world, shape, dtype, depth):
    a = tile(world, shape, dtype, depth, EXACT[dtype] // shape[0])
    return like(a, "cumsum({})", a.bound * shape[0], a)


def triangle(world, shape, dtype, depth):
    a = tile(world, shape, dtype, depth)
    return like(a, "tril({})", a.bound, a)


def gathered(world, shape, dtype, depth):
    length = world.rng.randint(1, 100)
    rows = [variable for variable in world.variables if variable.shape[:1] == (1,) and variable.dtype == dtype]
    table = world.rng.choice(rows) if rows else world.tensor("Table", dtype, (length,), 9)
    length, positions = table.shape[-1], tile(world, shape, "i32", depth)
    return Expr(f"gather({table.name}, abs({{}}) % {length})", (positions,), dtype, shape, table.bound)


def ordered(world, shape, dtype, depth):
    """A sort's keys, its positions, or a tile that moves with the keys."""
    options = f"<axis {world.rng.choice((-1, -2))}{world.rng.choice(('', ', descending'))}>"
    keys = tile(world, shape, dtype, depth)
    match world.pick({"keys": 1, "positions": 1, "values": 1}):
        case "keys":
            return like(keys, f"sort{options}({{}})", keys.bound, keys)
        case "positions":
            return Expr(f"argsort{options}({{}})", (keys,), "i32", shape, max(shape))
    values = tile(world, shape, world.dtype(), 0)
    return like(values, f"sort{options}({{}}, {{}})[1]", values.bound, keys, values)


def taken(world, shape, dtype, depth):
    """Some positions are negative, and some out of range."""
    axis, length = world.rng.randrange(2), world.rng.choice(world.sizes)
    other = world.rng.choice((1, shape[1 - axis], shape[1 - axis]))
    source = tile(world, (other, length) if axis else (length, other), dtype, depth)
    positions = tile(world, shape, world.rng.choice(("i32", "i32", "i64", "i8")), 1)
    return Expr(
        f"take<axis {axis - 2}>({{}}, {{}} * 3)", (source, fit(world, positions, 40)), dtype, shape, source.bound
    )


def along(shape, axis, size):
    return (shape[0], size) if axis == -1 else (size, shape[1])


def unpacked(world, shape, dtype, depth):
    """The factor spreads a small number over the whole word. Twice a 4-bit float is a whole number."""
    axis, field = world.rng.choice((-1, -2)), world.rng.choice(FIELDS)
    counts = {word: int(word[1:]) // int(field[1]) for word in ("u8", "i16", "i32", "u32", "i64")}
    if not (words := [word for word, count in counts.items() if shape[axis] % count == 0]):
        return leaf(world, shape, dtype, depth)
    word = world.rng.choice(words)
    source = tile(world, along(shape, axis, shape[axis] // counts[word]), "i32", depth)
    call = f"unpack<axis {axis}>({word}(i32({{}} * 1540483477)), {field})"
    return Expr(f"i32(2.0 * {call})" if field == "f4e2m1" else call, (source,), "i32", shape, 15)


def packed(world, shape, dtype, depth):
    axis, field = world.rng.choice((-1, -2)), world.rng.choice(FIELDS[1:])
    if world.chance(0.3):
        source = tile(world, along(shape, -1, 2 * shape[-1]), "i32", min(depth, 1))
        return Expr("i32(bitcast(u8({}), i16))", (source,), "i32", shape, 2**15)
    kind = "i32" if field == "f4e2m1" else world.dtype()  # the sign of a float's 0 is open, and would show
    source = tile(world, along(shape, axis, shape[axis] * 8 // int(field[1])), kind, min(depth, 1))
    return Expr(f"i32(pack<axis {axis}>({{}}, {field}, u8))", (source,), "i32", shape, 255)


def on_words(world, shape, dtype, depth):
    parts = tile(world, shape, "i32", depth), operand(world, shape, "i32", 0, 1000)
    return Expr(world.rng.choice(ON_WORDS), parts, "i32", shape, 2**17)


def elementary(world, shape, dtype, depth):
    """On these few whole numbers, none comes near a tie."""
    kind = world.rng.choice(("f32", "f64"))
    return Expr(world.rng.choice(ELEMENTARY), (tile(world, shape, kind, depth, 4),), kind, shape, 100)


def reduction(world, shape, dtype, depth):
    width = world.rng.choice(world.sizes)
    function = world.pick({"rowsum": 4 * (width <= EXACT[dtype]), "rowmax": 4, "rowargmax": 1})
    a = tile(world, (shape[0], width), dtype, depth, EXACT[dtype] // width if function == "rowsum" else None)
    bound = {"rowsum": a.bound * width, "rowmax": a.bound, "rowargmax": width}[function]
    return Expr(function + "({})", (a,), "i32" if function == "rowargmax" else dtype, shape, bound)


def operand_type(world, result):
    """A type of operand, preferably one whose products have the type `result`."""
    if result == "i32":
        return "i8"
    if result == "f64":
        return "f64"
    half = world.dtypes[0] if world.friendly else world.rng.choice(("f16", "bf16"))
    return half if world.chance(0.75 if world.friendly else 0.5) else "f32"


def multiply(world, make_left, make_right, shape, inner, dtype):
    """The product of two operands, each made from a shape, and each perhaps stored the other way round."""
    rows, columns = shape
    flip_left, flip_right = world.chance(0.2), world.chance(0.5)
    # The bound lets `@tensorcore` round to any type without changing a value.
    a = fit(world, make_left((inner, rows) if flip_left else (rows, inner)), 30)
    b = fit(world, make_right((columns, inner) if flip_right else (inner, columns)), 30)
    form = f"{'dot_t' if flip_right else 'dot'}({'transpose({})' if flip_left else '{}'}, {{}})"
    return Expr(form, (a, b), {"i8": "i32", "f64": "f64"}.get(dtype, "f32"), shape, a.bound * b.bound * inner)


def product(world, shape, dtype, depth):
    left = operand_type(world, dtype)
    right = world.rng.choice(("f16", "bf16", "f32")) if left in ("f16", "f32") and world.chance(0.1) else left
    return multiply(
        world,
        lambda shape: tile(world, shape, left, depth),
        lambda shape: tile(world, shape, right, depth - 1),
        shape,
        world.rng.choice(world.sizes[1:] if world.friendly else world.sizes),
        left,
    )
