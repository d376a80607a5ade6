"""`asm`: the author's own PTX."""

from typing import Annotated

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded
from support.checking import assert_refused
from support.launching import check_expressions, check_scalar_expressions, kernel_of, launch

import phobos
import phobos.lang as ph
from phobos import toolkit

SWAP_HALVES = "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $1; mov.b32 $0, {h1, h0}; }"
LARGER = ".reg .pred %p1; setp.gt.s32 %p1, $1, $2; @%p1 mov.b32 $0, $1; @!%p1 mov.b32 $0, $2;"


def test_it_runs_on_each_element(device, data):
    x, h, d = data.whole((4, 32)), data.whole((1, 32), "f16"), data.whole((4, 1), "f64")
    n = data.whole((4, 32), "i32", -(2**31), 2**31 - 1)
    cases = {
        'asm(f32, "fma.rn.f32 $0, $1, $2, 0f3F800000;", x, 0.5)': x * np.float32(0.5) + 1,
        'asm(f16, "add.rn.f16 $0, $1, $2;", h, f16(x) * 2.0)': h + 2 * x.astype(np.float16),
        'asm(i64, "mul.wide.s32 $0, $1, $2;", n, 3)': n.astype(np.int64) * 3,
        'asm(f64, "selp.f64 $0, $1, -1.5, $2;", d, x > 0)': np.where(x > 0, d, -1.5),
        'where(asm(bool, "setp.lt.u32 $0, $1, $2;", n, 0x40000000), 1, 0)': np.int32(n.view(np.uint32) < 2**30),
        f'asm(u32, "{SWAP_HALVES}", n)': n.view(np.uint32) >> 16 | n.view(np.uint32) << 16,
        f'asm(i32, "{LARGER}", n, iota(1))': np.maximum(n, np.arange(32, dtype=np.int32)),
    }
    check_expressions(device, {"x": x, "h": h, "d": d, "n": n}, cases)


def test_it_takes_scalars(device):
    n = guarded([1, 6, -1], "i32")
    check_scalar_expressions(device, {"n": n}, {'asm(i32, "clz.b32 $0, $1;", n) + 1': np.int32([32, 30, 1])})


ROUND_DOWN = """
    // toward minus infinity
    cvt.rm.f16.f32 $0, $1;
"""


@ph.kernel
def round_down(X: Annotated[ph.Tensor, ph.f32, "N"], Y: Annotated[ph.Tensor, ph.f16, "N"]) -> None:
    Y[0:32] = ph.asm(ph.f16, ROUND_DOWN, X[0:32])


def test_in_python(device):
    y = blank(3, "f16")
    launch(round_down, device, guarded([2049.0, -2049.0, 1e9], "f32"), y, grid=(1,))
    assert_same(y, [2048, -2050, 65504])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing writes the result"),
        ("neg.f32 $0, $1", "is not a statement"),
        ("neg.f32 $0, $2;", "there is no `$2`"),
        ("neg.f32 $1, $1;", "writes the argument `$1`"),
        ("add.f32 $0, $0, $1;", "reads `$0` before anything writes it"),
        ("neg.f64 $0, $1;", "has 32 bits, not 64"),
        ("neg.f32 $0,, $1;", "are not a list"),
        ("add.f32 $0, $1, 1 0;", "are not a list"),
        ("add.f32 $0, $1;", "do not take these operands"),
        ("neg.f32 $0, $1, $1;", "do not take these operands"),
        ("neg.oddly.f32 $0, $1;", "`.oddly` is not supported"),
        ("mov.b32 $0, %r1;", "`%r1` is neither a register of its own nor a number"),
        ("mov.b32 $0, %tid.x;", "`%tid.x` is neither"),
        ("mov.b32 $0, ${1:x};", "is neither"),
        ("ld.shared.f32 $0, [$1];", "`ld.shared.f32` is not an instruction that `asm` takes"),
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "is not an instruction that `asm` takes"),
        ("mov.b32 $0, $1; exit;", "`exit` is not an instruction that `asm` takes"),
        ("again: mov.b32 $0, $1;", "is not an instruction"),
        ("mov.b32 $0, $1; } {", "its braces do not pair up"),
        ("mov.b32 $0, $1; /* ;", "is not an instruction"),
        (".shared .b32 s; mov.b32 $0, $1;", "is not a declaration of registers"),
        (".reg .b32 a, a; mov.b32 $0, $1;", "`a` is declared twice"),
        (".reg .b32 a<9999>; mov.b32 $0, $1;", "the limit of 1,024 registers"),
    ],
)
def test_bad_text_is_an_error_at_its_line(text, message):
    assert_refused(f't = asm(f32, "{text}", t)', message)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = asm(f32, t, t)", "takes its PTX second, as a string"),
        ('t = asm(i8, "mov.b16 $0, $1;", t)', "cannot give `i8`"),
        ('t = asm(f32, "mov.b32 $0, $1;", i8(t))', "registers of 8 bits"),
    ],
)
def test_mistakes(body, message):
    assert_refused(body, message)


@pytest.mark.skipif(not toolkit.find("ptxas"), reason="ptxas is not installed")
def test_an_instruction_that_the_chip_lacks_is_an_error_at_its_line():
    kernel = kernel_of('kernel test(X: tensor<f32>[32]) {\n  X[:] = asm(f32, "max.NaN.f32 $0, $1, $1;", X[:])\n}')
    assert "max.NaN.f32" in kernel.prepare(blank(32), device="sim:sm_80", grid=(1,)).ptx
    with pytest.raises(phobos.CompileError, match=r"(?s):2:.*ptxas refuses this `asm` for sm_75"):
        kernel.prepare(blank(32), device="sim:sm_75", grid=(1,))
