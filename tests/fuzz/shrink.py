"""Cuts a failing program down, one edit at a time, for as long as it fails in the same way.

No edit raises a bound or widens what a CTA touches, so what is left is still exact and free of races.
An edit that leaves a name undeclared is simply refused by `cpu`.
"""

import time
from dataclasses import replace

from fuzz.program import EXACT, Expr, Tensor

PLAIN = tuple(Tensor(f"Plain_{dtype}", dtype, (128, 128), 1) for dtype in EXACT)


def shrink(program, still_fails, seconds):
    deadline = time.monotonic() + seconds
    program = replace(program, tensors=program.tensors + PLAIN)
    progress = True
    while progress:
        progress = False
        for edits in (fewer_statements, simpler_expressions, plainer_settings):
            position = 0  # an edit that works brings the next one to the same position
            while position < len(candidates := list(edits(program))):
                if time.monotonic() > deadline:
                    return program
                if still_fails(candidates[position]):
                    program, progress = candidates[position], True
                else:
                    position += 1
    return program


def swapped(items, position, *replacements):
    return (*items[:position], *replacements, *items[position + 1 :])


def edited_blocks(block, edit):
    """The block with one statement, at any depth, replaced by each sequence that `edit` gives. The last come first."""
    for position, statement in reversed(list(enumerate(block))):
        for replacement in edit(statement):
            yield swapped(block, position, *replacement)
        for which, inner in enumerate(statement.blocks):
            for edited in edited_blocks(inner, edit):
                yield swapped(block, position, replace(statement, blocks=swapped(statement.blocks, which, edited)))


def fewer_statements(program):
    for body in edited_blocks(program.body, lambda statement: [(), *statement.blocks]):
        yield replace(program, body=body)


def descendants(value):
    for part in value.parts:
        yield part
        yield from descendants(part)


def simpler(value):
    if value.dtype == "index" and value.form != "0":
        yield Expr("0", (), "index", (), 0)
    if value.dtype in EXACT and value.shape and value.bound and not value.form.startswith("Plain"):
        rows, columns = value.shape
        yield Expr(f"Plain_{value.dtype}[0 :+ {rows}, 0 :+ {columns}]", (), value.dtype, value.shape, 1)
    if value.dtype in (*EXACT, "index"):
        for part in descendants(value):
            if (part.dtype, part.shape) == (value.dtype, value.shape) and part.bound <= value.bound:
                yield part
    yield from with_a_simpler_part(value)


def with_a_simpler_part(node):
    for position, part in enumerate(node.parts):
        for replacement in simpler(part):
            yield replace(node, parts=swapped(node.parts, position, replacement))


def simpler_expressions(program):
    for body in edited_blocks(program.body, lambda statement: ((new,) for new in with_a_simpler_part(statement))):
        yield replace(program, body=body)


def plainer_settings(program):
    if program.grid != (1, 1) and program.family == "tame":
        yield replace(program, grid=(1, 1))
    for position in range(len(program.attributes)):
        yield replace(program, attributes=swapped(program.attributes, position))
    for threads in (32, 128):
        if threads < program.threads:
            yield replace(program, threads=threads)
    used = {tensor.name for tensor in program.case().tensors}
    for position, tensor in enumerate(program.tensors):
        if tensor.name in used and tensor.placement != "dense":
            yield replace(program, tensors=swapped(program.tensors, position, replace(tensor, placement="dense")))
