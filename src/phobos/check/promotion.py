"""Keeps a subscripted tile out of its buffer wherever it is only used whole.

An accumulator that per-thread code reads afterwards is then carried by its loop like any other.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.ir.builder import Builder, constant_of
from phobos.ir.tile import ops
from phobos.ir.types import memory_of
from phobos.ir.walking import accesses_in, blocks_of


def promote(block: Block) -> None:
    for op in list(block.ops):
        for inner in blocks_of(op):
            promote(inner)
        if isinstance(op, scf.ForOp):
            for buffer in dict.fromkeys(access.root for access in accesses_in(op) if access.writes):
                op = _carry(op, buffer)
    _forward(block)


def _is_whole(op: Operation) -> bool:
    if not isinstance(op, ops.LoadOp | ops.StoreOp) or not isinstance(op.memory.owner, ops.AllocOp):
        return False
    return op.lengths == memory_of(op.memory).shape and all(constant_of(offset) == 0 for offset in op.offsets)


def _erase(op: Operation) -> None:
    op.detach()
    op.erase()


def _forward(block: Block) -> None:
    """A whole load takes the tile that was last stored, and a store that nothing read before the next one goes."""
    held: dict[SSAValue, SSAValue] = {}
    unread: dict[SSAValue, Operation] = {}
    for op in list(block.ops):
        if isinstance(op, ops.LoadOp) and _is_whole(op) and op.memory in held:
            op.result.replace_all_uses_with(held[op.memory])
            _erase(op)
        elif isinstance(op, ops.StoreOp) and _is_whole(op):
            if op.memory in unread:
                _erase(unread[op.memory])
            held[op.memory], unread[op.memory] = op.value, op
        else:
            for access in accesses_in(op):
                unread.pop(access.root, None)
                if access.writes or op.regions:  # holding a tile across a loop would cost its registers
                    held.pop(access.root, None)


def _carry(loop: scf.ForOp, buffer: SSAValue) -> scf.ForOp:
    """The loop that carries the buffer's tile, if each iteration only loads and stores all of it."""
    body = loop.body.block
    uses = [access.op for access in accesses_in(loop) if access.root is buffer]
    if loop.is_ancestor(buffer.owner) or not all(_is_whole(op) and op.parent is body for op in uses):
        return loop
    builder, shape = Builder.before(loop), [int(size) for size in memory_of(buffer).shape]
    assert isinstance(uses[0], ops.SliceOp) and body.last_op
    zero = uses[0].offsets[0].owner
    assert isinstance(zero, Operation)
    offsets = [builder.insert(zero.clone()).results[0]] * len(shape)
    first = builder.load(buffer, offsets, shape)
    now: SSAValue = body.insert_arg(first.type, len(body.args))
    for op in uses:
        if isinstance(op, ops.StoreOp):
            now = op.value
        else:
            op.results[0].replace_all_uses_with(now)
        _erase(op)
    body.last_op.operands = [*body.last_op.operands, now]
    new = builder.insert(scf.ForOp(loop.lb, loop.ub, loop.step, [*loop.iter_args, first], loop.detach_region(0)))
    new.attributes.update(loop.attributes)
    builder.store(buffer, offsets, new.results[-1])
    for old, result in zip(loop.results, new.results, strict=False):
        old.replace_all_uses_with(result)
    _erase(loop)
    return new
