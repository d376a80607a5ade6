"""Random scalars: integers, conditions and the offsets of slices. All are uniform in the CTA."""

from fuzz.program import Expr
from fuzz.world import STORED_BOUND

OWN = "ctx.block.x, ctx.block.y"
ABSENT = "Absent"  # an optional tensor that is None


def index(form, bound, *parts):
    return Expr(form, parts, "index", (), bound)


def integer(world, depth=1):
    rng = world.rng
    scalars = [variable for variable in world.variables if not variable.shape]
    tiles = [variable for variable in world.variables if variable.shape and variable.mutable]
    kinds = {"constant": 2, "block": 2, "argument": 2, "counter": 5 * bool(world.counters)}
    kinds |= {"variable": 3 * bool(scalars), "arithmetic": 4 * depth}
    kinds |= {"element": 1.5 * depth * bool(tiles), "stored": depth * bool(world.slabs)}
    kinds |= {"no axes": 0.4}
    match world.pick(kinds):
        case "no axes":
            return index(f"i32({world.tensor('In', world.dtype(), (), 9).name}[])", 9)
        case "constant":
            return index(str(rng.randint(0, 5)), 5)
        case "block":
            return index(rng.choice(("ctx.block.x", "ctx.block.y", "ctx.blocks.x")), 3)
        case "argument":
            return index(rng.choice(list(world.scalars)), 9)
        case "counter":
            counter = rng.choice(world.counters)
            return index(counter.name, counter.bound)
        case "variable":
            variable = rng.choice(scalars)
            return index(variable.name, variable.bound)
        case "element":
            tile = rng.choice(tiles)
            at = [position(world, size) for size in tile.shape]
            return index(f"(i32({tile.name}[{{}}, {{}}]) % 8)", 7, *at)
        case "stored":
            slab = rng.choice(world.slabs)
            at = [position(world, size) for size in slab.shape[2:]]
            return index(f"i32({slab.name}[{OWN}, {{}}, {{}}])", STORED_BOUND, *at)
    a, b = integer(world, depth - 1), integer(world, 0)
    constant = rng.choice((2, 3, 4, 5))
    return rng.choice(
        (
            index("({} + {})", a.bound + b.bound, a, b),
            index("({} - {})", a.bound + b.bound, a, b),
            index("min({}, {})", max(a.bound, b.bound), a, b),
            index(f"({{}} * {constant})", a.bound * constant, a),
            index(f"({{}} / {constant})", a.bound, a),
            index(f"({{}} % {constant})", constant, a),
        )
    )


def small_integer(world, bound):
    value = integer(world)
    return value if value.bound <= bound else index(f"({{}} % {bound + 1})", bound, value)


def position(world, count):
    """An integer from 0 to `count` - 1, for the accesses that are not masked."""
    if count == 1 or world.chance(0.5):
        return Expr(str(world.rng.randrange(count)), (), "position", (), count)
    return Expr(f"abs({{}}) % {count}", (integer(world, 0),), "position", (), count)


def condition(world):
    a, b = integer(world), integer(world, 0)
    forms = ["{} % 2 == {} % 2", "{} < {}", "{} >= {}", "({} + {}) & 1 == 1", "!({} == {})", "{} > 1 && {} != 2"]
    if world.chance(0.1):
        forms = [f"(!present({ABSENT}) || {ABSENT}[L - 1] > 0) && {{}} < {{}}"]
    return Expr(world.rng.choice(forms), (a, b), "bool", (), 1)


def offset(world, size):
    """Where a masked slice of this length starts: mostly on a tile's edge, and now and then anywhere."""
    rng = world.rng
    kinds = {"zero": 3, "block": 3, "counter": 6 * bool(world.counters), "any": 0.4 if world.friendly else 2}
    match world.pick(kinds):
        case "zero":
            start = index("0", 0)
        case "block":
            start = index(f"ctx.block.{rng.choice('xy')} * {size}", 2 * size)
        case "counter":
            counter = rng.choice(world.counters[-2:])
            scale = size if counter.step == 1 else 1
            start = index(f"{counter.name} * {scale}" if scale > 1 else counter.name, counter.bound * scale)
        case _:
            start = small_integer(world, size)
    if world.chance(0.1 if world.friendly else 0.25):
        shift = rng.choice((-8, 8, 16, -1) if world.friendly else (-4, -1, 1, 2, 3, 8))
        start = index(f"{{}} {'-+'[shift > 0]} {abs(shift)}", start.bound + abs(shift), start)
    return start
