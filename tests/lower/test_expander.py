"""The expander, on plans that are made by hand."""

import pytest
from support.passes import after
from xdsl.dialects import scf

from phobos.ir.editing import find
from phobos.lower.pipeliner.expander import Plan, expand

LOOP = """
    func.func @test(%X: global f32["N", 8], %Y: global f32[8, 8], %first: i32, %end: i32) {
      %zeros = tile.elementwise copy f32(0.0) : f32[8, 8]
      %sum = scf.for %i = %first to %end step i32(8) iter_args(%acc = %zeros) -> (f32[8, 8]) : i32 {
        %x = tile.load %X[%i, i32(0)] : f32[8, 8]
        %e = tile.elementwise exp %x : f32[8, 8]
        %next = tile.elementwise add %acc, %e : f32[8, 8]
        scf.yield %next : f32[8, 8]
      }
      tile.store %Y[i32(0), i32(0)], %sum
    }"""
LOAD, EXP, ADD = range(3)


def expanded(moved, stage, order=(LOAD, EXP, ADD), **settings):
    def run(job):
        (loop,) = find(job.kernel.func, scf.ForOp)
        body = list(loop.body.block.ops)
        expand(Plan(loop, [body[place] for place in order], [body[place] for place in moved], stage, **settings))

    return after(run, LOOP)


def test_an_op_that_runs_ahead_starts_before_the_loop_and_stays_inside_its_range():
    ir = expanded([LOAD], 1, may_wrap=False)
    ir.has(
        "%any = tile.elementwise lt %first, %end",
        "%x0 = scf.if %any",
        "tile.load %X[%first, ..]",
        "scf.for %i = %first to %end .. iter_args(%acc = .., %x = %x0)",
        "%later = tile.elementwise add %i, i32(8)",
        "%exists = tile.elementwise lt %later, %end",
        "%at = tile.elementwise select %exists, %later, %i",
        "%y = tile.load %X[%at, ..]",
        "tile.elementwise exp %x",
        "scf.yield .., %y",
    )
    assert (ir.count("tile.load"), ir.count("elementwise exp")) == (2, 1)


def test_a_counter_that_may_wrap_is_seen_to_have_done_so():
    expanded([LOAD], 1, may_wrap=True).has(
        "%later = tile.elementwise add %i, i32(8)",
        "%rose = tile.elementwise gt %later, %i",
        "%exists = tile.elementwise and .., %rose",
        "select %exists, %later, %i",
    )


def test_only_what_leaves_a_stage_is_carried():
    expanded([LOAD, EXP], 1, order=(ADD, LOAD, EXP)).has(
        "iter_args(%acc = %zeros, %e = %e0) ->",
        "%next = tile.elementwise add %acc, %e",
        "%x = tile.load",
        "%later = tile.elementwise exp %x",
        "scf.yield %next, %later :",
    )


def test_an_op_that_runs_behind_is_left_out_of_the_first_iteration_and_follows_the_last():
    ir = expanded([ADD], -1, order=(LOAD, ADD, EXP))
    ir.has(
        "%any = tile.elementwise lt %first, %end",
        "%sum = scf.if %any",
        "%x0 = tile.load %X[%first, ..]",
        "%e0 = tile.elementwise exp %x0",
        "%accn, %en = scf.for %i = .. iter_args(%acc = %zeros, %e = %e0)",
        "%x = tile.load %X[%i, ..]",
        "%next = tile.elementwise add %acc, %e",
        "%later = tile.elementwise exp %x",
        "scf.yield %next, %later",
        "pgpu.peeled",
        "%last = tile.elementwise add %accn, %en",
        "scf.yield %last",
        "} else {",
        "scf.yield %zeros",
        "tile.store %Y[..], %sum",
    )
    assert ir.count("elementwise add") == 2


def test_an_op_that_runs_behind_gets_the_counter_of_its_own_iteration():
    expanded([LOAD, EXP, ADD], -1).has(
        "%accn, %last = scf.for %i = %first .. iter_args(%acc = %zeros, %before = %first)",
        "tile.load %X[%before, ..]",
        "scf.yield .., %i",
        "tile.load %X[%last, ..]",
    )


@pytest.mark.parametrize(("moved", "stage"), [([EXP], 1), ([EXP], -1), ([LOAD], 2)])
def test_a_value_goes_only_to_its_own_stage_or_the_next(moved, stage):
    with pytest.raises(AssertionError, match="stage"):
        expanded(moved, stage)
