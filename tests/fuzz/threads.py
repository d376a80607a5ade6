"""Random per-thread code, among the tile code: own control, collectives, runs, atomics and functions.

Each thread works on its own integer. Its stores go to elements of its own, between two barriers.
"""

from fuzz import scalars
from fuzz.program import Statement
from fuzz.scalars import OWN, index
from fuzz.world import Variable

BOUND = 40  # of a thread's integer


def tiles_of(world):
    return [variable for variable in world.variables if variable.shape and variable.mutable]


def varying(world, depth=1):
    rng = world.rng
    kinds = {"field": 3, "uniform": 1, "element": 2 * depth, "run": 2 * depth, "stored": depth * bool(world.slabs)}
    match world.pick(kinds):
        case "field":
            return index(rng.choice(("ctx.thread", "ctx.lane", "ctx.warp", "(ctx.thread * 7 % 13)")), 7 * world.threads)
        case "uniform":
            return scalars.small_integer(world, BOUND)
        case "element":
            tile = rng.choice(tiles_of(world))
            return element(world, f"{tile.name}[", tile.shape)
        case "stored":
            slab = rng.choice(world.slabs)
            return element(world, f"{slab.name}[{OWN}, ", slab.shape[2:])
    source = world.input(world.dtype(), world.shape())
    *outer, columns = source.shape
    length = min(columns, rng.choice((1, 3, 4, 8, 16)))
    step = rng.choice((1, length))
    points = "".join(f"ctx.thread % {size}, " for size in outer)
    run = f"{source.name}[{points}abs({{0}}) % {(columns - length) // step + 1} * {step} :+ {length}]"
    form = rng.choice((f"sum({run})", f"sum({run} * {run})", f"elem({run}, {rng.randrange(length)})"))
    return index(f"i32({form})", length * source.bound**2, varying(world, 0))


def element(world, opening, shape):
    form = f"(i32({opening}abs({{}}) % {shape[0]}, abs({{}}) % {shape[1]}]) % 8)"
    return index(form, 7, varying(world, 0), varying(world, 0))


def update(world, x):
    form = world.rng.choice((f"{x} = ({x} * 3 + {{}}) % {BOUND + 1}", f"stir({x}, {{}})"))
    return Statement(form, (varying(world),))


def own_way(world, x, nesting, in_loop=False):
    """Statements under control that differs among threads."""
    kind = world.pick({"update": 2, "if": nesting, "for": nesting, "jump": 2 * in_loop})
    if kind == "update":
        return update(world, x)
    if kind == "jump":
        jump = Statement(world.rng.choice(("break", "continue")))
        return Statement(f"if ({x} + {{}}) % 3 == 0", (varying(world, 0),), ((jump,),))
    count, in_loop = 2 if kind == "if" and world.chance(0.4) else 1, in_loop or kind == "for"
    blocks = tuple(tuple(own_way(world, x, nesting - 1, in_loop) for _ in range(2)) for _ in range(count))
    head = f"if {x} < {{}} % 23" if kind == "if" else f"for {world.name('j')} in range({{}} % 4)"
    return Statement(head, (varying(world),), blocks)


def collective(world, x):
    rng = world.rng
    width = rng.choice(("", "", ", width 2", ", width 8"))
    group = "over ctx.thread" if world.chance(0.3) else f"over ctx.lane{width}"
    value = rng.choice(
        (
            f"{rng.choice(('sum', 'max', 'min', 'argmax'))}<{group}>({rng.choice(('i32', 'i64', 'f32', 'f64'))}({x}))",
            f"where({rng.choice(('any', 'all'))}<{group}>({x} % 16 != 0), 5, 2)",
            f"reduce<{group}>({x}, mix)",
            f"shfl<{rng.choice(('from', 'xor', 'up', 'down'))} {rng.randrange(9)}{width}>({x})",
        )
    )
    statement = Statement(f"{x} = ({x} + i32({value})) % {BOUND + 1}")
    by_warp = "ctx.thread" not in value and world.chance(0.3)
    return Statement("if ctx.warp % 2 == 0", (), ((statement,),)) if by_warp else statement


def sink(world, x):
    """Lets the threads' integers be seen."""
    match world.pick({"tile": 3, "tensor": 2, "fetch": 1, "atomic": 1, "release": 1, "generate": 1}):
        case "tile":
            tile = world.rng.choice(tiles_of(world))
            (rows, columns), value = tile.shape, f"({x} + e) % {tile.base + 1}"
            loop = f"for e in range(ctx.thread, {rows * columns}, ctx.threads)"
            return Statement(
                f"barrier()\n{loop} {{{{ {tile.name}[e / {columns}, e % {columns}] = {value} }}}}\nbarrier()"
            )
        case "tensor":
            out = world.tensor("Out", world.dtype(), (*world.grid, 2 * world.threads), 3)
            return Statement(f"store({out.name}[{OWN}, 2 * ctx.thread :+ 2], {x}, ctx.lane)")
        case "release":
            out = world.tensor("Out", world.rng.choice(("i32", "i64")), (*world.grid, world.threads), 3)
            own = f"<scope {world.rng.choice(('gpu', 'sys'))}>({out.name}[{OWN}, :], ctx.thread"
            return Statement(f"store_release{own}, (load_acquire{own}) + {x}) % 41)")
        case "fetch":
            out = world.tensor("Out", world.rng.choice(("i32", "i64")), (2, 3), 3)
            return Statement(f"fetch_{world.rng.choice(('add', 'max'))}({out.name}, ctx.thread % 6, {x} % 4)")
        case "atomic":
            out = world.tensor("Out", "i32", (2, 3), 3)
            form = f"atomic_{world.rng.choice(('add', 'max', 'min'))}({out.name}, {{}}, max<over ctx.thread>({x}))"
            return Statement(form, (scalars.position(world, 6),))
    tile = Variable(world.name("g"), world.rng.choice(("f16", "f32", "i32")), world.shape(), 12, mutable=False)
    world.variables.append(tile)
    declaration = f"let {tile.name}: tile<{tile.dtype}>{list(tile.shape)} = generate(pattern)"
    return Statement(f"let phase = sum<over ctx.thread>({x})\n{declaration}")


def per_thread(world):
    x = world.name("x")
    statements = [Statement(f"var {x} = ctx.lane + {{}} % 9", (varying(world),))]
    for _ in range(world.rng.randint(1, 3)):
        statements.append(collective(world, x) if world.chance(0.5) else own_way(world, x, nesting=2))
    return [*statements, sink(world, x)]
