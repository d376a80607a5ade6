"""The passes that change where a tile or a tensor lives."""

from support.passes import after, job_of

from phobos.options import TensorClass
from phobos.transforms.assumptions import trim_assumptions
from phobos.transforms.joins import join_rows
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
