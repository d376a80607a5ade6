"""Runs blocks, branches and loops. A CTA is a generator, which yields wherever it may be waiting for another."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation

from phobos.frozen import frozen
from phobos.ir.tile import flags
from phobos.reference.cta import ACTIONS, Action, Cta, action
from phobos.reference.fill import watched
from phobos.reference.numbers import Array


@frozen
class Wait:
    op: Operation
    is_stuck: bool  # nothing will change until another CTA acts


Running = Generator[Wait, None, list[Array]]


def prepare(block: Block) -> Callable[[Cta, Sequence[Any]], Running]:
    """The block as a function from its arguments to the operands of its last op."""
    *body, end = block.ops
    actions = [watched(op, ACTIONS[type(op)](op)) for op in body]
    steps = [
        (run, tuple(op.operands), op.results, inspect.isgeneratorfunction(run))
        for op, run in zip(body, actions, strict=True)
    ]
    args, given = block.args, tuple(end.operands)

    def run_block(cta: Cta, arguments: Sequence[Any]) -> Running:
        values = cta.values
        values.update(zip(args, arguments, strict=True))
        for run, operands, results, may_wait in steps:
            outcome = run(cta, *[values[operand] for operand in operands])
            if may_wait:
                outcome = yield from outcome
            if type(outcome) is list:
                values.update(zip(results, outcome, strict=True))
            elif results:
                values[results[0]] = outcome
        return [values[value] for value in given]

    return run_block


def _among(outer: Array | None, test: Array) -> Array:
    return test if outer is None else outer & test


def _merge(chosen: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [np.where(chosen, a, b) for a, b in zip(new, old, strict=True)]


@action(scf.IfOp)
def _branch(op: scf.IfOp) -> Action:
    then, otherwise = prepare(op.true_region.block), prepare(op.false_region.block)

    def run(cta: Cta, test: Array) -> Running:
        if not test.ndim:
            return (yield from (then if test else otherwise)(cta, ()))
        outer, outcomes = cta.active, []
        for side, chosen in (then, test), (otherwise, ~test):
            cta.active = _among(outer, chosen)
            if cta.active.any():
                outcomes.append((yield from side(cta, ())))
        cta.active = outer
        return _merge(test, outcomes[0], outcomes[1]) if outcomes[1:] else outcomes[0]

    return run


@action(scf.ForOp)
def _loop(op: scf.ForOp) -> Action:
    body = prepare(op.body.block)

    def run(cta: Cta, low: Array, high: Array, step: Array, *firsts: Array) -> Running:
        carried, outer, kind = list(firsts), cta.active, low.dtype
        if (step.ndim or step < 1) and (bad := cta.each(step)[cta.each((step < 1) & (low != high))]).size:
            message = f"a loop's step must be positive, and this one is {bad[0]}"
            raise cta.fault(op, message + (" (only a constant step may count down)" if bad[0] else ""))
        if not (low.ndim or high.ndim or step.ndim):
            for counter in range(low, high, max(step, 1)):
                carried = yield from body(cta, [kind.type(counter), *carried])
            return carried
        counters = np.broadcast_to(low, cta.threads).astype(np.int64)
        while (going := _among(outer, counters < high)).any():
            cta.active = going
            carried = _merge(going, (yield from body(cta, [counters.astype(kind), *carried])), carried)
            following = counters + step
            counters = np.where(going, np.where(following > counters, following, high), counters)  # unless it wraps
        cta.active = outer
        return carried

    return run


@action(scf.WhileOp)
def _while(op: scf.WhileOp) -> Action:
    before, after = prepare(op.before_region.block), prepare(op.after_region.block)
    may_wait = any(flags.SYNCHRONIZES.of(inner) for inner in op.walk())

    def run(cta: Cta, *firsts: Array) -> Running:
        carried, outer, launch = list(firsts), cta.active, cta.launch
        results: list[Array] | None = None  # once threads have begun to leave
        while True:
            changes = launch.changes
            test, *passed = yield from before(cta, carried)
            results = passed if results is None or cta.active is None else _merge(cta.active, passed, results)
            if not (_among(cta.active, test).any() if test.ndim else test):
                cta.active = outer
                return results
            if test.ndim:
                cta.active = _among(cta.active, test)
            elif cta.active is outer:
                results = None
            old, carried = carried, (yield from after(cta, passed))
            is_stuck = changes == launch.changes and all(map(np.array_equal, old, carried))
            if is_stuck or may_wait:
                yield Wait(op, is_stuck)

    return run
