"""The passes that reshape loops."""

from support.passes import after

from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.loops import normalize_loops
from phobos.transforms.strip_mining import strip_mine
from phobos.transforms.trip_counts import find_trip_counts
from phobos.transforms.unrolling import unroll_short_loops


def copying_loop(end):
    return f"""func.func @test(%X: global f32["M", 8], %Y: global f32["M", 8]) {{
      scf.for %i = i32(0) to i32({end}) step i32(8) : i32 {{
        %x = tile.load %X[%i, i32(0)] : f32[8, 8]
        tile.store %Y[%i, i32(0)], %x
      }}
    }}"""


def test_a_loop_of_two_iterations_is_unrolled():
    ir = after(unroll_short_loops, copying_loop(16))
    ir.has("tile.load ..[i32(0), i32(0)]", "tile.store", "tile.load ..[i32(8), i32(0)]", "tile.store").lacks("scf.for")


def test_a_loop_of_five_iterations_stays():
    assert after(unroll_short_loops, copying_loop(40)).has("scf.for").count("tile.load") == 1


def counting_while(step):
    return f"""func.func @test(%X: global f32["M", 8], %n: i32) {{
      %last = scf.while (%i = i32(0)) : (i32) -> i32 {{
        %goes_on = tile.elementwise lt %i, %n : i1
        scf.condition(%goes_on) %i : i32
      }} do {{
      ^body(%j: i32):
        tile.set %X[%j, i32(0)], f32(1.0)
        %next = tile.elementwise add %j, i32({step}) : i32
        scf.yield %next : i32
      }}
    }}"""


def test_a_while_that_counts_becomes_a_for():
    after(normalize_loops, counting_while(8)).has("scf.for %i = i32(0) to %n step i32(8)", "tile.set %X[%i,")


def test_a_while_whose_counter_may_wrap_and_go_on_stays():
    after(normalize_loops, counting_while(3)).has("scf.while").lacks("scf.for")


FIXED_OPERAND = """func.func @test(%A: global f16[16, 16], %C: global f32[16, 16], %n: i32) {
  %zero = tile.elementwise copy f32(0.0) : f32[16, 16]
  scf.for %i = i32(0) to %n step i32(1) : i32 {
    %a = tile.load %A[i32(0), i32(0)] : f16[16, 16]
    %c = tile.dot %a, %a, %zero : f32[16, 16]
    tile.store %C[%i, i32(0)], %c
  }
}"""


def test_an_operand_that_never_changes_is_hoisted():
    after(normalize_loops, FIXED_OPERAND).has("%a = tile.load", "scf.for", "tile.dot %a, %a")


def test_an_operand_that_the_loop_may_write_is_not_hoisted():
    after(normalize_loops, FIXED_OPERAND, overlaps=frozenset({("A", "C")})).has("scf.for", "tile.load")


def guarded_loop(position):
    return f"""func.func @test(%X: global f32["M", 8], %Y: global f32["M", 8], %n: i32, %end: i32) {{
      scf.for %i = i32(0) to %n step i32(8) : i32 {{
        %position = tile.elementwise {position} : i32
        %is_wanted = tile.elementwise lt %position, %end : i1
        scf.if %is_wanted {{
          %x = tile.load %X[%i, i32(0)] : f32[8, 8]
          tile.store %Y[%i, i32(0)], %x
        }} else {{
          scf.yield
        }}
      }}
    }}"""


def test_a_guard_on_the_counter_becomes_the_loops_end():
    ir = after([canonicalize, find_trip_counts], guarded_loop("copy %i"))
    ir.has("%least = tile.elementwise min", "%end = tile.elementwise convert %least", "scf.for .. to %end")
    ir.lacks("scf.if")


def test_a_guard_that_may_wrap_stays():
    after([canonicalize, find_trip_counts], guarded_loop("mul %i, i32(3)")).has("scf.for .. to %n", "scf.if")


def large_copy(row):
    return f"""func.func @test(%X: global f32[512, 256]) {{
      %x = tile.load %X[i32(0), i32(0)] : f32[256, 256]
      %y = tile.elementwise exp %x : f32[256, 256]
      tile.store %X[{row}], %y
    }}"""


def test_a_tile_too_large_for_the_registers_is_strip_mined():
    ir = after(strip_mine, large_copy("i32(0), i32(0)"))
    ir.has("scf.for %i = i32(0) to i32(256) step i32(8)", "tile.load %X[%i, .. f32[8, 256]", "tile.store %X[%i,")


def test_no_strips_are_cut_where_one_would_overwrite_the_next():
    after(strip_mine, large_copy("i32(1), i32(1)")).has("tile.load .. f32[256, 256]").lacks("scf.for")
