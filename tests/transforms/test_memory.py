"""The passes that change where a tile or a tensor lives."""

from support.passes import Printed, after, job_of, up_to

from phobos.options import TensorClass
from phobos.transforms.assumptions import trim_assumptions
from phobos.transforms.joins import join_rows
from phobos.transforms.prepass_compute import compute_in_prepass
from phobos.transforms.prepass_decode import decode_in_prepass
from phobos.transforms.prepass_pack import pack_in_prepass
from phobos.transforms.promotion import promote_buffers
from phobos.transforms.workspaces import pass_workspaces


def half_of_buffer(column):
    return f"""func.func @test(%X: global f32[64, 64], %n: i32) {{
      %buffer = tile.alloc : shared f32[64, 64]
      %x = tile.load %X[i32(0), i32(0)] : f32[64, 64]
      %e = tile.elementwise exp %x : f32[64, 64]
      tile.store %buffer[i32(0), i32(0)], %e
      %half = tile.load %buffer[i32(0), {column}] : f32[64, 32]
      tile.store %X[i32(0), i32(0)], %half
    }}"""


def test_a_buffer_that_is_sliced_at_constant_places_becomes_a_value():
    ir = after(promote_buffers, half_of_buffer("i32(32)"))
    ir.has("%e = tile.elementwise exp", "%half = tile.extract_slice %e ..0, 32>", "tile.store .., %half").lacks("alloc")


def test_a_buffer_that_is_sliced_at_a_variable_place_stays():
    after(promote_buffers, half_of_buffer("%n")).has("%buffer = tile.alloc", "tile.load %buffer").lacks("extract_slice")


def reshaped_load(rows, cols):
    return f"""func.func @test(%X: global f16[4, 16, 64], %Y: global f16[{rows}, {cols}]) {{
      %x = tile.load %X[i32(0), i32(0), i32(0)] {{axes = array<i32: 0, 1, 2>}} : f16[4, 16, 64]
      %y = tile.reshape %x : f16[{rows}, {cols}]
      tile.store %Y[i32(0), i32(0)], %y
    }}"""


def test_a_reshape_that_joins_outer_axes_becomes_a_gather_of_rows():
    ir = after(join_rows, reshaped_load(64, 64))
    ir.has("%outer = tile.pick", "%both = tile.pick %outer", "tile.load %both.. f16[64, 64]").lacks("reshape")


def test_a_reshape_that_changes_the_rows_length_stays():
    after(join_rows, reshaped_load(32, 128)).has("tile.reshape").lacks("pick")


def test_ahead_of_time_only_what_an_access_uses_is_assumed():
    text = """func.func @test(%X: global f32["M", "N"], %Y: global f32["M", "N"]) {
      %x = tile.load %X[i32(0), i32(0)] : f32[8, 8]
      %y = tile.get %Y[i32(0), i32(0)] : f32
    }"""
    launched, trimmed = job_of(text).options.tensors, after(trim_assumptions, text, ahead_of_time=True).job.options
    assert trimmed.tensors == {"X": launched["X"], "Y": TensorClass(1, 4, 4)}
    assert after(trim_assumptions, text).job.options.tensors == launched


def test_a_workspace_becomes_the_last_parameter():
    source = """@persistent(4) kernel test(X: tensor<f32>[4, 64]) {
      var W: tensor<f32>[4, 64]
      W[ctx.block.x, :] = X[ctx.block.x, :]
    }"""
    after([], source).has("tile.scratch")
    after(pass_workspaces, source).has("@test(%X: global f32[4, 64], %W: global", "tile.store %W").lacks("tile.scratch")


def product(b_type, operand, more=""):
    return f"""@launch(128) kernel test(A: tensor<f16>[M, K], B: tensor<{b_type}>[N, L], C: tensor<f32>[M, N]) {{
      let m = ctx.block.x * 64
      let n = ctx.block.y * 64
      var acc: tile<f32>[64, 64] = 0.0
      for k in range(0, K, 64) {{
        acc += dot_t(A[m :+ 64, k :+ 64], {operand})
      }}
      C[m :+ 64, n :+ 64] = acc
      {more}
    }}"""


def prepass_of(ir):
    (prepass,) = ir.job.prepare
    return Printed(ir.job, prepass.kernel)


def assert_declined_if_b_is_written(run_pass, b_type, operand):
    assert not after(up_to(run_pass), product(b_type, operand, "B[0, 0] = 0")).job.prepare


def test_an_operand_is_converted_once_in_a_prepass():
    operand = "f16(B[n :+ 64, k :+ 64])"
    ir = after(up_to(pack_in_prepass), product("f32", operand))
    ir.has("@test(.., %packed: global f16", "%b = tile.load %packed", "tile.dot .., %b,").lacks("convert")
    prepass_of(ir).has("%b = tile.load .. f32[", "%half = tile.elementwise convert %b", "tile.store .., %half")
    assert_declined_if_b_is_written(pack_in_prepass, "f32", operand)


def test_a_quantized_operand_is_decoded_once_in_a_prepass():
    operand = "f16(dequant(Q8_0, B[n :+ 64, k / 32 * 34 :+ 68]))"
    ir = after(up_to(decode_in_prepass), product("u8", operand))
    ir.has("@test(.., %decoded: global f16", "%b = tile.load %decoded", "tile.dot .., %b,").lacks("dequant")
    prepass_of(ir).has("tile.load", "tile.dequant", "tile.store")
    assert_declined_if_b_is_written(decode_in_prepass, "u8", operand)


def test_an_operand_that_many_ctas_compute_is_computed_once_in_a_prepass():
    operand = "abs(B[n :+ 64, k :+ 64])"
    ir = after(up_to(compute_in_prepass), product("f16", operand))
    ir.has("@test(.., %computed: global f16", "%b = tile.load %computed", "tile.dot .., %b,")
    prepass_of(ir).has("tile.load", "%b = tile.elementwise abs", "%half = .. convert %b", "tile.store .., %half")
    assert_declined_if_b_is_written(compute_in_prepass, "f16", operand)
