"""Local rewrites, and the removal of what is repeated or dead."""

from support.passes import after

from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.cleanup import clean_up


def one_step(step):
    return f"""func.func @test(%X: global f32[8, 8]) {{
      %x = tile.load %X[i32(0), i32(0)] : f32[8, 8]
      %y = tile.elementwise {step} : f32[8, 8]
      tile.store %X[i32(0), i32(0)], %y
    }}"""


def test_a_factor_of_one_goes():
    after(canonicalize, one_step("mul %x, f32(1.0)")).has("%x = tile.load", "tile.store .., %x").lacks("mul")


def test_adding_zero_stays_since_it_changes_a_negative_zero():
    after(canonicalize, one_step("add %x, f32(0.0)")).has("%y = tile.elementwise add %x, f32(0.0)", "tile.store .., %y")


SUM_WITH_DOT = """func.func @test(%A: global f16[16, 16], %C: global f32[16, 16], %D: global f32[16, 16]) {
  %a = tile.load %A[i32(0), i32(0)] : f16[16, 16]
  %c = tile.load %C[i32(0), i32(0)] : f32[16, 16]
  %zero = tile.elementwise copy f32(0.0) : f32[16, 16]
  %dot = tile.dot %a, %a, %zero : f32[16, 16]
  %sum = tile.elementwise add %c, %dot : f32[16, 16]
  tile.store %C[i32(0), i32(0)], %sum
  // more
}"""


def test_what_is_added_to_a_dot_becomes_its_accumulator():
    after(canonicalize, SUM_WITH_DOT).has("%c = tile.load .. f32", "tile.dot %a, %a, %c").lacks("add")


def test_a_dot_with_a_second_user_keeps_its_accumulator():
    ir = after(canonicalize, SUM_WITH_DOT.replace("// more", "tile.store %D[i32(0), i32(0)], %dot"))
    ir.has("%zero = tile.elementwise copy f32(0.0)", "%dot = tile.dot %a, %a, %zero", "add %c, %dot")


TWO_LOADS = """func.func @test(%X: global f32[8, 8], %Y: global f32[8, 8]) {
  %first = tile.load %X[i32(0), i32(0)] : f32[8, 8]
  %dead = tile.elementwise exp %first : f32[8, 8]
  tile.store %Y[i32(0), i32(0)], %first
  %second = tile.load %X[i32(0), i32(0)] : f32[8, 8]
  tile.store %Y[i32(1), i32(0)], %second
}"""


def test_a_repeated_load_and_an_unused_value_go():
    assert after(clean_up, TWO_LOADS).lacks("exp").count("tile.load") == 1


def test_a_load_is_repeated_if_the_store_between_may_alias_it():
    assert after(clean_up, TWO_LOADS, overlaps=frozenset({("X", "Y")})).count("tile.load") == 2
