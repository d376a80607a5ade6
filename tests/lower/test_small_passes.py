"""From IR to IR, for the passes of the lowering that do one thing. Each has a case that it must leave alone."""

import pytest
from support.passes import Printed, job_of, through

from phobos.analysis.pressure import note_pressure
from phobos.compiler import schedule
from phobos.lower.dequant import plan_dequants
from phobos.lower.gather_indices import lay_out_gather_indices
from phobos.lower.grid_barriers import split_grid_barriers
from phobos.lower.later_ctas import expand_prefetches
from phobos.lower.pipeliner.crossing import stream_through_barriers
from phobos.lower.promoted import split_promoted
from phobos.lower.quantized import plan_quantized
from phobos.lower.rematerialization import rematerialize
from phobos.lower.sums import defer_sums
from phobos.lower.takes import stage_takes
from phobos.lower.threads import plan_threads
from phobos.lower.tile_scheduler import choose_tile_order


def on_rows(body, length=256, attributes="@launch(128)", dtype="f32"):
    tensors = ", ".join(f"{name}: tensor<{dtype}>[M, {length}]" for name in "XYZ")
    return f"{attributes} kernel test({tensors}, I: tensor<i32>[M, {length}]) {{\nlet r = ctx.block.x\n{body}\n}}"


def test_two_takes_across_warps_share_one_copy_in_shared_memory():
    ir = through(stage_takes, on_rows("let x = X[r, :]\nY[r, :] = take<axis 1>(x, I[r, :]) + take<axis 1>(x, I[0, :])"))
    ir.has("%shared = pgpu.local_alloc", "tile.take %shared", "tile.take %shared")


def test_a_take_within_a_warp_stays_in_registers():
    source = on_rows("Y[r, :] = take<axis 1>(X[r, :], I[r, :])", 32, "@launch(32)")
    through(stage_takes, source).has("tile.take").lacks("local_alloc")


@pytest.mark.parametrize(("ids", "converts"), [("I[r, 0 :+ 16] + 1", 0), ("cumsum<axis 1>(I[r, 0 :+ 16])", 1)])
def test_ids_are_computed_in_the_layout_of_their_access_unless_threads_work_together_on_them(ids, converts):
    ir = through(lay_out_gather_indices, on_rows(f"Y[r * 16 :+ 16, :] = X[pick({ids}), :]"))
    assert ir.has("%rows = tile.pick", "tile.load %rows").count("convert_layout") == converts


RUNNING_SUM = "var t: tile<f32>[8, 1] = 0.0\nfor k in range(0, M, 8) { t = STEP }\nY[r * 8 :+ 8, 0 :+ 1] = t"


def test_threads_join_a_running_sum_after_its_loop():
    ir = through(defer_sums, on_rows(RUNNING_SUM.replace("STEP", "t + rowsum(X[k :+ 8, :])")))
    ir.has("scf.for", "tile.reduce sum .. pgpu.unjoined", "scf.yield", "pgpu.join sum")


def test_a_sum_that_is_not_linear_is_joined_in_every_iteration():
    ir = through(defer_sums, on_rows(RUNNING_SUM.replace("STEP", "t * t + rowsum(X[k :+ 8, :])")))
    ir.lacks("unjoined", "pgpu.join")


@pytest.mark.parametrize(("value", "prefetches"), [("tanh(exp(x) * x + 1.0) * sqrt(x * x + 2.0) - x", 1), ("x * x", 0)])
def test_only_a_cta_that_computes_for_long_prefetches_for_a_later_one(value, prefetches):
    ir = through(expand_prefetches, on_rows(f"let x = X[r, :]\nY[r, :] = {value}", 4096))
    assert ir.count("pgpu.prefetch %X") == prefetches


def centered(length):
    return on_rows("let x = f32(X[r, :])\nY[r, :] = x - rowmax(x)", length, "@launch(512)", "f16")


def test_a_long_row_of_halves_is_widened_again_after_its_reduction():
    ir = through(rematerialize, centered(28672), "sm_80")
    ir.has("%packed = tile.load", "tile.reduce", "%again = pgpu.opaque %packed", "convert %again")
    assert ir.job.kernel.min_blocks == 2


def test_a_short_one_is_held_wide():
    through(rematerialize, centered(4096), "sm_80").lacks("opaque")


def test_only_a_load_of_what_nobody_writes_starts_inside_a_grid_barrier():
    source = on_rows("Y[r, :] = 1.0\ngrid_barrier()\nZ[r, :] = Y[0, :] * X[r, :]", 256, "@persistent @launch(128)")
    ir = through(split_grid_barriers, source)
    ir.has("%round = tile.grid_arrive", "tile.load %X", "tile.grid_wait .. %round", "tile.load %Y")


@pytest.mark.parametrize(("written", "streams"), [("Y", 1), ("X", 0)])
def test_only_what_nobody_writes_is_streamed_through_a_grid_barrier(written, streams):
    loop = "for m in range(r * 16, M, ctx.blocks.x * 16) { Z[m :+ 16, :] = Y[0, :] * X[m :+ 16, :] }"
    source = on_rows(f"{written}[r, :] = 1.0\ngrid_barrier()\n{loop}", 256, "@persistent @launch(128)")
    assert through(stream_through_barriers, source).count("crossing") == streams


PRODUCT = """@tensorcore(f16) kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f32>[M, N]) {
  let m = ctx.block.x * 128
  let n = ctx.block.y * 128
  var acc: tile<f32>[128, 128] = 0.0
  for k in range(0, K, 64) { acc += dot(A[m :+ 128, k :+ 64], B[k :+ 64, n :+ 128]) }
  C[m :+ 128, n :+ 128] = acc
}"""


def test_neighbours_along_x_multicast_the_operand_that_does_not_depend_on_x():
    ir = through(choose_tile_order, PRODUCT).has("pgpu.pipelined_load %B[..multicast")
    assert ir.job.order.persistent and ir.job.order.group == 16
    assert ir.count(", multicast}") == 1


def test_without_tma_ctas_only_form_raster_groups():
    order = through(choose_tile_order, PRODUCT, "sm_80").lacks("multicast").job.order
    assert (order.group, order.clustered, order.persistent) == (16, False, False)


@pytest.mark.parametrize(("left", "is_split"), [("f8e4m3(s)", True), ("Q[:, :]", False)])
def test_promotion_is_written_out_for_a_left_operand_in_registers(left, is_split):
    source = f"""@launch(128)
    kernel test(Q: tensor<f8e4m3>[64, 64], K: tensor<f8e4m3>[N, 64],
                V: tensor<f8e4m3>[64, N], O: tensor<f32>[64, 64]) {{
      var acc: tile<f32>[64, 64] = 0.0
      for k in range(0, N, 64) {{
        let s = dot_t(Q[:, :], K[k :+ 64, :])
        acc = acc * rowmax(s) + dot_t({left}, V[:, k :+ 64])
      }}
      O[:, :] = acc
    }}"""
    ir = through(split_promoted, source)
    if is_split:
        ir.has("tile.dot", "%part = tile.dot", "%faded = .. mul ..tile.contract", "add %faded, %part").lacks("promote")
    else:
        ir.has("%next = tile.dot .. pgpu.promote", "scf.yield %next")


@pytest.mark.parametrize(
    ("use", "words"), [("dot_t(X[:, :], f16(w))", "straight into"), ("w[0 :+ 16, 0 :+ 64]", "from shared")]
)
def test_blocks_are_decoded_from_shared_memory(use, words):
    source = f"""@launch(128) @tensorcore(f16)
    kernel test(X: tensor<f16>[16, 256], W: tensor<u8>[64, 144], Y: tensor<f32>[16, 64]) {{
      let w = dequant(Q4_K, W[:, :])
      Y[:, :] = {use}
    }}"""
    ir = through(plan_dequants, source).has("%bytes = pgpu.local_alloc", "pgpu.decode .. [%bytes]")
    assert words in ir.lacks("tile.dequant").remarks


@pytest.mark.parametrize(("ctas", "words"), [(1, "tiles take 33 of a thread's 255"), (16, "spills registers")])
def test_the_registers_that_are_held_through_a_reduction_are_counted(ctas, words):
    body = "var x = X[r, :]\nfor i in range(M) { x -= rowmax(x) }\nY[r, :] = x"
    source = on_rows(body, 4096, f"@launch(128, {ctas})")
    assert words in through(note_pressure, source, "sm_80").remarks


@pytest.mark.parametrize("ahead_of_time", [True, False])
def test_only_a_compile_ahead_of_time_is_told_of_dynamic_shared_memory(ahead_of_time):
    source = on_rows("var t: tile<f32>[64, 256] = 0.0\nt[r, :] = X[r, :]\nY[r, :] = t[I[r, 0], :]")
    job = job_of(source, "sm_80", ahead_of_time=ahead_of_time)
    job = schedule(job.kernel, job.options, job.target)  # which ends with `note_costs`
    ir = Printed(job, job.kernel)
    assert ("does not fit in 48 KB" in ir.remarks) == ahead_of_time


@pytest.mark.parametrize(("rows", "plan"), [(1, "pgpu.streaming"), (16, "pgpu.stage =")])
def test_a_scaled_dot_streams_its_weights_for_few_rows_and_else_stages_them(rows, plan):
    source = f"""@launch(128)
    kernel test(X: tensor<i8>[{rows}, 256], XS: tensor<f32>[{rows}, 8], W: tensor<i8>[32, 256], WS: tensor<f32>[8, 32],
                Y: tensor<f32>[{rows}, 32]) {{
      Y[:, :] = qmma_t(X[:, :], XS[:, :], W[:, :], WS[:, :])
    }}"""
    through(plan_quantized, source).has("tile.lines .. pgpu.line_access", f"tile.scaled_dot ..{plan}")


@pytest.mark.parametrize(("start", "width"), [("ctx.thread * 4", 4), ("ctx.thread * 2", 2), ("ctx.thread", 1)])
def test_a_run_moves_as_many_elements_at_once_as_it_is_aligned_to(start, width):
    ir = through(plan_threads, on_rows(f"Y[r, ctx.thread] = sum(X[r, {start} :+ 4])", 512))
    ir.has(f"tile.get_run ..pgpu.run_width = {width}")
    assert ("not provably aligned" in ir.remarks) == (width < 4)
