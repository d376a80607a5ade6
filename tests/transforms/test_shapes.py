"""The passes for steps, batches, concatenations and known positions, each with what it must leave alone."""

import re

import pytest
from support.passes import after, up_to

from phobos.lower.early_loads import load_early
from phobos.lower.layouts import assign_layouts
from phobos.options import TensorClass
from phobos.transforms.batches import split_batches
from phobos.transforms.concats import expand_concats
from phobos.transforms.permutations import resolve_permutations
from phobos.transforms.steps import widen_steps


def through(last, body, dtype="f32"):
    tensors = f"X: tensor<{dtype}>[M, N], Y: tensor<{dtype}>[M, N], A: tensor<f16>[B, 64, K], C: tensor<f32>[B, 64, 64]"
    return after(up_to(last), f"@launch(128) kernel test({tensors}, n: i32) {{ {body} }}")


def test_phases_share_one_dense_access_and_no_tile_changes_its_layout():
    body = "let (a, b) = (X[0 :+ 8, 0 :+ 128 : 2], X[0 :+ 8, 1 :+ 128 : 2]); "
    body += "X[0 :+ 8, 0 :+ 128 : 2] = a + b; X[0 :+ 8, 1 :+ 128 : 2] = a - b"
    ir = through(assign_layouts, body, "f16").lacks("tile.pick", "convert_layout")
    assert (ir.count("tile.load"), ir.count("tile.store")) == (1, 1)


@pytest.mark.parametrize(
    "body",
    [
        "Y[0, 0 :+ 128 : 2] = 1.0",  # the positions between must stay
        "X[0, 0 :+ 128] = X[1, 0 :+ 128 : 2]",  # another CTA may be writing those
        "Y[0, 0 :+ 128] = X[0, 0 :+ 128 : 16]",  # most of each vector would be wasted
        "Y[0, 0 :+ 128 : 2] = 1.0; X[0, 0 :+ 256] = Y[0, 0 :+ 256]; Y[0, 1 :+ 128 : 2] = 2.0",
    ],
)
def test_a_step_stays_where_a_dense_access_would_do_more(body):
    through(widen_steps, body).has("tile.pick").lacks("_slice")


def test_constant_tensors_are_loaded_before_an_access_to_short_rows():
    source = """
    @launch(128)
    kernel test(P: tensor<f16>[N, 3], Q: tensor<f16>[N, 3], To: tensor<i32>[1], X: tensor<f32>[N], Y: tensor<f32>[N]) {
      Q[0 :+ 1024, :] = P[0 :+ 1024, :]
      Y[0 :+ 512] += X[To[0] + 1 :+ 512]
    }"""
    packed = TensorClass(unit_axis=1, address_multiple=2, stride_multiple=2)
    ir = after(up_to(load_early), source, tensors={"P": packed, "Q": packed})
    assert re.findall(r"tile\.(?:get|load|store) %(\w+)", ir.text) == ["To", "X", "P", "Q", "Y", "Y"]


def test_a_batch_is_cut_from_its_loads_to_its_stores():
    body = """
    var acc = zeros(f32, 2, 64, 64)
    for k in range(0, K, 32) { acc += dot_t(A[0 :+ 2, :, k :+ 32], A[2 :+ 2, :, k :+ 32]) }
    C[0 :+ 2, :, :] = acc - max<axis -1>(acc)"""
    ir = through(split_batches, body).lacks("[2, ", "concat", "_slice")
    assert (ir.count("tile.load"), ir.count("tile.dot"), ir.count("tile.store")) == (4, 2, 2)


def test_a_sum_over_the_batch_takes_the_joined_matrices():
    ir = through(split_batches, "C[0, :, :] = sum<axis 0>(dot(A[0 :+ 2, :, 0 :+ 64], A[2 :+ 2, :, 0 :+ 64]))")
    ir.has("%a = tile.dot", "%b = tile.dot", "%both = tile.concat %a, %b", "tile.reduce sum %both")


def test_short_left_sides_are_stacked_over_one_right_side():
    ir = through(split_batches, "C[0 :+ 4, 0 :+ 16, :] = dot(A[0 :+ 4, 0 :+ 16, 0 :+ 64], A[9, :, 0 :+ 64])")
    assert ir.count("tile.dot") == 1


@pytest.mark.parametrize(("width", "stores"), [(32, 2), (2, 3)])
def test_parts_are_stored_straight_to_a_tensor_unless_they_are_narrow(width, stores):
    parts = f"X[0 :+ 8, 0 :+ {width}], X[8 :+ 8, 0 :+ {width}]"
    ir = through(expand_concats, f"Y[0 :+ 8, 0 :+ {2 * width}] = concat<axis 1>({parts})")
    assert ir.count("tile.store") == stores


@pytest.mark.parametrize(
    ("positions", "takes"),
    [("i ^ 16", 0), ("i / 2 + 512", 0), ("i % 32 * 32 + i / 32", 0), ("i ^ n", 1), ("max(i - 1, 0)", 1), ("i % 4", 1)],
)
def test_positions_that_move_digits_need_no_take(positions, takes):
    body = f"let i = arange(1024); Y[0, 0 :+ 1024] = take<axis 1>(X[0, 0 :+ 1024], reshape({positions}, 1, 1024))"
    assert through(resolve_permutations, body).count("tile.take") == takes


def test_one_layout_serves_as_many_butterflies_as_it_has_bits_of_registers():
    body = """
    var x = X[0, 0 :+ 1024] + 0.0
    for stage in range(6) {
      let j = arange(1024) / (2 << stage) * (1 << stage) + arange(1024) % (1 << stage)
      x[:, :] = gather(x, j) - gather(x, j + 512)
    }
    Y[0, 0 :+ 1024] = x"""
    assert through(assign_layouts, body).lacks("tile.take", "scf.for").count("convert_layout") <= 2
