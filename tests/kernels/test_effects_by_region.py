"""What follows a product's loop takes nothing from the loop, and what may precede a load keeps it in its place."""

import numpy as np
import pytest
from support.arrays import assert_same
from support.launching import kernel_of, launch

PRODUCT = """@launch(256) kernel test(
  A: tensor<f16>[M, K], B: tensor<f16>[N, K], C: tensor<f16>[M, N], S: tensor<f32>[M, N],
  I: tensor<i32>[L], F: tensor<f32>[1]
) {{
  let m = ctx.block.x * 128
  let n = ctx.block.y * 64
  let tiles = ctx.blocks.x * ctx.blocks.y
  {before}
  var acc: tile<f32>[128, 64] = 0.0
  for k in range(0, K, 64) {{
    acc += dot_t(A[m :+ 128, k :+ 64], B[n :+ 64, k :+ 64])
  }}
  {after}
}}"""
STORE = "C[m :+ 128, n :+ 64] = acc"
ATOMICS = {
    "an i32 counter": f"{STORE} | atomic_add(I, 0, 1)",
    "an f32 counter": f"{STORE} | atomic_add(F, 0, 1.0)",
    "an i32 ticket": f"{STORE} | I[1 + atomic_add(I, 0, 1)] = 1",
    "an f32 ticket": f"{STORE} | I[1 + i32(atomic_add(F, 0, 1.0))] = 1",
    "a ticket before the store": f"I[1 + atomic_add(I, 0, 1)] = 1 | {STORE}",
    "a tile": f"{STORE} | atomic_add(S[m :+ 128, n :+ 64], acc)",
}


def product(after, before=""):
    return PRODUCT.format(before=before, after=after).replace(" | ", "\n")


def whole(rng, *shape):
    return rng.integers(-2, 3, shape).astype(np.float16)


def arguments(m=512, n=192, k=128):
    """Twelve tiles, so that a persistent CTA of the simulator takes several."""
    rng = np.random.default_rng(0)
    results = np.zeros((m, n), np.float16), np.zeros((m, n), np.float32)
    return whole(rng, m, k), whole(rng, n, k), *results, np.zeros(16, np.int32), np.zeros(1, np.float32)


def exact(a, b):
    return a.astype(np.float32) @ b.astype(np.float32).T


def fast_paths(source, *args, grid=None):
    plan = kernel_of(source).prepare(*(args or arguments()), device="sim:sm_90a", grid=grid)
    signs = {
        "tma loads": "cp.async.bulk.tensor.2d.shared",
        "tma stores": "cp.async.bulk.tensor.2d.global",
        "multicast": "multicast::cluster",
        "mmas in flight": "wgmma.wait_group.sync.aligned 1",
    }
    return {name for name, sign in signs.items() if sign in plan.ptx} | set(plan.contract["optional"])


@pytest.mark.parametrize("name", ATOMICS)
def test_an_atomic_after_the_loop_takes_no_fast_path_away(name):
    plain = fast_paths(product(STORE))
    assert plain >= {"tma loads", "tma stores", "multicast", "mmas in flight", "persistent", "pairs"}
    assert fast_paths(product(ATOMICS[name])) == plain


@pytest.mark.parametrize("name", ["an i32 counter", "an f32 ticket", "a ticket before the store"])
def test_each_tile_is_stored_and_counted_once(device, name):
    a, b, c, _, i, f = args = arguments()
    launch(product(ATOMICS[name]), device, *args)
    assert_same(c, exact(a, b).astype(np.float16))
    assert i[0] + f[0] == 12
    assert i[1:].sum() == (12 if "ticket" in name else 0)


def test_a_release_waits_until_tma_has_written():
    ptx = kernel_of(product(ATOMICS["an i32 counter"])).prepare(*arguments(), device="sim:sm_90a").ptx
    after_store = ptx[ptx.rindex("cp.async.bulk.commit_group") : ptx.index("atom.acq_rel")]
    assert "bar.sync" in after_store[after_store.index("cp.async.bulk.wait_group 0") :]


SPLIT_K = """@launch(128) kernel test(
  A: tensor<f16>[M, K], B: tensor<f16>[64, K], W: tensor<f32>[3, M, 64], Done: tensor<i32>[T], C: tensor<f32>[M, 64]
) {
  let m = ctx.block.x * 64
  var acc: tile<f32>[64, 64] = 0.0
  for k in range(ctx.block.y * 128, ctx.block.y * 128 + 128, 64) {
    acc += dot_t(A[m :+ 64, k :+ 64], B[:, k :+ 64])
  }
  W[ctx.block.y, m :+ 64, :] = acc
  if atomic_add(Done, ctx.block.x, 1) == 2 {
    C[m :+ 64, :] = W[0, m :+ 64, :] + W[1, m :+ 64, :] + W[2, m :+ 64, :]
  }
}"""


def test_the_last_cta_of_a_split_product_sees_every_part(device):
    rng = np.random.default_rng(1)
    a, b, c = whole(rng, 256, 384), whole(rng, 64, 384), np.zeros((256, 64), np.float32)
    args = a, b, np.full((3, 256, 64), np.nan, np.float32), np.zeros(4, np.int32), c
    launch(SPLIT_K, device, *args, grid=(4, 3))
    assert_same(c, exact(a, b))
    assert fast_paths(SPLIT_K, *args, grid=(4, 3)) >= {"tma loads", "mmas in flight", "persistent"}


STREAM_K = """@launch(128) kernel test(
  A: tensor<f16>[M, K], B: tensor<f16>[64, K], W: tensor<f32>[M, 64], Done: tensor<i32>[T], C: tensor<f16>[M, 64]
) {
  let steps = K / 64
  let share = cdiv(T * steps, ctx.blocks.x)
  let first = ctx.block.x * share
  let end = min(first + share, T * steps)
  for tile in range(first / steps, cdiv(end, steps)) {
    let low = max(first - tile * steps, 0)
    let high = min(end - tile * steps, steps)
    var acc: tile<f32>[64, 64] = 0.0
    for step in range(low, high) {
      acc += dot_t(A[tile * 64 :+ 64, step * 64 :+ 64], B[:, step * 64 :+ 64])
    }
    atomic_add(W[tile * 64 :+ 64, :], acc)
    if atomic_add(Done, tile, high - low) + high - low == steps {
      C[tile * 64 :+ 64, :] = W[tile * 64 :+ 64, :]
    }
  }
}"""


def test_stream_k_keeps_its_producer_across_the_fix_up(device):
    rng = np.random.default_rng(2)
    a, b, c = whole(rng, 320, 192), whole(rng, 64, 192), np.zeros((320, 64), np.float16)
    args = a, b, np.zeros((320, 64), np.float32), np.zeros(5, np.int32), c
    launch(STREAM_K, device, *args, grid=(4,))
    assert_same(c, exact(a, b).astype(np.float16))
    assert fast_paths(STREAM_K, *args, grid=(4,)) >= {"tma loads", "mmas in flight"}


def test_ctas_that_wait_for_each_other_keep_tma_and_their_order(device):
    """Each CTA adds to the first tile when the one before it has done so."""
    own = "ctx.block.y * ctx.blocks.x + ctx.block.x"
    steps = f"while load_acquire(I, 0) < {own} {{ }} | S[0 :+ 128, 0 :+ 64] += acc | store_release(I, 0, {own} + 1)"
    a, b, _, s, *_ = args = arguments(256, 128)
    launch(product(steps), device, *args, grid=(2, 2))
    assert_same(s[:128, :64], exact(a, b).reshape(2, 128, 2, 64).sum((0, 2)))
    paths = fast_paths(product(steps), *args, grid=(2, 2))
    assert "tma loads" in paths
    assert not paths & {"persistent", "pairs"}


def test_a_product_may_overwrite_its_operand_after_the_loop(device):
    source = product("A[m :+ 128, 0 :+ 64] = acc")
    a, b, *_ = args = arguments(768, 64)
    want = exact(a, b).astype(np.float16)
    launch(source, device, *args, grid=(6, 1))
    assert_same(a[:, :64], want)
    assert "tma loads" in fast_paths(source, *args, grid=(6, 1))


def test_an_operand_that_was_written_before_the_loop_is_not_loaded_ahead(device):
    a, b, c, *_ = args = arguments(768, 64)
    launch(product(STORE, before="A[m :+ 128, 0 :+ 64] = 3.0"), device, *args, grid=(6, 1))
    assert (a[:, :64] == 3).all()
    assert_same(c, exact(a, b).astype(np.float16))


def test_an_operand_that_another_cta_hands_over_is_not_loaded_ahead(device):
    write = "if m == 0 { B[0 :+ 64, 0 :+ 64] = 3.0 | store_release(I, 0, 1) }"
    source = product(STORE, before=f"{write} | while load_acquire(I, 0) == 0 {{ }}")
    a, b, c, *_ = args = arguments(256, 64)
    launch(source, device, *args, grid=(2, 1))
    assert (b[:, :64] == 3).all()
    assert_same(c, exact(a, b).astype(np.float16))
    assert "tma loads" not in fast_paths(source, *args, grid=(2, 1))
