"""Where barriers go, from IR to IR."""

from support.passes import after, up_to

from phobos.lower.barriers import place_barriers

BARRIER = "pgpu.barrier"


def placed(*lines, **settings):
    """The IR before the pass has no barrier. `%S` is a buffer, which stays one since `%n` indexes it."""
    body = "\n".join(lines)
    text = f"""func.func @test(%X: global f32["M", 64], %Y: global f32["M", 64], %n: i32) {{
      %ones = tile.elementwise copy f32(1.0) : f32[32, 64]
      %S = tile.alloc : shared f32[64, 64]
      {body}
    }}"""
    return after(up_to(place_barriers), text, "sm_75", **settings)


def write(memory, row="i32(0)"):
    return f"tile.store {memory}[{row}, i32(0)], %ones"


def read(memory, row="i32(0)", to="i32(0)"):
    return f"%x = tile.load {memory}[{row}, i32(0)] : f32[32, 64]\ntile.store %Y[{to}, i32(0)], %x"


def loop(*lines):
    return "\n".join(["scf.for %i = i32(0) to i32(640) step i32(32) : i32 {", *lines, "}"])


def test_a_read_of_what_other_threads_wrote_gets_a_barrier():
    assert placed(write("%X"), read("%X", "i32(1)")).has("tile.store %X", BARRIER, "tile.load %X").count(BARRIER) == 1


def test_slices_that_are_apart_need_none():
    placed(write("%X"), read("%X", "i32(32)")).lacks(BARRIER)


def test_a_thread_that_reads_its_own_elements_needs_none():
    placed(write("%X"), read("%X")).lacks(BARRIER)


def test_tensors_conflict_only_if_they_overlap():
    lines = write("%Y", "i32(64)"), read("%X")
    placed(*lines).lacks(BARRIER)
    placed(*lines, overlaps=frozenset({("X", "Y")})).has("tile.store %Y", BARRIER, "tile.load %X")


def test_the_next_iterations_write_waits_for_this_ones_read():
    ir = placed(loop(write("%S"), read("%S", "%n", to="%i")))
    ir.has("%S = tile.alloc", "scf.for", f"{BARRIER} ..read shared", "tile.store %S", f"{BARRIER} ..wrote", "load %S")
    assert ir.count(BARRIER) == 2


def test_a_loop_that_only_reads_gets_one_barrier_in_front():
    ir = placed(
        write("%S"),
        "%sum = scf.for %i = i32(0) to %n step i32(1) iter_args(%acc = %ones) -> (f32[32, 64]) : i32 {",
        "%x = tile.load %S[%i, i32(0)] : f32[32, 64]",
        "%next = tile.elementwise add %acc, %x : f32[32, 64]",
        "scf.yield %next : f32[32, 64] }",
        "tile.store %Y[i32(0), i32(0)], %sum",
    )
    assert ir.has("tile.store", BARRIER, "scf.for").count(BARRIER) == 1


def test_a_loop_whose_slices_move_on_needs_none():
    placed(loop(write("%X", "%i"))).lacks(BARRIER)


def test_a_write_in_a_branch_is_pending_after_it():
    branch = "%is = tile.elementwise lt %n, i32(4) : i1", "scf.if %is {", write("%X"), "} else { scf.yield }"
    placed(*branch, read("%X", "i32(1)")).has("scf.if", "tile.store %X", "}", BARRIER, "tile.load %X")


def test_the_authors_own_barrier_is_enough():
    placed(write("%X"), "tile.barrier {barrier}", read("%X", "i32(1)")).has("tile.barrier").lacks(BARRIER)


def test_a_barrier_while_an_mma_runs_does_not_free_its_operand():
    source = """kernel test(X: tensor<f16>[64, K], W: tensor<f16>[K, 32], Y: tensor<f32>[64, 32]) {
      var acc: tile<f32>[64, 32] = 0.0
      for k in range(0, K, 32) {
        let p = exp(dot(X[:, k :+ 32], W[k :+ 32, :]))
        let (first, total) = (f16(p), rowsum(p))
        acc = acc * total + dot(first, W[k + 32 :+ 32, :]) + dot(f16(p * 0.5), W[k + 64 :+ 32, :])
        acc += rowmax(p)
      }
      Y[:, :] = acc
    }"""
    after(up_to(place_barriers), source).has("mma_wait {pending = 1", "pending = 0", BARRIER, "tile.reduce max")
