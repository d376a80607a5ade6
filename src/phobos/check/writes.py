"""Finds the tensors that a kernel may write, whatever values its open constants take.

The checker builds only one side of an `if` on constants, so it answers for one variant. This walks the syntax tree
through both sides, and follows each tensor into the views and the functions' parameters that stand for it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from phobos.check.builtins import BUILTINS
from phobos.check.kernels import Library, library_of
from phobos.syntax import Program, tree

_WRITING = {name for name, builtin in BUILTINS.items() if builtin.writes}
_VIEWING = {name for name, builtin in BUILTINS.items() if builtin.views}
_TESTS: dict[str, Callable[[int, int], bool]] = {"==": operator.eq, "!=": operator.ne, "<": operator.lt}
_TESTS |= {"<=": operator.le, ">": operator.gt, ">=": operator.ge}


class _Tensor(NamedTuple):
    name: str


class _Function(NamedTuple):
    name: str
    in_library: bool


@dataclass(eq=False)
class _Closure:
    definition: tree.FunctionDef
    scope: _Scope


# What an expression stands for: memory of a tensor parameter, a function, a known integer, or None for all else.
_Meaning = _Tensor | _Function | _Closure | int | None
_Scope = dict[str, _Meaning]


def possibly_written(program: Program, name: str, fixed: Mapping[str, int], library: Library = "default") -> set[str]:
    """The names of the tensors that the kernel may write. `fixed` are the constants that no variant changes."""
    kernel = program.kernels[name]
    walk = _Walk(program, library_of(library), {p.name for p in kernel.parameters if p.type.kind == "tensor"})
    scope: _Scope = dict(fixed)
    scope |= {p.name: _Tensor(p.name) if p.type.kind == "tensor" else None for p in kernel.parameters}
    walk.block(kernel.body, scope, in_library=False)
    return walk.written


class _Walk:
    def __init__(self, program: Program, library: Program | None, tensors: set[str]) -> None:
        self.functions = {False: program.functions, True: library.functions if library else {}}
        self.tensors = tensors
        self.written: set[str] = set()
        self.results: dict[object, _Meaning] = {}  # of calls, so that each is walked once and recursion ends

    def write(self, target: _Meaning) -> None:
        if isinstance(target, _Tensor):
            self.written.add(target.name)

    def block(self, statements: tree.Block, outer: _Scope, in_library: bool) -> None:
        scope = dict(outer)
        for statement in statements:
            match statement:
                case tree.Declare(name=name, value=value):
                    meaning = self.meaning(value, scope, in_library) if value else None
                    is_copy = statement.mutable or (statement.type and isinstance(meaning, int))
                    scope[name.name] = None if is_copy and not isinstance(meaning, _Function | _Closure) else meaning
                case tree.Assign(target=target, value=value):
                    self.meaning(value, scope, in_library)
                    self.write(self.meaning(target, scope, in_library))
                case tree.For(name=name, bounds=bounds, body=body):
                    for bound in bounds:
                        self.meaning(bound, scope, in_library)
                    self.block(body, scope | {name.name: None}, in_library)
                case tree.While(condition=condition, body=body):
                    self.meaning(condition, scope, in_library)
                    self.block(body, scope, in_library)
                case tree.If():
                    self.branches(statement, scope, in_library)
                case tree.Evaluate(value=value):
                    self.meaning(value, scope, in_library)

    def branches(self, statement: tree.If, scope: _Scope, in_library: bool) -> None:
        for arm in statement.arms:
            condition = self.meaning(arm.condition, scope, in_library)
            if condition != 0:
                self.block(arm.body, scope, in_library)
                if isinstance(condition, int):
                    return
        self.block(statement.otherwise, scope, in_library)

    def meaning(self, node: tree.Node, scope: _Scope, in_library: bool) -> _Meaning:
        """Also notes what the calls inside the node write."""
        if isinstance(node, tree.Name):
            if node.name in scope:
                return scope[node.name]
            homes = [home for home in (in_library, True) if node.name in self.functions[home]]
            return _Function(node.name, homes[0]) if homes else None
        if isinstance(node, tree.Constant):
            return node.value if isinstance(node.value, int) else None
        if isinstance(node, tree.Lambda):
            return _Closure(node.definition, scope)
        if isinstance(node, tree.Call):
            return self.call(node, scope, in_library)
        fields = [field if isinstance(field, tuple) else (field,) for field in vars(node).values()]
        parts = [self.meaning(p, scope, in_library) for field in fields for p in field if isinstance(p, tree.Node)]
        match node, parts:
            case tree.Subscript(), [_Tensor() as tensor, *_]:
                return tensor
            case tree.Tuple() | tree.Conditional(), _:
                for part in parts:
                    if isinstance(part, _Function | _Closure):  # whichever is called later may write what it is given
                        self.written |= self.tensors
            case tree.Step(), [int(number)]:
                return number
            case tree.Unary(op="!"), [int(number)]:
                return not number
            case tree.Binary(steps=[tree.Step(op=op)]), [int(left), int(right)] if op in _TESTS:
                return _TESTS[op](left, right) if max(abs(left), abs(right)) < 2**31 else None  # or they might wrap
        return None

    def call(self, node: tree.Call, scope: _Scope, in_library: bool) -> _Meaning:
        arguments = [self.meaning(argument, scope, in_library) for argument in node.args]
        for option in node.options:
            self.meaning(option, scope, in_library)
        callee = self.meaning(node.callee, scope, in_library)
        if isinstance(callee, _Function | _Closure) and not node.options:
            return self.inline(callee, arguments, scope)
        for argument in arguments:
            if isinstance(argument, _Function | _Closure):  # `generate` and `reduce` call it
                self.inline(argument, (), scope)
        if arguments and node.callee.name in _WRITING:
            self.write(arguments[0])
        return arguments[0] if arguments and node.callee.name in _VIEWING else None

    def inline(self, function: _Function | _Closure, arguments: Sequence[_Meaning], outer: _Scope) -> _Meaning:
        if isinstance(function, _Closure):
            definition, scope, in_library = function.definition, dict(function.scope), False
        else:
            definition, in_library = self.functions[function.in_library][function.name], function.in_library
            scope = {} if in_library else dict(outer)  # a program's functions see their caller's names
        scope |= dict.fromkeys(definition.parameters) | dict(zip(definition.parameters, arguments, strict=False))
        if (key := (function, frozenset(scope.items()))) not in self.results:
            self.results[key] = None
            if isinstance(definition.body, tuple):
                self.block(definition.body, scope, in_library)
            else:
                self.results[key] = self.meaning(definition.body, scope, in_library)
        return self.results[key]
