"""Tile expressions and statements that rearrange tiles: steps, flips, joins, permutations and batches."""

from dataclasses import replace

from fuzz import scalars, tiles
from fuzz.program import Expr, Statement
from fuzz.world import STORED_BOUND

STEPS = (2, 2, 2, 3, 4, -1, -1, -2, -3)


def _factor(world, size):
    """One that leaves at most 4 parts."""
    return world.rng.choice([parts for parts in (2, 3, 4) if size % parts == 0] or [1])


def _stepped(world, shape):
    """The subscripts of a masked slice with a step on one axis or both, the steps, and the starts."""
    steps = world.rng.choice([(1, 0), (0, 1), (0, 1), (1, 1)])
    steps = [world.rng.choice(STEPS) if is_stepped else 1 for is_stepped in steps]
    ends = [f" + {(size - 1) * -step}" * (step < 0) for size, step in zip(shape, steps, strict=True)]
    cuts = [f"@{end} :+ {size} : {step}" for size, step, end in zip(shape, steps, ends, strict=True)]
    starts = tuple(scalars.offset(world, size * abs(step)) for size, step in zip(shape, steps, strict=True))

    def subscripts(phase=0):
        return cuts[0].replace("@", "{0}") + ", " + cuts[1].replace("@", f"{{1}} + {phase}")

    return subscripts, steps, starts


def stepped_loads(world, shape, dtype, depth):
    """Some of a slice's phases."""
    subscripts, steps, starts = _stepped(world, shape)
    tensor = world.input(dtype, [size * abs(step) // 2 + 1 for size, step in zip(shape, steps, strict=True)])
    phases = world.rng.sample(range(-1, abs(steps[1])), world.rng.randint(1, min(3, abs(steps[1]) + 1)))
    loads = [f"{tensor.name}[{'0, ' * (len(tensor.shape) - 2)}{subscripts(phase)}]" for phase in phases]
    return Expr(f"({' - '.join(loads)})", starts, dtype, shape, tensor.bound * len(loads))


def stepped_stores(world):
    slab, shape = world.slab(), world.shape()
    subscripts, steps, starts = _stepped(world, shape)
    phases = world.rng.sample(range(abs(steps[1])), world.rng.choice((1, abs(steps[1]), abs(steps[1]))))
    values = [tiles.tile(world, shape, world.dtype(), 0, STORED_BOUND) for _ in phases]
    forms = [f"{slab.name}[{scalars.OWN}, {subscripts(phase)}] = {{2}}" for phase in phases]
    return [Statement(form, (*starts, value)) for form, value in zip(forms, values, strict=True)]


def _inner_step(world, size):
    """A subscript with a step that stays inside an axis of a tile, and its length."""
    step = world.rng.choice(STEPS)
    first = world.rng.randrange(min(size, abs(step)))
    first = first if step > 0 else size - 1 - first
    return f"{first}::{step}", len(range(size)[first::step])


def stepped_assignment(world):
    target = world.rng.choice([variable for variable in world.variables if variable.shape and variable.mutable])
    cuts = [_inner_step(world, size) if world.chance(0.6) else (":", size) for size in target.shape]
    value = tiles.tile(world, (cuts[0][1], cuts[1][1]), target.dtype, 1, target.base)
    return [Statement(f"{target.name}[{cuts[0][0]}, {cuts[1][0]}] = {{}}", (value,))]


def sliced(world, shape, dtype, depth):
    axis, step = world.rng.randrange(2), world.rng.choice((2, -2, -1))
    whole, cuts = list(shape), [":", ":"]
    whole[axis] *= abs(step)
    cuts[axis] = f"{world.rng.randrange(2) if step > 0 else ''}::{step}"
    a = tiles.tile(world, tuple(whole), dtype, min(depth, 0))
    return Expr(f"reshape({{}}, {whole[0]}, {whole[1]})[{', '.join(cuts)}]", (a,), dtype, shape, a.bound)


def flipped(world, shape, dtype, depth):
    a = tiles.tile(world, shape, dtype, depth)
    return tiles.like(a, f"flip<{world.rng.choice(('axis -2', 'axis -1', 'axis -1, axis -2'))}>({{}})", a.bound, a)


def joined(world, shape, dtype, depth):
    axis = world.rng.choice([axis for axis in (-2, -1) if shape[axis] > 1] or [-1])
    size = shape[axis]
    cut = world.rng.choice((size // 2, size // 2, size // 4, world.rng.randrange(size)))
    sizes = [(length, shape[1]) if axis == -2 else (shape[0], length) for length in (cut, size - cut) if length]
    parts = tuple(tiles.tile(world, own, dtype, depth - 1) for own in sizes)
    form = f"concat<axis {axis}>({', '.join('{}' for _ in parts)})"
    return Expr(form, parts, dtype, shape, max(part.bound for part in parts))


def permuted(world, shape, dtype, depth):
    (rows, columns), a = shape, tiles.tile(world, shape, dtype, depth)
    down, across = _factor(world, rows), _factor(world, columns)
    order = ", ".join(map(str, world.rng.sample(range(4), 4)))
    blocks = f"reshape({{}}, {down}, {rows // down}, {columns // across}, {across})"
    return tiles.like(a, f"reshape(permute({blocks}, {order}), {rows}, {columns})", a.bound, a)


def known_positions(world, shape, dtype, depth):
    a, columns = tiles.tile(world, shape, dtype, depth), shape[1]
    low = columns & -columns
    half = 1 << world.rng.randrange(low.bit_length())
    forms = [f"@ ^ {half // 2}", f"{columns - 1} - @", "@ / 2", f"@ % {half} * {columns // half} + @ / {half}"]
    forms.append(f"@ / {2 * half} * {half} + @ % {half}")
    positions = world.rng.choice(forms).replace("@", f"(arange({columns}) + zeros(i32, {shape[0]}, 1))")
    return tiles.like(a, f"take<axis 1>(reshape({{}}, {shape[0]}, {columns}), {positions})", a.bound, a)


def short_rows(world, shape, dtype, depth):
    """From a tensor of pairs or triples, read whole or by columns."""
    (rows, columns), length = shape, world.rng.choice((2, 3, 4))
    tensor = world.tensor("In", dtype, (world.ragged(2 * rows), world.ragged(2 * columns), length), 3)
    world.tensors[tensor.name] = replace(tensor, constant_shape=True)
    part = f"{tensor.name}[{{0}} :+ {rows}, {{1}} :+ {columns}, @]"
    each = " - ".join(part.replace("@", str(column)) for column in world.rng.sample(range(length), length))
    form = each if world.chance(0.5) else f"max<axis 2>({part.replace('@', ':')})"
    starts = tuple(scalars.offset(world, size) for size in shape)
    return Expr(f"reshape({form}, {rows}, {columns})", starts, dtype, shape, 3 * length)


def made(world, shape, dtype, depth):
    rows, columns = shape
    form = f"(zeros({dtype}, {rows}, 1) + {dtype}(arange({columns}) % 5) * full({dtype}({{}}), 1, {columns}))"
    return Expr(form, (scalars.small_integer(world, 3),), dtype, shape, 12)


def batched_product(world, shape, dtype, depth):
    (rows, columns), inner, operands = shape, world.rng.choice(world.sizes), tiles.operand_type(world, dtype)
    batch = _factor(world, rows)
    # With one row each, the left sides would be read as one matrix.
    left = batch if rows > batch and world.chance(0.8) else 1
    right = batch if min(inner, columns) > 1 and (left < batch or world.chance(0.7)) else 1
    if max(left, right) < batch:
        return tiles.product(world, shape, dtype, depth)
    a = tiles.fit(world, tiles.tile(world, (rows // batch * left, inner), operands, depth - 1), 30)
    name, sides = world.rng.choice([("dot", (inner, columns)), ("dot_t", (columns, inner))])
    b = tiles.fit(world, tiles.tile(world, (right * sides[0], sides[1]), operands, 0), 30)
    both = f"reshape({{}}, {left}, {rows // batch}, {inner}), reshape({{}}, {right}, {sides[0]}, {sides[1]})"
    total = {"i8": "i32", "f64": "f64"}.get(operands, "f32")
    return Expr(f"reshape({name}({both}), {rows}, {columns})", (a, b), total, shape, a.bound * b.bound * inner)


EXPRESSIONS = {stepped_loads: 0.7, sliced: 0.4, flipped: 0.5, joined: 0.5, permuted: 0.4, made: 0.1}
EXPRESSIONS |= {batched_product: 0.5, known_positions: 0.4, short_rows: 0.3}
STATEMENTS = {stepped_stores: 0.5, stepped_assignment: 0.4}
