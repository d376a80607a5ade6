"""How wide the accesses to a slice can be, and which masks they need."""

import pytest
from support.passes import job_of

from phobos.analysis.access import access_to, are_apart
from phobos.analysis.bounds import Bounds
from phobos.ir.editing import find
from phobos.ir.tile import ops
from phobos.options import TensorClass


def loads_at(*columns, width='"N"', **options):
    loads = "\n".join(f"%x{i} = tile.load %X[i32(0), {column}] : f16[8, 16]" for i, column in enumerate(columns))
    text = f"""func.func @test(%X: global f16[8, {width}], %n: i32) {{
      %times_4 = tile.elementwise mul %n, i32(4) : i32
      %times_16 = tile.elementwise mul %n, i32(16) : i32
      {loads}
    }}"""
    job = job_of(text, **options)
    return job, Bounds(job.kernel, job.options), *find(job.kernel.func, ops.LoadOp)


@pytest.mark.parametrize(("column", "elements"), [("%times_16", 8), ("%times_4", 4), ("%n", 1), ("i32(2)", 2)])
def test_a_vector_is_as_wide_as_the_start_is_aligned(column, elements):
    assert access_to(*loads_at(column)).width.aligned == elements


def test_a_vector_is_no_wider_than_the_tensor_is_aligned():
    assert access_to(*loads_at("i32(0)", tensors={"X": TensorClass(1, 16, 4, 2)})).width.aligned == 2
    assert access_to(*loads_at("i32(0)", tensors={})).width.aligned == 1


@pytest.mark.parametrize(
    ("column", "width", "mask"),
    [
        ("i32(48)", 64, "none"),
        ("i32(49)", 64, "end"),
        ("i32(-1)", 64, "start"),
        ("%n", 64, "both"),
        ("%times_16", 64, "whole"),
        ("%times_16", 72, "unsigned"),
    ],
)
def test_only_an_edge_that_the_slice_may_cross_is_masked(column, width, mask):
    assert access_to(*loads_at(column, width=width)).masks == ("none", mask)


@pytest.mark.parametrize(
    ("column", "apart"), [("i32(16)", True), ("i32(-16)", True), ("i32(15)", False), ("%n", False)]
)
def test_whether_two_slices_are_apart(column, apart):
    _, bounds, first, second = loads_at("i32(0)", column)
    assert are_apart(bounds, first, second) == apart
