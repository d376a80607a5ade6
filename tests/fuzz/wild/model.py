"""Interprets a wild program's text, and gives all that its tensors may hold afterwards.

It shares only the parser with Phobos, so it judges `cpu` too. Integers are exact, and floats are intervals. It knows
the part of the language that the generators write, and takes these things from them:

- `iota` counts along a tile of the constants `R` by `C`.
- Without `@index_bits(32)`, no index wraps at 32 bits.
- A tensor whose name starts with `Seen` has each element stored once, from a name. The model checks what the device
  stored there and goes on with it, which holds all other users of that name to the same value.
- One whose name starts with `Zero` gets the largest of `x - max(x)` in each row. That is 0 unless no `x` is finite.
"""

import operator
from collections import ChainMap, Counter
from dataclasses import replace

import numpy as np
from fuzz.wild import intervals
from fuzz.wild.intervals import Floats, Truth, exactly
from support.arrays import NAMES, TYPES

from phobos.syntax import make_source, parse_program, tree

LONGEST_SLICE = 4096
EXP_ERROR, EXP_ERROR_AFTER_DOT = 1e-6, 3e-4
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
ON_INTEGERS = {"+": np.add, "-": np.subtract, "*": np.multiply, "%": np.fmod, "min": np.minimum, "max": np.maximum}
ON_INTEGERS |= {"&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor, "<<": np.left_shift}
ON_INTEGERS |= {">>": np.right_shift, "/": lambda a, b: (a - np.fmod(a, b)) // b}
ON_FLOATS = {"+": intervals.add, "-": intervals.subtract, "*": intervals.multiply}
ON_FLOATS |= {"min": intervals.minimum, "max": intervals.maximum}
STEPS = {"floor": np.floor, "ceil": np.ceil, "round": np.rint}
FIELDS = ("low", "high", "can_be_nan", "has_sign")


def allowed(case, before, after, make_model=None):
    """For each tensor, `Floats`, or an array that is masked where any value will do."""
    kernel = parse_program(make_source(case.source, "test.ph")).kernels["test"]
    precise = set()
    with np.errstate(all="ignore"):
        while True:  # a quotient or an `exp` may take its rougher form until a run finds that this would show
            model = (make_model or Model)(kernel, case, before, after, frozenset(precise))
            if model.on_show <= precise:
                return model.tensors
            precise |= model.on_show


def users_of_names(body):
    """How often each name is mentioned, apart from its declaration and from those of names that nothing needs."""

    def mentions(root):
        return Counter(node.name for node in tree.walk(root) if isinstance(node, tree.Name))

    users = mentions(body)
    declarations = [node for node in tree.walk(body) if isinstance(node, tree.Declare)]
    users.subtract(node.name.name for node in declarations)
    for node in sorted(declarations, key=lambda node: -node.span.line):
        if not users[node.name.name]:
            users.subtract(mentions(node.value))
    return users


def held(array):
    if array.dtype.kind in "biu":
        return np.ma.array(array, copy=True, mask=False)
    value = exactly(array, NAMES[array.dtype])
    return replace(value, high=value.high.copy())


def floats(value):
    return value if isinstance(value, Floats) else exactly(np.asarray(value).astype(np.float32))


def truth(holds):
    return Truth(np.asarray(holds), ~np.asarray(holds))


def common_type(a, b):
    """A scalar never widens a tile."""
    return np.result_type(*[x.dtype for x in (a, b) if x.ndim] or [a.dtype, b.dtype])


def rearranged(value, move):
    return value.rearranged(move) if isinstance(value, Floats) else move(value)


class Jump(Exception):
    """A `break` or `continue`, in a program with one CTA."""


class Model:
    def __init__(self, kernel, case, before, after, precise):
        self.after, self.precise, self.on_show = after, precise, set()
        self.index = np.int32 if "@index_bits(32)" in case.source else np.int64
        self.operand_type = next((dtype for dtype in ("f16", "bf16") if f"@tensorcore({dtype})" in case.source), None)
        self.tensors = {name: held(array) for name, array in before.items()}
        self.users = users_of_names(kernel.body)

        names, scalars = {"inf": exactly(np.inf), "blocks.x": self.index(case.grid[0])}, iter(case.scalars)
        for attribute in kernel.attributes:
            names |= {arg.name.name: self.index(arg.value.value) for arg in attribute.args if arg.name}
        for parameter in kernel.parameters:
            if parameter.type.kind == "tensor":
                sizes = zip(parameter.type.sizes, before[parameter.name].shape, strict=True)
                names |= {size.name: self.index(extent) for size, extent in sizes if isinstance(size, tree.Name)}
            else:
                number = next(scalars)
                names[parameter.name] = floats(number) if isinstance(number, float) else self.index(number)
        self.in_step(kernel.body, [ChainMap({"block.x": self.index(x)}, names) for x in range(case.grid[0])])

    def in_step(self, body, ctas):
        """All CTAs end each statement before any starts the next, as if all grid barriers were there."""
        ctas = [names.new_child() for names in ctas]
        for statement in body:
            if not isinstance(statement, tree.For):
                for names in ctas:
                    self.execute(statement, names)
                continue
            counters = [range(*(int(self.value(bound, names)) for bound in statement.bounds)) for names in ctas]
            groups = [ctas] if len(set(counters)) == 1 else [[names] for names in ctas]
            for group, counter in zip(groups, counters, strict=False):
                for number in counter:
                    counted = [names.new_child({statement.name.name: self.index(number)}) for names in group]
                    try:
                        self.in_step(statement.body, counted)
                    except Jump as jump:
                        if jump.args == ("break",):
                            break

    def execute(self, statement, names):
        match statement:
            case tree.Declare(name=tree.Name(name=name)) if not self.users[name]:
                pass
            case tree.Declare(mutable=mutable, name=tree.Name(name=name), type=declared):
                value = self.value(statement.value, names)
                if declared:
                    shape = [int(self.value(size, names)) for size in declared.sizes]
                    value = self.convert(value, declared.element.name)
                    value = rearranged(value, lambda array: np.broadcast_to(array, shape))
                is_only_for_one = self.users[name] == 1 and isinstance(value, Floats) and value.dtype == "f32"
                names[name] = value if is_only_for_one else self.named(value, is_shared=not mutable)
            case tree.Assign(target=target, op=op):
                value = self.value(statement.value, names)
                if op:
                    value = self.binary(op, self.value(target, names), value, statement)
                if isinstance(target, tree.Subscript):
                    self.store(statement, value, names)
                    return
                scope = next(scope for scope in names.maps if target.name in scope)
                old = scope[target.name]
                is_float = isinstance(old, Floats)
                value = self.convert(value, old.dtype if is_float else NAMES[old.dtype])
                if (shape := np.shape(old.low if is_float else old)) != np.shape(value.low if is_float else value):
                    value = rearranged(value, lambda array: np.broadcast_to(array, shape))
                scope[target.name] = self.named(value, is_shared=False)
            case tree.If(arms=arms, otherwise=otherwise):
                taken = (arm.body for arm in arms if self.value(arm.condition, names).can_hold)
                self.in_step(next(taken, otherwise), [names])
            case tree.Jump(kind=kind):
                raise Jump(kind)
            case tree.Evaluate(value=tree.Call(callee=tree.Name(name="atomic_add"), args=(target, addend))):
                self.execute(tree.Assign(statement.span, target, "+", addend), names)
            case _:
                raise NotImplementedError(statement.span.text)

    def named(self, value, is_shared):
        """A name rounds its value. A sum that has several users is not reordered with what any of them adds."""
        if not isinstance(value, Floats):
            return value
        value = value if value.dtype == "f32" else intervals.converted(value, value.dtype)
        terms = None if is_shared else value.terms
        return value if terms is value.terms and not value.unrounded else replace(value, unrounded=None, terms=terms)

    def shown(self, value):
        self.on_show |= value.quotients | value.exponentials
        return value

    def convert(self, value, dtype):
        if "f" in dtype:
            is_done = isinstance(value, Floats) and value.dtype == dtype == "f32"
            return value if is_done else intervals.converted(floats(value), dtype)
        if not isinstance(value, Floats):
            return value.astype(TYPES[dtype])
        limits = np.iinfo(TYPES[dtype])
        low, high = (np.nan_to_num(np.trunc(end).clip(limits.min, limits.max)) for end in (value.low, value.high))
        is_open = (low != high) | self.shown(value).can_be_nan & (low != 0)
        return np.ma.array(low.astype(TYPES[dtype]), mask=is_open) if low.ndim else low.astype(TYPES[dtype])

    def place(self, node, names):
        """The tensor, the positions that a subscript names, and which of those are inside."""
        is_flat = isinstance(node.base, tree.Call)
        tensor = self.tensors[(node.base.args[0] if is_flat else node.base).name]
        if is_flat:
            tensor = rearranged(tensor, lambda array: array.reshape(1, -1))
        shape, axes = np.shape(tensor.low if isinstance(tensor, Floats) else tensor), []
        for subscript, size in zip(node.subscripts, shape, strict=True):
            if isinstance(subscript, tree.Range):
                start = int(self.value(subscript.start, names)) if subscript.start else 0
                end = int(self.value(subscript.end, names)) if subscript.end else size
                end = start + int(self.value(subscript.length, names)) if subscript.length else end
                if end - start > LONGEST_SLICE:  # only a scalar is stored to such a one
                    start, end = max(start, 0), min(end, size)
                # Far outside is as good as just outside, and fits 64 bits.
                axes.append(np.arange(max(end - start, 0)) + max(-(2**62), min(start, 2**62)))
            else:
                axes.append(np.ravel(self.value(subscript, names)).astype(np.int64))
        positions = np.broadcast_arrays(*np.ix_(*axes))
        inside = np.logical_and.reduce([(at >= 0) & (at < size) for at, size in zip(positions, shape, strict=True)])
        return tensor, tuple(at[inside] for at in positions), inside

    def load(self, node, names):
        tensor, positions, inside = self.place(node, names)
        is_point = not any(isinstance(part, tree.Range) or "pick" in part.span.text for part in node.subscripts)

        def read(array, outside=0):
            result = np.full(inside.shape, outside, array.dtype)
            result[inside] = array[positions]
            return result.reshape(()) if is_point else result

        if isinstance(tensor, Floats):
            arrays = read(tensor.low), read(tensor.high), read(tensor.can_be_nan), read(tensor.has_sign, True)
            return Floats(*arrays, tensor.dtype)
        if tensor.dtype == bool:
            return truth(read(tensor))
        return read(tensor).astype(self.index) if is_point and tensor.dtype.kind == "i" else self.unsigned(read(tensor))

    def unsigned(self, value):
        """An unsigned scalar reads as the number that it is."""
        return value if value.ndim else value.astype(np.int64)

    def store(self, statement, value, names):
        tensor, positions, inside = self.place(statement.target, names)

        def stored(array):
            return np.broadcast_to(array, inside.shape)[inside]

        if isinstance(value, Truth):
            tensor[positions] = np.ma.array(stored(value.can_hold), mask=stored(value.can_hold & value.can_fail))
        elif isinstance(tensor, Floats):
            result = self.shown(self.convert(value, tensor.dtype))
            if statement.target.base.name.startswith("Zero"):
                is_zero = np.isfinite(result.low) & (result.low <= 0) & (result.high >= 0)
                result = intervals.select(truth(is_zero), replace(exactly(0.0), has_sign=np.False_), result)
            for name in FIELDS:
                getattr(tensor, name)[positions] = stored(getattr(result, name))
            if statement.target.base.name.startswith("Seen"):
                self.adopt(statement, positions, inside, names)
        else:
            value = self.convert(value, NAMES[tensor.dtype])
            tensor[positions] = np.ma.array(stored(np.ma.getdata(value)), mask=stored(np.ma.getmaskarray(value)))

    def adopt(self, statement, positions, inside, names):
        name = statement.value.name
        value, seen = names[name], np.zeros(inside.shape)
        seen[inside] = self.after[statement.target.base.name][positions]
        if value.low.shape == inside.shape:
            is_taken, seen = inside & value.allows(seen), exactly(seen)
            arrays = {field: np.where(is_taken, getattr(seen, field), getattr(value, field)) for field in FIELDS}
            next(scope for scope in names.maps if name in scope)[name] = replace(value, terms=None, **arrays)

    def value(self, node, names):
        match node:
            case tree.Constant(value=number):
                if isinstance(number, bool):
                    return truth(number)
                return floats(number) if isinstance(number, float) else np.int64(number).astype(self.index)
            case tree.Name(name=name) | tree.ContextField(field=name):
                return names[name]
            case tree.Subscript():
                return self.load(node, names)
            case tree.Unary(op=op):
                x = self.value(node.operand, names)
                if isinstance(x, Truth):
                    return Truth(x.can_fail, x.can_hold)
                return intervals.negate(x) if isinstance(x, Floats) else -x if op == "-" else ~x
            case tree.Binary():
                result = self.value(node.first, names)
                for step in node.steps:
                    result = self.binary(step.op, result, self.value(step.operand, names), step)
                return result
            case tree.Call(callee=tree.Name(name="bitcast"), args=(x, _)):
                return exactly(self.value(x, names).view(np.float32))
            case tree.Call(callee=tree.Name(name="exp"), args=(x,)):
                is_rough = id(node) not in self.precise and (self.users["dot"] or self.users["dot_t"])
                result = intervals.exponential(self.value(x, names), EXP_ERROR_AFTER_DOT if is_rough else EXP_ERROR)
                return replace(result, exponentials=frozenset({id(node)} if is_rough else ()))
        return self.call(node.callee.name, [self.value(arg, names) for arg in node.args], names)

    def binary(self, op, a, b, node):
        if op == "&&":
            return Truth(a.can_hold & b.can_hold, a.can_fail | b.can_fail)
        if op == "||":
            return Truth(a.can_hold | b.can_hold, a.can_fail & b.can_fail)
        if not isinstance(a, Floats) and not isinstance(b, Floats):
            if op in COMPARISONS:
                return truth(COMPARISONS[op](a, b))
            return ON_INTEGERS[op](a.astype(np.int64), b.astype(np.int64)).astype(common_type(a, b))
        a, b = floats(a), floats(b)
        if op in COMPARISONS:
            return intervals.compare(op, self.shown(a), self.shown(b))
        if op != "/":
            return ON_FLOATS[op](a, b)
        result = intervals.divide(a, b, id(node) not in self.precise or a.is_approximate or b.is_approximate)
        return result if result.is_approximate else replace(result, quotients=result.quotients | {id(node)})

    def call(self, name, args, names):
        x = args[0]
        match name:
            case "iota":
                return np.indices((int(names["R"]), int(names["C"])), np.int32, sparse=True)[int(x)]
            case "pick":
                return x
            case "min" | "max":
                return self.binary(name, *args, None)
            case "where" if any(isinstance(arg, Floats) for arg in args):
                return intervals.select(x, *map(floats, args[1:]))
            case "where":
                return np.where(x.can_hold, *args[1:]).astype(common_type(*args[1:]))
            case "abs":
                return intervals.absolute(x) if isinstance(x, Floats) else abs(x)
            case "log" | "sqrt" | "tanh":
                return intervals.approximate(name, x)
            case "floor" | "ceil" | "round":
                return intervals.stepped(STEPS[name], self.shown(x))
            case "rowsum":
                return intervals.row_sum(x) if isinstance(x, Floats) else x.sum(1, x.dtype, keepdims=True)
            case "rowmax":
                return intervals.row_max(x) if isinstance(x, Floats) else x.max(1, keepdims=True)
            case "rowargmax":
                is_sure = ((x.low == x.high) & ~x.can_be_nan | np.isnan(x.low)).all(1) & ~np.isnan(x.low).all(1)
                first = (self.shown(x).low == intervals.row_max(x).high).argmax(1)
                return np.ma.array(first, np.int32, mask=~is_sure)[:, None]
            case "dot" | "dot_t":
                a, b = (self.named(self.convert(x, self.operand_type or x.dtype), is_shared=False) for x in args)
                return intervals.dot(a, b if name == "dot" else b.rearranged(np.transpose))
            case "qdot_t":
                a, b = (values * np.repeat(scales.low, 32, 1) for values, scales in (args[:2], args[2:]))
                return intervals.dot(exactly(a), exactly(b.T))
        return self.convert(x, name)
