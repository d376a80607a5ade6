"""From IR to IR, for the transforms that do one thing. Each has a case that it must leave alone."""

import pytest
from support.passes import after, through

from phobos.transforms.narrow_shuffles import narrow_shuffles
from phobos.transforms.roots import shorten_roots
from phobos.transforms.scaled_dots import fit_scaled_dots
from phobos.transforms.selections import shorten_sorts
from phobos.transforms.unrolling import unroll_scalar_loads


def on_rows(body):
    signature = "X: tensor<f32>[M, 256], I: tensor<i32>[M, 1], Y: tensor<f32>[M, 256], eps: f32"
    return f"@launch(128) kernel test({signature}) {{\n{body}\n}}"


@pytest.mark.parametrize(("part", "kept"), [("0 :+ 8", 8), ("4 :+ 8", 12), ("248 :+ 8", 256)])
def test_a_sort_keeps_only_as_much_as_is_read(part, kept):
    ir = through(shorten_sorts, on_rows(f"Y[0, 0 :+ 8] = sort<axis 1>(X[0, :])[:, {part}]"))
    ir.has(f"tile.sort .. : f32[1, {kept}]")


@pytest.mark.parametrize(
    ("argument", "roots", "flagged"),
    [("x * x + 1e-6", 1, 1), ("x * x + eps", 2, 1), ("x * x + 1e-40", 1, 0), ("x + 1e-6", 1, 0)],
)
def test_a_root_is_short_only_where_its_argument_cannot_be_subnormal(argument, roots, flagged):
    ir = through(shorten_roots, on_rows(f"for k in range(M) {{\nlet x = X[k, :]\nY[k, :] = rsqrt({argument})\n}}"))
    assert (ir.count("rsqrt"), ir.count("tile.never_subnormal")) == (roots, flagged)


@pytest.mark.parametrize(
    ("step", "is_unrolled"),
    [("total += X[I[k, 0], :]", True), ("total += X[k, :]", False), ("Y[k, :] = X[I[k, 0], :]", False)],
)
def test_a_loop_is_unrolled_if_it_only_reads_and_waits_for_a_scalar(step, is_unrolled):
    body = f"var total: tile<f32>[1, 256] = 0.0\nfor k in range(M) {{ {step} }}\nY[0, :] = total"
    assert through(unroll_scalar_loads, on_rows(body)).count("unroll = 4") == is_unrolled


@pytest.mark.parametrize(("given", "wanted", "width"), [(32, 64, 32), (64, 32, 32), (64, 64, 64)])
def test_a_shuffle_is_narrow_if_its_value_fits_or_only_its_low_half_is_read(given, wanted, width):
    ir = after(
        narrow_shuffles,
        f"""func.func @test(%X: global i{given}[32], %Y: global i{wanted}[32]) {{
          %lane = tile.context lane : i64
          %x = tile.get %X[%lane] : i{given}
          %wide = tile.elementwise convert %x : i64
          %other = tile.shuffle xor %wide, i32(1) {{width = 32}} : i64
          %y = tile.elementwise convert %other : i{wanted}
          tile.set %Y[%lane], %y {{per_thread}}
        }}""",
        index_bits=64,
    )
    ir.has(f"tile.shuffle .. : i{width}")


def scaled_product(rows):
    return f"""@dynshared @tensorcore(f16)
    kernel test(A: tensor<f16>[{rows}, K], B: tensor<f16>[K, 128],
                S: tensor<f32>[{rows}, K], C: tensor<f32>[{rows}, 128]) {{
      var acc: tile<f32>[{rows}, 128] = 0.0
      for k in range(0, K, 64) {{ acc += dot(A[:, k :+ 64], B[k :+ 64, :]) * S[:, k :+ 1] }}
      C[:, :] = acc
    }}"""


def test_a_scaled_dot_that_does_not_fit_beside_its_accumulator_is_halved():
    half = "tile.dot .. : f32[128, 128]"
    through(fit_scaled_dots, scaled_product(256)).has("scf.for .. step i64(64)", half, half, "scf.yield")


def test_with_room_for_two_its_iterations_are_paired_and_an_odd_one_goes_first():
    ir = through(fit_scaled_dots, scaled_product(128))
    ir.has("scf.if", "tile.dot", "scf.for .. step i64(128)", "tile.dot", "tile.dot", "scf.yield")


def test_without_wgmma_a_scaled_dot_stays():
    assert through(fit_scaled_dots, scaled_product(256), "sm_80").count("tile.dot") == 1
