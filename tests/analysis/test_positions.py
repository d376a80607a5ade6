"""What is known of positions: constant ones, evenly spaced ones, those that are stored to, and how to cut them."""

import pytest
from support.passes import job_of

from phobos.analysis.bounds import Bounds
from phobos.analysis.constants import known_integers
from phobos.analysis.outputs import find_outputs
from phobos.analysis.partitions import partition
from phobos.analysis.steps import interleave, progressions
from phobos.ir.editing import find
from phobos.ir.tile import ops


def job_with(body):
    signature = "X: tensor<i32>[M, 8], Y: tensor<i32>[M, 8], Z: tensor<i32>[M, 8], n: i32"
    return job_of(f"kernel test({signature}) {{\nlet r = ctx.block.x\n{body}\n}}")


@pytest.mark.parametrize(
    ("value", "known"),
    [
        ("iota(1) ^ 1", [1, 0, 3, 2, 5, 4, 7, 6]),
        ("(iota(1) - 4) / 3", [-1, -1, 0, 0, 0, 0, 0, 1]),
        ("iota(1) + n", None),
        ("8 / iota(1)", None),
        ("iota(1) * 1000000000", None),
    ],
)
def test_a_tile_is_known_unless_a_step_is_open_or_may_wrap(value, known):
    (store,) = find(job_with(f"Y[r, :] = {value}").kernel.func, ops.StoreOp)
    found = known_integers(store.tile, {})
    assert (None if found is None else found.ravel().tolist()) == known


def loads_of(first, second):
    job = job_with(f"Y[0 :+ 4, :] = X[{first}, :] + X[{second}, :]")
    return Bounds(job.kernel, job.options), find(job.kernel.func, ops.LoadOp)


def test_a_stepped_slice_is_a_progression_and_loaded_ids_are_none():
    bounds, loads = loads_of("1 : 13 : 3", "pick(Z[0, 0 :+ 4])")
    (rows,) = [found[0] for load in loads if (found := progressions(bounds, load))]
    assert (rows.first.constant, rows.step, rows.count) == (1, 3, 4)


@pytest.mark.parametrize(("rows", "never_meet"), [("1 : 9 : 2", True), ("2 : 10 : 2", False), ("1 : 13 : 3", False)])
def test_whether_stepped_slices_interleave(rows, never_meet):
    bounds, (even, other) = loads_of("0 : 8 : 2", rows)
    assert interleave(bounds, even, other, apart_from=1) == never_meet


@pytest.mark.parametrize(
    ("body", "described"),
    [
        ("Y[r, :] = X[r, :]", {"Y": 1}),
        ("Y[r, :] = 1; Z[r, :] += 1", {"Y": 1}),
        ("if n > 0 { Y[r, :] = 1 }", {"Y": 0}),
        ("atomic_add(Y[r, :], X[r, :])", {"Y": 0}),
    ],
)
def test_an_output_is_never_read_and_its_stores_are_described_if_every_cta_makes_them(body, described):
    assert {name: len(stores) for name, stores in find_outputs(job_with(body).kernel).items()} == described


def cut_along(axis, value):
    job = job_with(f"let x = X[r * 8 :+ 8, :]\nY[r * 8 :+ 8, :] = {value}")
    return partition(job, (find(job.kernel.func, ops.LoadOp)[0].result, axis), [])


@pytest.mark.parametrize(("axis", "exchanges"), [(-1, 1), (-2, 0)])
def test_only_a_reduction_along_the_cut_is_exchanged(axis, exchanges):
    assert len(cut_along(axis, "x - rowmax(x)").exchanges) == exchanges


@pytest.mark.parametrize(
    ("value", "reason"), [("cumsum<axis 1>(x)", "a `scan` needs"), ("x + transpose(x)", "transpose")]
)
def test_what_cannot_be_cut(value, reason):
    assert reason in str(cut_along(-1, value))
