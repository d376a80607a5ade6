"""A generated program as a tree, which the shrinker can cut, and as a case, which can be run.

In a *tame* program every value is a whole number that its type holds exactly, so any two devices must agree to the
last bit, however they order sums or fuse operations. Each expression carries the bound that proves it.
A *wild* program has any numbers at all, and `wild/model.py` says what it may give.
"""

import re
from dataclasses import dataclass

# The largest magnitude up to which a type holds every whole number. The wide types stop early, so that
# any conversion between them is exact as well.
EXACT = {"i8": 127, "bf16": 256, "f16": 2048, "f32": 2**23, "f64": 2**23, "i32": 2**23, "i64": 2**23}
# A program's source has those that it names.
FUNCTIONS = {
    "stir": "fn stir(x, by) { let old = x; x = (old + by) % 41 }",
    "mix": "fn mix(a, b) = a ^ b",
    "link": "fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)",
    "latest": "fn latest(a, b) = where(b != 0, b, a)",
    "capped": "fn capped(a, b) = min(max(a, b), ctx.block.x)",
    "pattern": "fn pattern(row, unit) = (row * 5 + unit + phase) % 13",
}


@dataclass(frozen=True)
class Expr:
    form: str  # with {} for each part
    parts: tuple["Expr", ...]
    dtype: str  # an element type, `index` or `bool`
    shape: tuple[int, ...]  # () for a scalar
    bound: int  # on the magnitude

    def __str__(self):
        return self.form.format(*self.parts)


@dataclass(frozen=True)
class Statement:
    form: str
    parts: tuple[Expr, ...] = ()
    blocks: tuple[tuple["Statement", ...], ...] = ()  # a body, and for `if` maybe an `else`
    advance: str = ""  # the first line of a `while`, without which it would never end

    def lines(self):
        head = self.form.format(*self.parts).split("\n")
        if not self.blocks:
            return head
        lines = [*head[:-1], head[-1] + " {", *[f"  {self.advance}"] * bool(self.advance)]
        for block in self.blocks:
            lines += [f"  {line}" for statement in block for line in statement.lines()] + ["} else {"]
        return [*lines[:-1], "}"]


@dataclass(frozen=True)
class Contents:
    """A tensor starts with whole multiples of `unit`, of which a share is replaced by `specials`."""

    seed: int = 0
    unit: float = 1
    specials: tuple[float, ...] = ()
    share: float = 0.0
    pattern: str = "scattered"  # or the `leading` or `trailing` columns


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bound: int  # of its first contents
    placement: str = "dense"
    constant_shape: bool = False
    alias: str | None = None  # an earlier tensor, which is passed again
    contents: Contents = Contents()
    divisor: int = 0  # if given, the last size is declared as a formula of the first, with this divisor
    is_optional: bool = False

    def declaration(self):
        sizes = self.shape if self.constant_shape else [f"{self.name}_{axis}" for axis in range(len(self.shape))]
        if self.divisor and len(sizes) > 1:
            rest = self.shape[-1] - int((self.shape[0] - 2) / self.divisor)
            sizes = [*sizes[:-1], f"({sizes[0]} - 2) / {self.divisor} + {rest}"]
        return f"{self.name}: tensor<{self.dtype}>[{', '.join(map(str, sizes))}]{'?' * self.is_optional}"


@dataclass(frozen=True)
class Case:
    source: str
    tensors: tuple[Tensor, ...]
    scalars: tuple[int | float, ...]
    grid: tuple[int, ...]
    family: str = "tame"


@dataclass(frozen=True)
class Program:
    threads: int
    attributes: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    scalars: tuple[tuple[str, int | float], ...]
    body: tuple[Statement, ...]
    grid: tuple[int, int]
    family: str = "tame"
    header: tuple[str, ...] = ()  # attributes that the program's meaning depends on
    types: tuple[tuple[str, str], ...] = ()  # of scalars, where that is not `i32`
    second_axis: int = 1  # the axis of the launch's grid that `ctx.block.y` is written as

    def case(self):
        """Parameters that the body does not use are left out."""
        body = "".join(f"  {line}\n" for statement in self.body for line in statement.lines())
        used = set(re.findall(r"\w+", body))
        used |= {tensor.alias for tensor in self.tensors if tensor.name in used}
        tensors = tuple(tensor for tensor in self.tensors if tensor.name in used)
        scalars = {name: value for name, value in self.scalars if name in used}
        parameters = [tensor.declaration() for tensor in tensors]
        parameters += [f"{name}: {dict(self.types).get(name, 'i32')}" for name in scalars]
        attributes = " ".join([f"@launch({self.threads})", *self.header, *self.attributes])
        signature = "".join(f"\n  {parameter}," for parameter in parameters)
        functions = "".join(f"{text}\n" for name, text in FUNCTIONS.items() if name in used)
        source = f"{functions}{attributes}\nkernel test({signature}\n) {{\n{body}}}\n"
        grid = self.grid
        if self.second_axis > 1:
            source = re.sub(r"(ctx\.blocks?)\.y", rf"\1[{self.second_axis}]", source)
            grid = (grid[0], *[1] * (self.second_axis - 1), grid[1])
        return Case(source, tensors, tuple(scalars.values()), grid, self.family)
