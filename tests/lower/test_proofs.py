"""What is proved goes onto the ops, and nothing else does."""

import pytest
from support.passes import after

from phobos.lower.proofs import record_proofs

COPY = """
    func.func @test(%X: global f32[8, 8], %Y: global f32[8, 8]) {
      %x = tile.load %X[i32(0), i32(0)] : f32[8, 8]
      %y = tile.load %Y[i32(0), i32(0)] : f32[8, 8]
      %sum = tile.elementwise add %x, %y : f32[8, 8]
      tile.store %Y[i32(0), i32(0)], %sum
    }"""


def test_every_slice_gets_its_access_and_only_an_unwritten_tensor_is_read_only():
    ir = after(record_proofs, COPY).has("tile.load %X[..pgpu.read_only")
    assert (ir.count("pgpu.access = "), ir.count("pgpu.read_only")) == (3, 1)


def test_a_tensor_that_overlaps_a_written_one_is_not_read_only():
    after(record_proofs, COPY, overlaps=frozenset({("X", "Y")})).lacks("pgpu.read_only")


@pytest.mark.parametrize(
    ("end", "step", "is_proved"),
    [("%end", 1, True), ("%end", 2, False), ("i32(2147483640)", 8, True), ("i32(2147483641)", 8, False)],
)
def test_a_counter_cannot_wrap_if_its_last_step_stays_in_its_type(end, step, is_proved):
    text = f"""
        func.func @test(%end: i32) {{
          scf.for %i = i32(0) to {end} step i32({step}) : i32 {{
            scf.yield
          }}
        }}"""
    assert after(record_proofs, text).count("pgpu.no_wrap") == is_proved
