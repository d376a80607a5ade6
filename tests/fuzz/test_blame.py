"""`cpu` runs the tile IR after any transform, and so the fuzzer can name the pass at fault."""

import functools

import pytest
from fuzz import families
from fuzz.blame import blame
from fuzz.compare import compare
from fuzz.program import Case, Tensor

from phobos import compiler
from phobos.ir.builder import integer
from phobos.ir.editing import find
from phobos.ir.gpu.clusters import AllGatherOp
from phobos.ir.tile import ops

HOPPER = "sim:sm_90a"


def product(b_type, step, b_shape=(64, 64), before="", after=""):
    source = f"""@tensorcore(f16) @launch(128)
    kernel test(A: tensor<f16>[M, K], B: tensor<{b_type}>{list(b_shape)}, C: tensor<f32>[M, 64]) {{
      let m = ctx.block.x * 64
      var acc: tile<f32>[64, 64] = 0.0
      {before}
      for k in range(0, K, 32) {{
        let a = A[m :+ 64, k :+ 32]
        {step}
      }}
      {after}
      C[m :+ 64, :] = acc
    }}"""
    shapes = ("A", "f16", (128, 64)), ("B", b_type, b_shape), ("C", "f32", (128, 64))
    return Case(source, tuple(Tensor(name, dtype, shape, 2) for name, dtype, shape in shapes), (), (2,))


PLAIN = "acc += dot(a, B[k :+ 32, :])"
SUBTRACTED = product("f16", "acc -= dot(a, B[k :+ 32, :])")
BUILT = {
    "negate": SUBTRACTED,
    "tile.insert_slice": product("f16", PLAIN, after="acc[:, 0 :+ 32] = acc[:, 32 :+ 32] * 2.0"),
    "leader": product("f16", "acc += dot(a, reshape(B[k / 8 :+ 4, :, :], 32, 64))", (8, 8, 64)),
    "@test__B_to_f16": product("f32", "acc += dot(a, f16(B[k :+ 32, :]))"),
}


@pytest.mark.parametrize("sign", BUILT)
def test_cpu_runs_what_the_transforms_build(sign, monkeypatch, capsys):
    monkeypatch.setenv("PHOBOS_PRINT_PHASES", "1")
    assert compare(BUILT[sign], HOPPER) is None
    assert sign in capsys.readouterr().err
    assert blame(BUILT[sign], HOPPER) is None


@pytest.mark.parametrize("family", ["attention", "factors", "persistent", "tame"])
def test_no_pass_is_blamed_for_a_right_program(family):
    assert blame(families.generate(1, (family,)).case(), HOPPER) is None


def plant(monkeypatch, name, spoil, kind=ops.DotOp):
    """Has the transform of this name also spoil each op of a kind."""
    right = next(transform for transform in compiler.TRANSFORMS if transform.__name__ == name)

    @functools.wraps(right)
    def faulty(job):
        right(job)
        for op in find(job.kernel.func, kind):
            spoil(op)

    monkeypatch.setattr(compiler, "TRANSFORMS", [faulty if one is right else one for one in compiler.TRANSFORMS])


def test_a_transform_that_loses_a_sign_is_named(monkeypatch):
    plant(monkeypatch, "take_out_factors", lambda dot: dot.attributes.pop("negate", None))
    assert blame(SUBTRACTED, HOPPER).kind == "wrong on cpu after take-out-factors"


SPREAD = Case(
    """@launch(32)
    kernel test(X: tensor<i32>[M, 6300], Best: tensor<i32>[M, 1]) {
      for i in range(ctx.block.x, M, ctx.blocks.x) {
        let x = X[i, 3 :+ 6201]
        let centered = x * iota(1) - rowsum(x)
        Best[i, :] = rowargmax(centered)
        X[i, 3 :+ 6201] = centered - rowmin(centered)
      }
    }""",
    (Tensor("X", "i32", (3, 6300), 9), Tensor("Best", "i32", (3, 1), 0)),
    (),
    (2,),
)


def test_cpu_runs_a_tile_that_is_spread_over_a_cluster():
    assert blame(SPREAD, HOPPER) is None


def test_a_spreading_that_loses_a_part_is_named(monkeypatch):
    def take_the_first_twice(gather):
        gather.gathered[len(gather.sources)].replace_all_uses_with(gather.gathered[0])

    plant(monkeypatch, "spread_over_cluster", take_the_first_twice, AllGatherOp)
    assert blame(SPREAD, HOPPER).kind == "wrong on cpu after spread-over-cluster"


def test_a_transform_that_leaves_invalid_ir_is_named(monkeypatch):
    plant(monkeypatch, "swap_operands", lambda dot: dot.attributes.update(unheard_of=integer(1)))
    assert blame(SUBTRACTED, HOPPER, run_on_cpu=False).kind == "invalid IR after swap-operands"
