"""Inline PTX, written as instructions with typed operands.

For example: run(f, "ld.shared.v2.b32", [Out("i32"), Out("i32")], At(address), guard=inside)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phobos.codegen.llvm import Function, Guard, Value
from phobos.frozen import frozen

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "ptr": "l", "float": "f", "double": "d"}


@frozen(eq=False)
class Out:
    """A result. With `first`, the instruction finds that value in its register."""

    type: str
    first: Value | None = None

    @classmethod
    def tied(cls, value: Value) -> Out:
        return cls(value.type, value)


@frozen(eq=False)
class At:
    """An address in brackets, with a tensor map's coordinates if it has any."""

    address: Value
    coordinates: Sequence[Value] = ()


Instruction = tuple[Any, ...]  # a name, then operands: a Value, Out or At, a literal, or a list of them


def run(f: Function, name: str, *operands: Any, guard: Guard = True) -> list[Value]:
    """One instruction that has effects, or involves other lanes. Gives its results."""
    return run_all(f, [(name, *operands)], guard=guard)


def compute(f: Function, name: str, type: str, *operands: Any) -> Value:
    """One instruction whose result depends on its operands alone."""
    return run_all(f, [(name, Out(type), *operands)], pure=True)[0]


def compute_block(f: Function, lines: Sequence[str], type: str, args: Sequence[Value]) -> Value:
    """Lines that compute `$0` from `$1` and so on, in a block of their own."""
    text = "\\0A\\09".join(["{", *lines, "}"])
    constraints = ",".join([f"=&{_CONSTRAINTS[type]}", *(_CONSTRAINTS[arg.type] for arg in args)])
    call = f'call {type} asm "{text}", "{constraints}"({", ".join(arg.typed for arg in args)})'
    return f.pure(type, f"{call} nounwind willreturn memory(none)")


def run_all(
    f: Function, instructions: Sequence[Instruction], guard: Guard = True, pure: bool = False, keep: Sequence[Out] = ()
) -> list[Value]:
    """Instructions that stay together. Gives the results in order of appearance, after those in `keep`.

    One with no operands may be any text, such as a declaration or a brace.
    """
    outs = dict.fromkeys(keep)
    for instruction in instructions:
        for operand in instruction[1:]:
            parts = operand if isinstance(operand, list) else [operand]
            outs.update(dict.fromkeys(part for part in parts if type(part) is Out))
    numbers = {out: f"${index}" for index, out in enumerate(outs)}
    inputs: dict[str, str] = {}

    def spell(operand: Any) -> str:
        if isinstance(operand, Out):
            return numbers[operand]
        if isinstance(operand, Value):
            return inputs.setdefault(operand.typed, f"${len(outs) + len(inputs)}")
        if isinstance(operand, list):
            return "{" + ", ".join(map(spell, operand)) + "}"
        if isinstance(operand, At):
            address = operand.address
            if operand.coordinates:
                return f"[{spell(address)}, {spell(list(operand.coordinates))}]"
            if 0 < address.offset < 2**23:
                return f"[{spell(address.base)}+{address.offset}]"
            return f"[{spell(address)}]"
        return str(operand)

    prefix = "" if guard is True else f"@{spell(f.of(guard, 'i1'))} "
    text = "\\0A\\09".join(
        name if name[-1] in "{};:" else f"{prefix}{name} {', '.join(map(spell, operands))}".rstrip() + ";"
        for name, *operands in instructions
    )
    ties = [(index, out.first.typed) for index, out in enumerate(outs) if out.first is not None]
    # A later instruction still reads the inputs, so none may share a register with a result that starts out equal.
    writes = "=&" if len(instructions) > 1 else "="
    constraints = [writes + _CONSTRAINTS[out.type] for out in outs] + [_CONSTRAINTS[arg.split()[0]] for arg in inputs]
    constraints += [str(index) for index, _ in ties] + ([] if pure else ["~{memory}"])
    types = [out.type for out in outs]
    result = _result_type(f, types)
    arguments = ", ".join([*inputs, *(typed for _, typed in ties)])
    call = f'call {result} asm {"" if pure else "sideeffect "}"{text}", "{",".join(constraints)}"({arguments})'
    if not types:
        f.do(f"{call} convergent nounwind")
        return []
    if pure:
        value = f.pure(result, f"{call} nounwind willreturn memory(none)")
    else:
        value = f.value(result, f"{call} convergent nounwind")
    return [value] if len(types) == 1 else [f.value(t, f"extractvalue {value.typed}, {i}") for i, t in enumerate(types)]


def _result_type(f: Function, types: Sequence[str]) -> str:
    if len(types) < 2:
        return types[0] if types else "void"
    struct = "{" + ", ".join(types) + "}"
    if len(set(types)) > 1:
        return struct
    # Each `extractvalue` repeats the type. Unnamed, that of a `wgmma` would be half of the module's text.
    name = f"%{types[0]}.x{len(types)}"
    f.declarations[name] = f"{name} = type {struct}"
    return name
