"""Atomics, acquire and release, grid barriers and persistent kernels."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded, wide
from support.launching import kernel_of, launch

import phobos


def zeros(shape, dtype="i32"):
    return guarded(np.zeros(shape), dtype)


def test_scalar_atomics_act_once_for_the_cta(device):
    source = """
    @launch(96)
    kernel test(Count: tensor<i32>[R, C], Sum: tensor<f32>[2], Tickets: tensor<i32>[N, 96], Won: tensor<i32>[N]) {
      Tickets[ctx.block.x, ctx.thread] = atomic_add(Count, 4, 2)
      atomic_add(Sum, 0, 0.5 * ctx.block.x)
      atomic_add(Count, 2, 1)
      Won[ctx.block.x] = atomic_cas(Count, 0, 0, 7)
      if atomic_add(Sum, 1, 1.0) == 4.0 { Count[0, 1] = -1 }
    }"""
    count, total = guarded(np.zeros((2, 3)), "i32", frame=True), zeros(2, "f32")
    tickets, won = blank((5, 96), "i32"), blank(5, "i32")
    launch(source, device, count, total, tickets, won, grid=(5,))
    assert_same(count, [[7, -1, 5], [0, 10, 0]])
    assert_same(total, [5, 5])
    assert_same(np.sort(tickets, 0), 2 * np.arange(5)[:, None])
    assert_same(np.sort(won), [0, 7, 7, 7, 7])


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "i32"])
def test_tiles_add_atomically_into_a_masked_slice(device, data, dtype):
    source = f"""
    @launch(64)
    kernel test(X: tensor<{dtype}>[B, 6, 20], Y: tensor<{dtype}>[M, N]) {{
      atomic_add(Y[-1 :+ 6, 0 :+ 20], X[ctx.block.x, :, :])
      atomic_add(Y[4, :], 1)
    }}"""
    x, y = data.whole((3, 6, 20), dtype), guarded(np.ones((5, 17)), dtype, frame=True)
    launch(source, device, x, y, grid=(3,))
    assert_same(y, 1 + wide(x).sum(0)[1:, :17] + 3 * (np.arange(5) == 4)[:, None])


def test_each_thread_fetches(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f32>[N], Counts: tensor<i32>[4], Slots: tensor<i32>[N], Top: tensor<f32>[4],
                Sums: tensor<f32>[4], Last: tensor<i32>[4]) {
      var local: tile<f32>[4] = 0.0
      let i = ctx.block.x * 64 + ctx.thread
      if i < N {
        Slots[i] = fetch_add(Counts, i % 4, 1)
        fetch_max(Top, i % 4, X[i])
        fetch_max(Last, i % 4, i - 200)
        fetch_add(local, i % 4, i)
      }
      barrier()
      atomic_add(Sums[:], local)
    }"""
    x = data.whole(100, low=-90, high=90)
    x[1::4], x[2] = -abs(x[1::4]) - 1, np.nan
    counts, slots, sums = zeros(4), blank(100, "i32"), zeros(4, "f32")
    top, last = guarded([-np.inf] * 4, "f32"), guarded([-999] * 4, "i32")
    launch(source, device, x, counts, slots, top, sums, last, grid=(2,))
    assert_same(counts, 25)
    assert_same(np.sort(slots.reshape(25, 4), 0), np.arange(25)[:, None])
    assert_same(top, np.nanmax(x.reshape(25, 4), 0))
    assert_same(sums, np.arange(100).reshape(25, 4).sum(0))
    assert_same(last, np.arange(96, 100) - 200)


def test_the_last_cta_to_count_sees_what_all_wrote(device, data):
    source = """
    @launch(64)
    kernel test(X: tensor<f32>[4, 100], Parts: tensor<f32>[4, 100], Done: tensor<i32>[1], Y: tensor<f32>[1, 100]) {
      Parts[ctx.block.x, :] = X[ctx.block.x, :] * 2.0
      if atomic_add(Done, 0, 1) == ctx.blocks.x - 1 { Y[:, :] = colsum(Parts[:, :]) }
    }"""
    x, y = data.whole((4, 100)), blank((1, 100))
    launch(source, device, x, blank((4, 100)), zeros(1), y, grid=(4,))
    assert_same(y, 2 * x.sum(0))


@pytest.mark.sanitized
def test_release_and_acquire_pass_a_tile_down_a_chain(device):
    source = """
    @launch(64)
    kernel test(Rows: tensor<i32>[N, 200], Ready: tensor<i32>[N]) {
      let b = ctx.block.x
      if b + 1 < N { while load_acquire(Ready, b + 1) == 0 {} }
      Rows[b, :] = Rows[b + 1, :] + iota(1)
      store_release(Ready, b, 1)
    }"""
    rows = blank((4, 200), "i32")
    launch(source, device, rows, zeros(4))
    assert_same(rows, np.outer([4, 3, 2, 1], np.arange(200)))


def test_a_lock_made_of_compare_and_swap(device):
    source = """
    @launch(64)
    kernel test(Lock: tensor<i32>[1], X: tensor<i32>[150]) {
      while atomic_cas(Lock, 0, 0, 1) != 0 {}
      X[:] = X[:] * 2 + 1
      store_release(Lock, 0, 0)
    }"""
    x = zeros(150)
    launch(source, device, zeros(1), x, grid=(5,))
    assert_same(x, 31)


ROTATION = """
  let b = ctx.block.x
  for turn in range(3) {
    var next = X[(b + 1) % ctx.blocks.x, :]
    grid_barrier(WORDS)
    X[b, :] = next + b
    grid_barrier(WORDS)
  }
}"""


def rotated(x):
    for _ in range(3):
        x = np.roll(x, -1, 0) + np.arange(len(x))[:, None]
    return x


def test_a_grid_barrier_is_left_ready_for_the_next_launch(device, data):
    source = "@launch(64) kernel test(X: tensor<f32>[B, 70], bar: tensor<i32>[2]) {" + ROTATION.replace("WORDS", "bar")
    x, words = data.whole((5, 70)), zeros(2)
    want = rotated(rotated(x))
    for _ in range(2):
        launch(source, device, x, words, grid=(5,))
    assert_same(x, want)


@pytest.mark.parametrize(("attribute", "grid"), [("@persistent(3)", None), ("@persistent", (3,))])
def test_the_launcher_supplies_a_persistent_kernels_words(device, data, attribute, grid):
    source = f"{attribute} @launch(64) kernel test(X: tensor<f32>[B, 70]) {{" + ROTATION.replace("WORDS", "")
    x = data.whole((3, 70))
    want = rotated(rotated(x))
    for _ in range(2):
        launch(source, device, x, grid=grid)
    assert_same(x, want)


def test_scratch_is_sized_at_the_launch(device, data):
    source = """
    @persistent @launch(64)
    kernel test(X: tensor<f32>[N], Y: tensor<f32>[N]) {
      var Copy: tensor<f16>[N]
      var Sums: tensor<f32>[cdiv(N, 128), 1]
      var Seen: tensor<i32>[ctx.blocks.x]
      for u in range(ctx.block.x, cdiv(N, 128), ctx.blocks.x) {
        Copy[u * 128 :+ 128] = X[u * 128 :+ 128]
        Sums[u, :] = rowsum(X[u * 128 :+ 128])
      }
      Seen[ctx.block.x] = 1
      grid_barrier()
      if ctx.block.x == 0 {
        Y[:] = Copy[:] + colsum(Sums[0 :+ 16, :]) + Seen[extent(Seen, 0) - 1]
      }
    }"""
    for size in (700, 1):
        x, y = data.whole(size), blank(size)
        launch(source, device, x, y)
        assert_same(y, x + x.sum() + 1)


@pytest.mark.sanitized
def test_the_compiler_places_grid_barriers(device, data):
    source = """
    @persistent(3) @launch(64) @grid_barriers(2)
    kernel test(X: tensor<f32>[8, 30], Y: tensor<f32>[8, 30]) {
      var T: tensor<f32>[8, 30]
      for u in range(ctx.block.x, 8, ctx.blocks.x) { T[u, :] = X[u, :] }
      for u in range(ctx.block.x, 8, ctx.blocks.x) { T[u, :] += 1.0 }
      for turn in range(3) {
        for u in range(ctx.block.x, 8, ctx.blocks.x) { Y[u, :] = T[7 - u, :] }
        for u in range(ctx.block.x, 8, ctx.blocks.x) { T[u, :] = Y[u, :] + u }
      }
    }"""
    x, y = data.whole((8, 30)), blank((8, 30))
    launch(source, device, x, y)
    assert_same(y, x[::-1] + 8)


def test_scratch_that_all_ctas_write_alike_needs_no_grid_barrier(device, data):
    source = """
    @persistent(3) @launch(64) @shared(Top) @grid_barriers(0)
    kernel test(X: tensor<f32>[8, 30], Y: tensor<f32>[8, 32]) {
      var Top: tensor<f32>[1, 30]
      Top[:, 0 :+ 32] = colmax(X[:, 0 :+ 32]) + 5.0
      for u in range(ctx.block.x, 8, ctx.blocks.x) { Y[u, :] = Top[:, u - 4 :+ 32] + Top[0, u] }
    }"""
    x, y = data.whole((8, 30)), blank((8, 32))
    launch(source, device, x, y)
    top = x.max(0) + 5
    assert_same(y, [np.pad(top, 5)[u + 1 :][:32] + top[u] for u in range(8)])


TWO_LAYERS = """
@persistent(2) @launch(128) @grid_barriers(1)
kernel test(X: tensor<f16>[64, K], W: tensor<f16>[K, 192], V: tensor<f16>[192, 128], Y: tensor<f32>[64, 128],
            Done: tensor<i32>[2]) {
  var Hidden: tensor<f16>[64, 192]
  for n in range(ctx.block.x * 64, 192, ctx.blocks.x * 64) {
    var acc: tile<f32>[64, 64] = 0.0
    matmul(acc, X, W, 0, n, 64)
    Hidden[:, n :+ 64] = relu(acc)
  }
  var acc: tile<f32>[64, 64] = 0.0
  matmul(acc, Hidden, V, 0, ctx.block.x * 64, 64)
  Y[:, ctx.block.x * 64 :+ 64] = acc
  store_release(Done, ctx.block.x, 1)
}"""


@pytest.mark.sanitized
def test_products_on_either_side_of_a_grid_barrier(device, data):
    x, w, v = (data.whole(shape, "f16") for shape in ((64, 72), (72, 192), (192, 128)))
    launch(TWO_LAYERS, device, x, w, v, y := blank((64, 128)), zeros(2))
    assert_same(y, np.maximum(wide(x) @ wide(w), 0) @ wide(v))


def test_a_grid_barrier_leaves_tma_to_the_tensors_that_nobody_writes():
    arguments = kernel_of(TWO_LAYERS).compile(chip="sm_90a").contract["arguments"]
    assert {argument["tensor"] for argument in arguments if argument["type"] == "tensormap"} == {"X", "W", "V"}


@pytest.mark.parametrize(
    ("head", "grid", "message"),
    [
        ("@persistent(1000000)", None, "1000000 CTAs of `test` must be co-resident"),
        ("@persistent", (1000000,), "1000000 CTAs of `test` must be co-resident"),
        ("", (1000000,), "1000000 CTAs of `test` must be co-resident"),
        ("", (2, 2), "one axis"),
        ("@persistent(3)", (2,), r"`@persistent\(3\)`"),
    ],
)
def test_a_launch_that_would_hang_is_refused(device, head, grid, message):
    with pytest.raises(phobos.LaunchError, match=message):
        launch(f"{head} kernel test(bar: tensor<i32>[2]) {{ grid_barrier(bar) }}", device, zeros(2), grid=grid)


def test_scratch_and_barrier_words_follow_the_parameters():
    source = """
    @persistent
    kernel test(X: tensor<f32>[N]) {
      grid_barrier()
      var T: tensor<f16>[N, 3]
      T[ctx.block.x, :] = X[0 :+ 3]
    }"""
    contract = kernel_of(source).compile(chip="sm_75").contract
    tensor, words = contract["scratch"]
    assert (tensor["dtype"], tensor["shape"]) == ("f16", [["size", "X", 0], 3])
    assert (words["dtype"], words["shape"], words["zeroed"]) == ("i32", [2, 1], True)
    addresses = [argument["value"] for argument in contract["arguments"] if argument["type"] == "u64"]
    assert addresses[::2] == [["address", name] for name in ("X", "T", words["name"])]
    assert contract["co_resident"] and contract["grid"] == [["resident"], 1, 1]


def bit_patterns(*words):
    return np.array(words, np.uint32).view(np.float32)


@pytest.mark.parametrize("place", ["T", "t"])
def test_fetch_max_passes_over_nans_and_orders_zeros(device, place):
    source = f"""
    @launch(128)
    kernel test(T: tensor<f32>[128], V: tensor<f32>[128], Old: tensor<f32>[128]) {{
      var t = T[:]
      Old[ctx.thread] = fetch_max({place}, ctx.thread, V[ctx.thread])
      barrier()
      T[:] = {place}[:]
    }}"""
    nans, numbers = bit_patterns(0x7FC00000, 0x7FFFFFFF, 0xFFC00000), [-np.inf, -2, -1e-45, -0.0, 0, 1e-45, 3, np.inf]
    values = np.concatenate([nans, np.float32(numbers)])  # in rising order
    old, new = (np.resize(ranks.ravel(), 128) for ranks in np.indices((len(values),) * 2))
    table, seen = values[old], np.zeros(128, np.float32)
    launch(source, device, table, values[new], seen, grid=(1,))
    want = np.where(new < len(nans), values[old], values[np.maximum(old, new)])
    assert table.view(np.uint32).tolist() == want.view(np.uint32).tolist()
    assert seen.view(np.uint32).tolist() == values[old].view(np.uint32).tolist()


@pytest.mark.parametrize("first", [0.0, -100.0])
def test_only_one_thread_sees_the_nan_that_fetch_max_replaces(device, first):
    source = """
    @launch(64)
    kernel test(T: tensor<f32>[1], Old: tensor<f32>[64], first: f32) {
      Old[ctx.thread] = fetch_max(T, 0, first + f32(ctx.thread))
    }"""
    top, seen = np.float32([np.nan]), np.zeros(64, np.float32)
    launch(source, device, top, seen, first, grid=(1,))
    assert (top[0], np.isnan(seen).sum()) == (first + 63, 1)
