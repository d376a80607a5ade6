"""How a built-in is declared, and a call of one as its handler sees it."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, replace

from phobos.check import tiles
from phobos.check.arithmetic import Operand, constant_integer, integer_scalar
from phobos.check.context import Context
from phobos.check.values import Computed, Entity, Tile, Tuple, Value, describe, shape_text
from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.syntax import tree


@frozen
class Call:
    cx: Context
    node: tree.Call
    entities: tuple[Entity, ...]
    read: Callable[[Entity, tree.Expr], Operand]
    evaluate: Callable[[tree.Expr], Operand]  # for options
    is_statement: bool  # its value is not used
    names: tuple[str, ...] = ()  # of a method's arguments: the parameter that each is for

    def __str__(self) -> str:
        return f"`{self.node.callee.name}`"

    def __len__(self) -> int:
        return len(self.entities)

    def __getitem__(self, position: int) -> Operand:
        """An argument as a value. An element of memory is read each time."""
        return self.read(self.entities[position], self.node.args[position])

    def position(self, *names: str) -> int | None:
        """Where the argument for a method's parameter stands. The parameter may have several names."""
        found = [position for position, name in enumerate(self.names) if name in names]
        if len(found) > 1:
            raise self.cx.error(
                f"{self} is given both `{self.names[found[0]]}` and `{self.names[found[1]]}`", "keep one"
            )
        return found[0] if found else None

    def reordered(self, *positions: int) -> Call:
        """The same call of a method, for a handler that takes these of its arguments in this order."""
        node = replace(self.node, args=tuple(self.node.args[position] for position in positions))
        entities = tuple(self.entities[position] for position in positions)
        return replace(self, node=node, entities=entities, names=tuple(self.names[position] for position in positions))

    def items(self, position: int) -> list[Operand]:
        """An argument's value, or each of its values if it is a tuple."""
        entity, node = self.entities[position], self.node.args[position]
        items = entity.items if isinstance(entity, Tuple) else [entity]
        nodes = node.items if isinstance(node, tree.Tuple) else [node] * len(items)
        return [self.read(item, place) for item, place in zip(items, nodes, strict=True)]

    def integers(self, positions: Iterable[int], what: str) -> list[int]:
        """Constant arguments, which may also stand in a tuple."""
        return [constant_integer(self.cx, item, what) for position in positions for item in self.items(position)]

    def dtype(self, position: int) -> DType:
        found = self.entities[position]
        if not isinstance(found, DType):
            help = "a type is like `ph.f32` or `x.dtype`, and a shape stands in brackets of its own"
            raise self.cx.error(f"{self} takes a type, but {self.text(position)} is {describe(found)}", help)
        return found

    def text(self, position: int) -> str:
        return self.cx.text(self.node.args[position])

    def constant(self, position: int, what: str) -> int:
        return constant_integer(self.cx, self[position], what)

    def integer(self, position: int, what: str) -> Value:
        return integer_scalar(self.cx, self[position], what)

    def tile(self, position: int) -> Operand:
        operand = self[position]
        if not isinstance(operand.value, Tile):
            raise self.cx.error(f"{self} takes a tile, but {operand.described}")
        return operand

    def scalar(self, position: int) -> Operand:
        operand = self[position]
        if isinstance(operand.value, Tile):
            raise self.cx.error(f"{self} takes a scalar, but {operand.described}")
        return operand

    def matrix(self, operand: Operand, held: DType | None = None) -> tuple[Computed, int, int]:
        """A tile with its rows and columns. Axes of size 1 before the last drop away, and a vector is one row."""
        tile = tiles.compute(self.cx, operand.value, held)
        *outer, cols = tiles.own_shape(self.cx, tile)
        rows = math.prod(outer)
        if rows not in (1, *outer):
            help = "only axes of size 1 drop away; `reshape` joins others"
            raise self.cx.error(f"{self} takes a tile with 2 axes, but {operand} is {shape_text(tile.shape)}", help)
        if outer and outer[-1] != rows:
            tile = replace(tile, shape=(rows, cols), ssa=self.cx.builder.reshape(tile.ssa, (rows, cols)))
        return tile, rows, cols


@frozen(eq=False)
class Builtin:
    """A built-in's one declaration. The checker takes its arity from it, and `make stubs` its stub in `phobos.lang`.

    The signature is Python's, in the types of `lang/values.py`. A `Value` is a tile or a scalar. Three results stand
    for a tile if any `Value` is one, and else for a scalar: `Float`, `Int`, and `Number`, which is an integer if all
    are. Keyword-only parameters are options, as in `sum<over ctx.lane>(x)`.
    """

    signature: str
    doc: str
    handler: Callable[[Call], Entity | None]  # None from a statement
    _: KW_ONLY
    longest_list: int = 0  # of the arguments that a starred parameter takes. It needs at least one.
    writes: bool = False  # to the memory of its first argument
    views: bool = False  # its result is a view of that memory
    widens_index: bool = False  # it may make the module's index 64 bits wide

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @functools.cached_property
    def parameters(self) -> ast.arguments:
        (definition,) = ast.parse(f"def _({self.signature.partition('(')[2]}: ...").body
        assert isinstance(definition, ast.FunctionDef)
        return definition.args

    @property
    def least(self) -> int:
        return len(self.parameters.args) - len(self.parameters.defaults) + min(self.longest_list, 1)

    @property
    def most(self) -> int:
        return len(self.parameters.args) + self.longest_list


def by_name(*builtins: Builtin) -> dict[str, Builtin]:
    return {builtin.name: builtin for builtin in builtins}
