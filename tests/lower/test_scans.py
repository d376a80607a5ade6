"""Folds and scans from the inside: in every kind of layout, as text, and as the passes and `explain` see them."""

import random
import re

import numpy as np
import pytest
from support.launching import EXAMPLES, launch
from support.lowering import jobs_of, verified_gpu_ir
from support.passes import after, up_to

import phobos
from phobos.codegen import translate
from phobos.compiler import compile_gpu_ir
from phobos.diagnostics import CompileError, Source
from phobos.ir.editing import find
from phobos.ir.text import module_text
from phobos.ir.tile.folds import ScanOp
from phobos.ir.types import layout_of
from phobos.layout.ordered import digits_along
from phobos.layout.registers import Layout, Mode
from phobos.lower import layouts
from phobos.lower.anchors import Anchors
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.contraction import contract_multiplies
from phobos.transforms.strip_mining import strip_mine

LINK = "fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)\n"


def any_layout(rng):
    """Of 6 warps, with its modes dealt out to two axes in any order. Some threads are replicas."""
    sizes = {"register": [2, 3], "lane": [2, 4, 2, 2], "warp": [3, 2]}
    slots = [(level, index) for level in sizes for index in range(len(sizes[level]))]
    modes, extents = {}, {-2: 1, -1: 1}
    for level, index in rng.sample(slots, len(slots)):
        size, axis = sizes[level][index], rng.choice([-2, -2, -2, -1] + [None] * (level != "register"))
        modes[level, index] = Mode(size, axis, extents[axis]) if axis else Mode(size)
        if axis:
            extents[axis] *= size
    layout = Layout(*(tuple(modes[level, index] for index in range(len(sizes[level]))) for level in sizes))
    return layout, (max(2, rng.choice([extents[-2], rng.randint(2, extents[-2])])), extents[-1])


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_keeps_the_order(monkeypatch, seed):
    layout, shape = any_layout(random.Random(seed))
    usual = Anchors.for_anchor
    monkeypatch.setattr(Anchors, "for_access", lambda self, op: layout_of(op.tile))
    monkeypatch.setattr(
        Anchors, "for_anchor", lambda *args: layout if args[1].type.data.shape == shape else usual(*args)
    )
    tensor = f"tensor<i32>{list(shape)}"
    source = f"""{LINK}@launch(192) kernel test(A: {tensor}, X: {tensor}, F: {tensor}, B: {tensor}, T: {tensor}) {{
      let (a, x) = (A[:, :], X[:, :])
      F[:, :] = scan<axis 0>(a, x, link)[1]
      B[:, :] = scan<axis 0, reverse>(a, x, link)[1]
      T[:, :] = x - x + reduce<axis 0>(a, x, link)[1]
    }}"""
    a, x = np.random.default_rng(seed).integers(0, 99, (2, *shape), np.int32) * 2 + 1
    found, wanted = np.zeros((2, 3, *shape), np.int32)
    launch(source, "sim:sm_80", a, x, *found, grid=(1,))
    for at in range(shape[0]):
        wanted[0, at] = a[at] * wanted[0, at - 1] + x[at]
        wanted[1, -1 - at] = a[-1 - at] * wanted[1, -at] + x[-1 - at]
    wanted[2] = wanted[0, -1]
    assert np.array_equal(found, wanted), layout


def test_a_scan_down_the_columns_gives_each_thread_neighbouring_rows():
    source = "kernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) { Y[0 :+ 128, 0 :+ 32] = @(X[0 :+ 128, 0 :+ 32]) }"
    ir = after(up_to(layouts.assign_layouts), source.replace("@", "cumsum<axis 0>")).lacks("convert_layout")
    layout = layout_of(find(ir.job.kernel.func, ScanOp)[0].outs[0])
    assert [digit.level for digit in digits_along(layout, -2)] == ["register", "lane", "warp"]
    assert (layout.run(-1), layout.warp_run(-1)) == (4, 32)


@pytest.mark.parametrize(
    ("rows", "cols", "piece", "carries"),
    [
        (256, 512, "f32[256, 32]", 0),
        (256, 1024, "f32[4, 1024]", 1),  # each thread has its own columns
        (4096, 64, "f32[64, 64]", 1),  # the other cut would leave rows too short
        (4, 65536, "f32[4, 1024]", 0),  # a carry would not fit
    ],
)
def test_how_a_large_scan_is_cut(rows, cols, piece, carries):
    source = f"kernel k(X: tensor<f32>[{rows}, {cols}]) {{ X[:, :] = cumsum<axis 0>(X[:, :]) }}"
    assert after(up_to(strip_mine), source).has(f"tile.scan .. : {piece}").count("tile.fold") == carries


def scanning(function, body="X[:, :] = scan<axis 0>(X[:, :], f)"):
    return f"fn f(a, b) = {function}\nkernel k(X: tensor<f32>[64, 8], s: f32) {{ {body} }}"


def test_equal_scans_are_made_once():
    body = "var x = X[:, :]; X[:, :] = scan<axis 0>(x, f) * cumsum<axis 0>(x) * cumsum<axis 0, reverse>(x)"
    assert after(canonicalize, scanning("a + b", body)).count("tile.scan") == 2


@pytest.mark.parametrize(("function", "count"), [("a * b + a", 1), ("a * b + -(b * a) + a", 0), ("a - a * b", 0)])
def test_a_combiner_contracts_a_product_that_nothing_can_cancel(function, count):
    assert after(contract_multiplies, scanning(function)).count("tile.contract") == count


@pytest.mark.parametrize("generic", [False, True])
def test_the_text_compiles_to_the_same_ptx(generic):
    body = "X[:, :] = scan<axis 0, reverse>(X[:, :], f) + reduce<axis 1>(X[:, :], f)"
    module = verified_gpu_ir(jobs_of(scanning("min(a * b + 1.0, s)", body), "sm_80"), "sm_80")
    assert compile_gpu_ir(Source("k.mlir", module_text(module, generic, places=True))).ptx == translate(module).ptx


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("axis = -2", "axis = -3", "`axis` counts from the last"),
        ("tile.yield %step", "tile.yield %step, %step", "the combiner gives a value for each tile"),
        ("%right: f32", "%right: f32, %more: f32", "the combiner takes the left values"),
        ("elementwise max %left, %right", "extent M", "only elementwise ops"),
        ("tile.yield %step", "", "ends with `tile.yield`"),
    ],
)
def test_the_verifier_refuses_a_wrong_combiner(old, new, message):
    text = module_text(verified_gpu_ir(jobs_of(scanning("max(a, b)"), "sm_80"), "sm_80"))
    assert old in text
    with pytest.raises(CompileError, match=re.escape(message)):
        compile_gpu_ir(Source("k.mlir", text.replace(old, new)))


def test_explain_says_how_a_scan_crosses_threads():
    text = str(phobos.load(EXAMPLES / "recurrence.ph").recurrence.compile("sm_90a").explain())
    assert re.search(r"the scan of f32\[128, 32\]: within each thread, then among 4 lanes .* among 8 warps", text)
