"""The passes that rewrite a dot, or the arithmetic around it."""

from support.passes import after, up_to

from phobos.transforms.factors import take_out_factors
from phobos.transforms.legalize_dots import legalize_dots
from phobos.transforms.narrow_operands import narrow_operands
from phobos.transforms.redundancies import remove_redundancies
from phobos.transforms.scaled_loops import join_scaled_loops
from phobos.transforms.scores import fold_scales
from phobos.transforms.swap import swap_operands
from phobos.transforms.versions import version_on_alignment


def in_loop(steps, dtype="f16", start="i32(0)"):
    """A loop in which `steps` make %next from %acc and the slices %a and %b."""
    steps = steps.replace(" | ", "\n")
    return f"""func.func @test(%A: global {dtype}[64, "K"], %B: global {dtype}["K", 64], %C: global f32[64, 64],
                               %n: i32, %alpha: f32) {{
      %zero = tile.elementwise copy f32(0.0) : f32[64, 64]
      %K = tile.extent K : i32
      %total = scf.for %k = {start} to %K step i32(64) iter_args(%acc = %zero) -> (f32[64, 64]) : i32 {{
        %a = tile.load %A[i32(0), %k] : {dtype}[64, 64]
        %b = tile.load %B[%k, i32(0)] : {dtype}[64, 64]
        {steps}
        scf.yield %next : f32[64, 64]
      }}
      tile.store %C[i32(0), i32(0)], %total
    }}"""


PLAIN = "%next = tile.dot %a, %b, %acc : f32[64, 64]"
BARE = "%dot = tile.dot %a, %b, %zero : f32[64, 64]"
SCALED = f"{BARE} | %scaled = tile.elementwise mul %dot, %alpha : f32[64, 64]"
ADDED = f"{SCALED} | %next = tile.elementwise add %acc, %scaled : f32[64, 64]"
WIDENED = """%wide_a = tile.elementwise convert %a : f32[64, 64]
  %wide_b = tile.elementwise convert %b : f32[64, 64]
  %next = tile.dot %wide_a, %wide_b, %acc : f32[64, 64]"""


def test_widened_operands_are_multiplied_as_they_are():
    ir = after(narrow_operands, in_loop(WIDENED))
    ir.has("%a = tile.load", "%b = tile.load", "tile.dot %a, %b").lacks("convert")


def test_bf16_operands_stay_wide_on_a_chip_without_such_tensor_cores():
    after(narrow_operands, in_loop(WIDENED, "bf16"), "sm_75").has("%a = tile.elementwise convert", "tile.dot %a")


def test_fp8_operands_are_widened_only_where_the_chip_needs_it():
    after(legalize_dots, in_loop(PLAIN, "f8e4m3"), "sm_80").has("%a = tile.elementwise convert .. f16", "tile.dot %a")
    after(legalize_dots, in_loop(PLAIN, "f8e4m3"), "sm_90a").lacks("convert")


def test_a_factor_is_applied_after_the_loop():
    ir = after(take_out_factors, in_loop(ADDED))
    ir.has("%sum = scf.for .. iter_args(%acc =", "%dot = tile.dot .., %acc", "scf.yield %dot", "mul %sum,")


def test_a_factor_stays_in_the_loop_if_the_bare_sum_might_overflow():
    ir = after(take_out_factors, in_loop(ADDED, "bf16"))
    ir.has("%dot = tile.dot", "%scaled = .. mul %dot,", "%next = .. add .., %scaled", "scf.yield %next")
    assert "might overflow" in ir.remarks


def test_a_dot_that_is_subtracted_is_negated():
    ir = after(take_out_factors, in_loop(f"{BARE} | %next = tile.elementwise sub %acc, %dot : f32[64, 64]"))
    ir.has("iter_args(%acc =", "%dot = tile.dot .., %acc {negate}", "scf.yield %dot")


COMPUTED = """%wide = tile.elementwise convert %b : f32[64, 64]
  %size = tile.elementwise abs %wide : f32[64, 64]
  %half = tile.elementwise convert %size : f16[64, 64]
  %next = tile.dot %a, %half, %acc : f32[64, 64]"""


def test_a_computed_right_operand_becomes_the_left_one():
    ir = after(swap_operands, in_loop(COMPUTED))
    ir.has("%b = .. convert %size", "%left = tile.transpose %b", "%dot = tile.dot %left", "tile.transpose %dot")


def test_operands_are_not_swapped_without_wgmma_or_if_both_are_loaded():
    after(swap_operands, in_loop(COMPUTED), "sm_80").lacks("transpose")
    after(swap_operands, in_loop(PLAIN)).lacks("transpose")


def test_a_loop_that_starts_at_an_unknown_offset_gets_an_aligned_version():
    ir = after(version_on_alignment, in_loop(PLAIN, start="%n"))
    ir.has("%even = .. and %n, i32(-8)", "%is = .. eq %n, %even", "scf.if %is", "= %even to", "else", "= %n to")


def test_a_loop_that_is_aligned_or_never_will_be_has_one_version():
    after(version_on_alignment, in_loop(PLAIN)).lacks("scf.if")
    after(version_on_alignment, in_loop(PLAIN, start="i32(1)")).lacks("scf.if")


def masked(limit):
    return in_loop(f"""%column = tile.iota {{axis = -1}} : i32[1, 64]
      %position = tile.elementwise add %column, %k : i32[1, 64]
      %is_inside = tile.elementwise lt %position, {limit} : bool[1, 64]
      %masked = tile.elementwise select %is_inside, %a, f16(0.0) : f16[64, 64]
      tile.barrier {{barrier}}
      %next = tile.dot %masked, %b, %acc : f32[64, 64]""")


def test_a_mask_at_the_tensors_edge_and_a_barrier_beside_a_dot_go():
    after(remove_redundancies, masked("%K")).has("%a = tile.load", "tile.dot %a").lacks("select", "barrier")


def test_a_mask_at_another_edge_becomes_a_window():
    after(remove_redundancies, masked("%n")).has(
        "%end = tile.elementwise convert ..",
        "%view = tile.window .. [i64(64), %end]",
        "%a = tile.load %view",
        "tile.dot %a",
    )


def softmax(last):
    return in_loop(f"""{SCALED}
      %top = tile.reduce max %scaled {{axis = -1}} : f32[64, 1]
      %below = tile.elementwise sub %scaled, %top : f32[64, 64]
      %p = tile.elementwise exp %below : f32[64, 64]
      {last}""")


def test_a_scale_is_folded_into_exp2_if_the_result_is_narrowed():
    last = "%half = tile.elementwise convert %p : f16[64, 64] | %next = tile.dot %half, %b, %acc : f32[64, 64]"
    ir = after(fold_scales, softmax(last))
    ir.has("%raw = scf.if", "tile.reduce max %raw", "fma %raw,", "exp2").lacks("elementwise exp ")


def test_an_exponential_whose_last_bits_are_seen_stays():
    ir = after(fold_scales, softmax("%next = tile.elementwise max %acc, %p : f32[64, 64]"))
    ir.has("elementwise exp ").lacks("exp2")


def scaled_bytes(column):
    return f"""kernel test(A: tensor<i8>[16, K], W: tensor<i8>[16, K], S: tensor<f32>[16, G], T: tensor<f32>[G, 16],
                           C: tensor<f32>[16, 16]) {{
      var acc: tile<f32>[16, 16] = 0.0
      for k in range(0, K, 32) {{
        acc += f32(dot_t(A[:, k :+ 32], W[:, k :+ 32])) * S[:, {column} :+ 1] * T[k / 32 :+ 1, :]
      }}
      C[:, :] = acc
    }}"""


def test_a_loop_of_scaled_int8_dots_becomes_one_op():
    after(up_to(join_scaled_loops), scaled_bytes("k / 32")).has("tile.scaled_dot").lacks("scf.for")


def test_a_loop_whose_scales_do_not_keep_step_stays():
    after(up_to(join_scaled_loops), scaled_bytes("k / 64")).has("scf.for", "tile.dot").lacks("scaled_dot")
