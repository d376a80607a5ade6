"""Writes a valid, race-free program from a seed.

Inputs are never written. Every other tensor is divided among the CTAs, and each keeps to its own part.
"""

from contextlib import contextmanager
from dataclasses import replace

from fuzz import scalars, shapes, tiles
from fuzz.program import EXACT, Expr, Program, Statement
from fuzz.scalars import OWN
from fuzz.threads import per_thread
from fuzz.tiles import fit, tile
from fuzz.world import STORED_BOUND, Counter, Variable, World

MOST_ITERATIONS = 12  # of nested loops together


def generate(seed):
    world = World(seed)
    body = [*declaration(world), *block(world, world.rng.randint(2, 4), nesting=2)]
    body += [output(world, variable) for variable in world.variables if variable.shape]
    attributes = [f"@tensorcore({world.tensorcore})"] if world.tensorcore else ["@precise"] * world.chance(0.15)
    attributes += world.rng.choice([[]] * 6 + [["@pipeline(off)"], ["@pipeline(2)"], ["@pipeline(3)"]])
    attributes += world.rng.choice([[]] * 6 + [["@index_bits(32)"], ["@index_bits(64)"]])
    tensors, arguments = tuple(world.tensors.values()), tuple(world.scalars.items())
    arguments += ((scalars.ABSENT, None),)
    program = Program(world.threads, tuple(attributes), tensors, arguments, tuple(body), world.grid)
    types = ((scalars.ABSENT, "tensor<i32>[L]?"),)
    return replace(program, types=types, second_axis=world.pick({1: 12, 2: 1, 3: 1, 5: 1}))


def block(world, count, nesting):
    statements = []
    for _ in range(count):
        kinds = {declaration: 2, binding: 1, assignment: 4, accumulation: 3, partial_assignment: 1.2, store: 2}
        kinds |= {per_thread: 1.5, scalar_update: 0.8, early_exit: 0.8 if world.in_loop else 0.05}
        kinds |= {top_k: 0.4}
        kinds |= {atomic_update: 0.5}
        kinds |= shapes.STATEMENTS | {exchange: 0.3}
        if nesting:
            can_loop = world.iterations * 2 <= MOST_ITERATIONS
            kinds |= {branch: 2, loop: 3 * can_loop, product_loop: (7 if world.friendly else 2) * can_loop}
        kind = world.pick(kinds)
        statements += kind(world, nesting - 1) if kind in (branch, loop, product_loop) else kind(world)
    return statements


@contextmanager
def scope(world, counter=None, iterations=1):
    saved = list(world.variables), list(world.counters), world.iterations, world.in_loop
    if counter:
        world.counters.append(counter)
        world.iterations, world.in_loop = world.iterations * iterations, True
    yield
    world.variables, world.counters, world.iterations, world.in_loop = saved


def inner_block(world, nesting):
    """A short block, which lets none of its tiles go unseen."""
    outer = len(world.variables)
    statements = block(world, world.rng.randint(1, 2), nesting)
    return (*statements, *(output(world, variable) for variable in world.variables[outer:] if variable.shape))


def named(variable):
    return Expr(variable.name, (), variable.dtype, variable.shape, variable.bound)


def some_tile(world):
    return world.rng.choice([variable for variable in world.variables if variable.shape and variable.mutable])


def declare(world, shape, dtype, value, base=None, spare=None):
    base = base or world.rng.choice((12, 30))
    spare = world.rng.choice((0, EXACT[dtype] // 2)) if spare is None else spare
    variable = Variable(world.name("t"), dtype, shape, base, spare)
    statement = Statement(f"var {variable.name}: tile<{dtype}>{list(shape)} = {{}}", (fit(world, value, base),))
    world.variables.append(variable)
    return variable, statement


def declaration(world):
    shape, dtype = world.shape(), world.dtype()
    return [declare(world, shape, dtype, tile(world, shape, dtype, world.rng.randint(0, 2)))[1]]


def top_k(world):
    """Half of the rows are long enough for a bisection."""
    rows, k = world.rng.randint(1, 5), world.rng.choice((1, 2, 4, 5, 8, 17, 40))
    length = world.rng.randint(256, 1100) if world.chance(0.5) else max(k, world.rng.choice(world.sizes))
    dtype, name = world.dtype(), world.name("row")
    source = Statement(
        f"var {name}: tile<{dtype}>[{rows}, {length}] = {{}}", (tiles.load(world, (rows, length), dtype),)
    )
    outputs = [declare(world, (rows, k), kind, Expr("0", (), kind, (), 0), 30, 0) for kind in (dtype, "i32")]
    (values, _), (columns, _) = outputs
    call = f"topk({values.name}, {columns.name}, {name})\n{columns.name} = {columns.name} % 31"
    return [source, *(statement for _, statement in outputs), Statement(call)]


def bind(world, value):
    """A `let`: a view if the value is a name or a slice."""
    variable = Variable(world.name("v"), value.dtype, value.shape, value.bound, mutable=False)
    world.variables.append(variable)
    # A conversion that changes nothing leaves a view, so with wider types it would mean something else.
    copying = " * 1" if value.form == f"{value.dtype}({{}})" else ""
    return variable, Statement(f"let {variable.name} = {{}}{copying}", (value,))


def binding(world):
    return [bind(world, tile(world, world.shape(), world.dtype(), world.rng.randint(0, 2)))[1]]


def assignment(world):
    target = some_tile(world)
    dtype = target.dtype if world.chance(0.8) else world.dtype()
    return [Statement(f"{target.name} = {{}}", (tile(world, target.shape, dtype, 2, target.base),))]


def exchange(world):
    """Assigns two tiles at once, each from values that may include the other."""
    targets = some_tile(world), some_tile(world)
    values = tuple(tile(world, target.shape, target.dtype, 1, target.base) for target in targets)
    return [Statement(f"({targets[0].name}, {targets[1].name}) = ({{}}, {{}})", values)]


def accumulate(world, target, value):
    """Adds `value` to the target on every iteration, or assigns it where the target has no room for that."""
    room = target.spare // (2 * world.iterations)
    if room < 2:
        return Statement(f"{target.name} = {{}}", (fit(world, value, target.base),))
    value = fit(world, value, room)
    target.spare -= value.bound * world.iterations
    if world.chance(0.2):
        sign = tile(world, (target.shape[0], 1), target.dtype, 1, bound=1)
        return Statement(f"{target.name} = {target.name} * {{}} + {{}}", (sign, value))
    forms = {"@ += {}": 6, "@ -= {}": 1, "@ = @ + {}": 1, "@ = {} + @": 1}
    return Statement(world.pick(forms).replace("@", target.name), (value,))


def accumulation(world):
    target = some_tile(world)
    return [accumulate(world, target, tile(world, target.shape, target.dtype, 2))]


def partial_assignment(world):
    target = some_tile(world)
    if world.chance(0.25):
        at = [scalars.position(world, size) for size in target.shape]
        return [Statement(f"{target.name}[{{}}, {{}}] = {{}}", (*at, scalars.small_integer(world, target.base)))]
    shape = tuple(
        world.rng.choice((1, size, size, (size + 1) // 2, world.rng.randint(1, size))) for size in target.shape
    )
    subscripts, starts = tiles.inner_window(world, shape, target.shape)
    value = tile(world, shape, target.dtype, 1, target.base)
    return [Statement(f"{target.name}{subscripts} = {{}}", (*starts, value))]


def store(world):
    """Writes where a later statement, or the next iteration, may read."""
    slab = world.slab()
    if world.chance(0.15):
        at = [scalars.position(world, size) for size in slab.shape[2:]]
        return [Statement(f"{slab.name}[{OWN}, {{}}, {{}}] = {{}}", (*at, scalars.small_integer(world, STORED_BOUND)))]
    shape = some_tile(world).shape if world.chance(0.6) else world.shape()
    subscripts, starts = tiles.window(world, shape, f"{OWN}, ")
    value = tile(world, shape, world.dtype(), 1, STORED_BOUND)
    return [Statement(f"{slab.name}{subscripts} = {{}}", (*starts, value))]


def atomic_update(world):
    """All CTAs update one tensor, with few enough small numbers that any order gives the same."""
    shape, dtype = world.shape(), world.rng.choice(("f32", "f64", "i32", "i64", "f16", "bf16"))
    kind = world.rng.choice(("add", "max", "min"))
    tensor = world.tensor("Out", dtype, [world.ragged(2 * size) for size in shape], 3)
    subscripts, starts = tiles.window(world, shape, "")
    value = tile(world, shape, world.dtype(), 1, 4 if kind == "add" else STORED_BOUND)
    return [Statement(f"atomic_{kind}({tensor.name}{subscripts}, {{}})", (*starts, value))]


def output(world, variable):
    """Stores a variable to this CTA's tile of a new tensor, whose last tiles may be cut."""
    (rows, columns), (x, y) = variable.shape, ("x", "y") if world.chance(0.7) else ("y", "x")
    blocks = dict(zip("xy", world.grid, strict=True))
    dtype = world.dtype() if world.chance(0.3) else variable.dtype
    dtype = variable.dtype if variable.bound > EXACT[dtype] and not tiles.is_float(dtype) else dtype
    tensor = world.tensor("Out", dtype, (world.ragged(rows * blocks[x]), world.ragged(columns * blocks[y])), 3)
    subscripts = f"[ctx.block.{x} * {rows} :+ {rows}, ctx.block.{y} * {columns} :+ {columns}]"
    return Statement(f"{tensor.name}{subscripts} = {{}}", (named(variable),))


def scalar_update(world):
    known = [variable for variable in world.variables if not variable.shape]
    value = scalars.small_integer(world, 40)
    if known and world.chance(0.7):
        name = world.rng.choice(known).name
        return [Statement(f"{name} = ({name} + {{}}) % 41", (value,))]
    world.variables.append(Variable(world.name("n"), "index", (), 40))
    return [Statement(f"var {world.variables[-1].name} = s0 % 2 + {{}} / 2", (value,))]


def early_exit(world):
    word = world.pick({"break": 3 * world.in_loop, "continue": 3 * world.in_loop, "return": 0.5})
    return [Statement("if {}", (scalars.condition(world),), ((Statement(word),),))]


def branch(world, nesting):
    condition, blocks = scalars.condition(world), []
    for _ in range(world.rng.randint(1, 2)):
        with scope(world):
            blocks.append(inner_block(world, nesting))
    return [Statement("if {}", (condition,), tuple(blocks))]


def loop_head(world, step):
    """A loop's first line, with its parts, its counter, its most iterations, and the line that advances a `while`."""
    iterations = world.rng.randint(2, min(5, MOST_ITERATIONS // world.iterations))
    counter = Counter(world.name("i"), step, iterations * step)
    cut = world.rng.randrange(step)
    end = world.pick({"constant": 2, "argument": 3, "varying": 1.5})
    if end == "argument":
        name = world.name("end")
        world.scalars[name] = iterations * step - cut
        limit = Expr(name, (), "limit", (), counter.bound)
    elif end == "varying":
        limit = Expr(f"(1 + {{}} % {iterations}) * {step}", (scalars.integer(world),), "limit", (), counter.bound)
    else:
        limit = Expr(str(iterations * step - cut), (), "limit", (), counter.bound)

    i = counter.name
    if world.chance(0.12):
        form = f"var {i} = -{step}\nwhile {i} + {step} < min({{}}, {counter.bound})"
        return form, (limit,), counter, iterations, f"{i} += {step}"
    if world.chance(0.15):
        last = Expr(f"({{}} - 1) / {step} * {step}", (limit,), "limit", (), counter.bound)
        return f"for {i} in range(min({{}}, {counter.bound}), -1, -{step})", (last,), counter, iterations, ""
    if end == "constant" and iterations < 4 and world.chance(0.4):
        return f"for<const> {i} in range(0, {limit}, {step})", (), counter, iterations, ""
    unroll = f"<unroll {world.rng.choice((2, 3))}>" if world.chance(0.1) else ""
    return (
        f"for{unroll} {i} in range({world.rng.choice((0, 0, 0, step))}, {{}}, {step})",
        (limit,),
        counter,
        iterations,
        "",
    )


def loop(world, nesting):
    form, parts, counter, iterations, advance = loop_head(world, world.rng.choice((1, 1, *world.sizes)))
    with scope(world, counter, iterations):
        return [Statement(form, parts, (inner_block(world, nesting),), advance)]


def product_loop(world, nesting):
    """The loop that real kernels have: a sum of products along k, or two chained products as in attention."""
    rows, columns, inner = world.sizes if world.friendly else world.rng.sample(world.sizes, 3)
    dtype = tiles.operand_type(world, world.dtype())
    total = {"i8": "i32", "f64": "f64"}.get(dtype, "f32")
    start = tile(world, (rows, columns), total, 0) if world.chance(0.25) else Expr("0", (), total, (), 0)
    acc, first = declare(world, (rows, columns), total, start, spare=EXACT[total] // 2)
    before = [first]
    query = None
    if world.chance(0.4):
        shape = (rows, columns)
        query, statement = declare(world, shape, dtype, tiles.load(world, shape, dtype), spare=0)
        before.append(statement)

    form, parts, counter, iterations, advance = loop_head(world, inner)

    def streamed(axis):
        """Makes operands that move along with the counter."""

        def make(shape):
            if world.chance(0.15):
                return tile(world, shape, dtype, 1)
            along = shape.index(inner) if shape[0] != shape[1] else axis
            sizes = [size * (iterations if i == along else 2) for i, size in enumerate(shape)]
            tensor = world.tensor("In", dtype, [world.ragged(size) for size in sizes], 3)
            starts = [scalars.index(f"ctx.block.{world.rng.choice('xy')} * {size}", 2 * size) for size in shape]
            starts[along] = scalars.index(counter.name, counter.bound)
            form = f"{tensor.name}[{{}} :+ {shape[0]}, {{}} :+ {shape[1]}]"
            return Expr(form, tuple(starts), dtype, shape, tensor.bound)

        return make

    with scope(world, counter, iterations):
        body, left = [], streamed(1)
        if query:
            keys = fit(world, streamed(0)((inner, columns)), 30)
            scores = Expr("dot_t({}, {})", (named(query), keys), total, (rows, inner), 30 * keys.bound * columns)
            scores, statement = bind(world, scores)
            body.append(statement)

            def left(shape):
                weights = named(scores)
                if world.chance(0.6):
                    weights = tiles.like(weights, "({0} - rowmax({0}))", 2 * weights.bound, weights)
                weights = tiles.convert(world, fit(world, weights, 30), dtype)
                return weights if shape == weights.shape else Expr("transpose({})", (weights,), dtype, shape, 30)

        body.append(accumulate(world, acc, tiles.multiply(world, left, streamed(0), acc.shape, inner, dtype)))
        if world.chance(0.35):
            body += inner_block(world, min(nesting, 1))
    return [*before, Statement(form, parts, (tuple(body),), advance)]
