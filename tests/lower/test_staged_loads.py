"""The loads that the pipeliner takes in another form than they are written in."""

from support.passes import after, up_to

from phobos.lower.pipeliner.batches import batch_loads
from phobos.lower.pipeliner.operands import pipeline


def product(right, w="i32"):
    return f"""@launch(128)
    kernel test(X: tensor<f16>[16, K], W: tensor<{w}>[N, WORDS], Table: tensor<i32>[P], Y: tensor<f32>[16, 64]) {{
      let i: tile<i32>[1, 64] = iota(1)
      var acc: tile<f32>[16, 64] = 0.0
      for k in range(0, K, 64) {{ acc += dot_t(X[:, k :+ 64], {right}) }}
      Y[:, :] = acc
    }}"""


def recurrence(row):
    return f"""@launch(64)
    kernel test(X: tensor<f32>[T, 64], Y: tensor<f32>[1, 64]) {{
      var h: tile<f32>[1, 64] = 0.0
      for t in range(T) {{ h = h * 0.5 + X[{row}, :] }}
      Y[:, :] = h
    }}"""


def test_packed_words_share_the_stage_of_the_other_operand():
    ir = after(up_to(pipeline), product("f16(unpack(W[0 :+ 64, k / 8 :+ 8], u4))"))
    ir.has(
        "%s = pgpu.consumer_wait %p",
        "%w = pgpu.pipelined_load %W[..], %p, %s",
        "pgpu.local_load %w",
        "pgpu.pipelined_load %X[..], %p, %s",
        "tile.dot",
        "pgpu.consumer_release %p, %s",
    ).lacks("local_alloc")


def test_a_load_that_is_wider_than_its_operand_is_not_staged():
    after(up_to(pipeline), product("f16(W[0 :+ 64, k :+ 64])", "f32")).has("tile.load %W")


def test_only_ids_that_come_in_runs_are_pages():
    paged = after(up_to(pipeline), product("W[pick(Table[pick(i / 32)] * 32 + i % 32), k :+ 64]", "f16"))
    paged.has("pgpu.pipelined_load ..#pgpu.pages<rows = 32, axis = 0>").lacks("gathered")
    after(up_to(pipeline), product("W[pick(Table[0 :+ 64]), k :+ 64]", "f16")).has("gathered").lacks("pages")


def test_short_iterations_share_a_stage():
    after(up_to(batch_loads), recurrence("t")).has(
        "scf.for %first = .. step i32(32)",
        "%batch = pgpu.pipelined_load %X[%first, ..f32[32, 64]",
        "scf.for .. = %first to",
        "%row = pgpu.subview %batch",
        "pgpu.local_load %row",
    )


def test_slices_that_lie_apart_are_not_batched():
    after(up_to(batch_loads), recurrence("2 * t")).lacks("pgpu.")
