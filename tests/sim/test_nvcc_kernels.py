"""Kernels built by nvcc, so that the simulator cannot merely share the compiler's mistakes.

Inputs are small whole numbers, which makes every product exact: the simulator and the GPU must both equal NumPy.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.ptx import Tiled, nvcc, on_both, simulate, without

from phobos.diagnostics import KernelError

WARP, HOPPER = (Path(__file__).parent / "cuda" / name for name in ("warp.cu", "hopper.cu"))
TYPES = {
    "f16": np.float16,
    "half": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "tf32": np.float32,
    "f32": np.float32,
    "s8": np.int8,
    "s32": np.int32,
}
IMAGE_BYTES = 4096


def numbers(shape, dtype, seed=0, limit=4):
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(np.float32).astype(dtype)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@on_both
@pytest.mark.parametrize(
    "name",
    [
        *("m16n8k8_f16_f32", "m16n8k8_f16_f16", "m16n8k16_f16_f32", "m16n8k16_f16_f16", "m16n8k16_bf16_f32"),
        *("m16n8k8_tf32_f32", "m8n8k16_s8_s32", "m16n8k16_s8_s32", "m16n8k32_s8_s32", "m16n8k32_e4m3_f32"),
    ],
)
def test_mma(run, name):
    shape, source, result = name.split("_")
    m, k = map(int, shape[1:].split("n8k"))
    a, b = numbers((3, m, k), TYPES[source], 1), numbers((3, 8, k), TYPES[source], 2)
    c = numbers((3, m, 8), TYPES[result], 3)
    want = product(a, b.transpose(0, 2, 1)) + c
    run(nvcc(WARP), name, a, b, c, threads=96)
    np.testing.assert_array_equal(c, want)


@on_both
def test_tf32_drops_the_low_bits(run):
    a, b, c = np.full((16, 8), 1 + 2**-10 + 2**-11 + 2**-12, "f4"), np.eye(8, dtype="f4"), np.zeros((16, 8), "f4")
    run(nvcc(WARP), "m16n8k8_tf32_f32", a, b, c)
    np.testing.assert_array_equal(c, 1 + 2**-10)


@on_both
@pytest.mark.parametrize("suffix", ["", "_trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("direction", ["ld", "st"])
def test_ldmatrix_and_stmatrix(run, direction, count, suffix):
    memory, registers = np.arange(512, dtype="u2").reshape(64, 8), np.arange(1000, 1256, dtype="u2").reshape(4, 8, 8)
    rows = np.random.default_rng(0).permutation(64)[:32].astype("i4")
    want_memory, want_registers = memory.copy(), registers.copy()
    for block in range(count):
        fragment = want_registers[block].T if suffix else want_registers[block]
        if direction == "ld":
            fragment[...] = memory[rows[8 * block : 8 * block + 8]]
        else:
            want_memory[rows[8 * block : 8 * block + 8]] = fragment
    run(nvcc(WARP), f"{direction}_x{count}{suffix}", memory, rows, registers)
    np.testing.assert_array_equal(memory, want_memory)
    np.testing.assert_array_equal(registers, want_registers)


@on_both
@pytest.mark.parametrize("width", [4, 8, 16])
def test_cp_async_fills_with_zeros(run, width):
    source, sizes, out = noise((32, width)), np.arange(32, dtype="i4") % (width + 1), noise((32, width), 1)
    run(nvcc(WARP), f"copy_{width}", source, sizes, out)
    np.testing.assert_array_equal(out, np.where(np.arange(width) < sizes[:, None], source, 0))


def ring_product(run, ptx):
    a, b, c = numbers((32, 112), "f2", 1), numbers((112, 8), "f2", 2), np.zeros((32, 8), "f4")
    run(ptx, "ring_product", a, b, c, 112, threads=64)
    np.testing.assert_array_equal(c, product(a, b))


@on_both
def test_a_pipeline_of_cp_async_stages(run):
    ring_product(run, nvcc(WARP))


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("bar.sync", "race: nothing orders this"),
        ("cp.async.wait_group", "does not wait for an asynchronous write"),
        ("cp.async.commit_group", "does not wait for an asynchronous write"),
    ],
)
def test_a_broken_cp_async_pipeline_is_caught(instruction, message):
    with pytest.raises(KernelError, match=rf"warp\.cu:\d+: error: .*{message}.*\n.*warp\.cu:\d+: note"):
        ring_product(simulate, without(nvcc(WARP), instruction))


def test_waiting_for_one_group_too_few_is_caught():
    with pytest.raises(KernelError, match="does not wait for an asynchronous write"):
        ring_product(simulate, nvcc(WARP).replace("cp.async.wait_group 1", "cp.async.wait_group 2"))


def ordinary(run, ptx):
    x = np.random.default_rng(0).standard_normal(480).astype("f4")
    y, partial, done, total = np.zeros(480, "f4"), np.zeros(5, "f4"), np.zeros(1, "u4"), np.zeros(1, "f4")
    run(ptx, "ordinary", x, y, partial, done, total, grid=5, threads=96)
    i, x = np.arange(480), x.astype("f8")
    want = np.choose(i % 5, [np.exp(x), np.log(abs(x)), np.tanh(x), np.exp(x), x ** (i % 8 // 2)])
    np.testing.assert_allclose(y, want, rtol=1e-6)
    np.testing.assert_allclose(total, want.sum(), rtol=1e-5)
    assert done == 0


@on_both
def test_ordinary_cuda(run):
    ordinary(run, nvcc(WARP))


def test_a_sum_across_ctas_needs_its_fences():
    with pytest.raises(KernelError, match=r"race: .* of `arg2` .* of block \(4, 0, 0\).*\n.* of block \(0, 0, 0\)"):
        ordinary(simulate, without(nvcc(WARP), "(membar|fence)"))


def test_printf_and_assert(capsys):
    simulate(nvcc(WARP), "talk", 31)
    assert capsys.readouterr().out == "thread   0 -1099511627776 0.50 100%\nthread   1 -1099511627776 1.50 100%\n"
    with pytest.raises(KernelError, match=r"assertion `within the limit` failed at talk\.ph:7, in threads 30-31"):
        simulate(nvcc(WARP), "talk", 29)


def placed(box, swizzle_bytes, at=0):
    """Where each byte of a box lies in shared memory: 16-byte piece p of 128-byte line l moves to p ^ l."""
    row_bytes = box.shape[-1] * box.itemsize
    row, byte = np.divmod(np.arange(box.nbytes), row_bytes)
    offsets = at + row * max(row_bytes, swizzle_bytes) + byte
    return offsets ^ offsets // 128 % max(1, swizzle_bytes // 16) * 16


def load_box(run, tiled, corner, at=0):
    image = noise(IMAGE_BYTES, 1)
    visible = tiled.array[..., : tiled.columns]
    padded = np.pad(visible, [(max(0, -start), size) for start, size in zip(corner, tiled.box, strict=True)])
    box = padded[tuple(slice(max(0, c), max(0, c) + n) for c, n in zip(corner, tiled.box, strict=True))].copy()
    want = image.copy()
    want[placed(box, tiled.swizzle_bytes, at)] = box.ravel().view("u1")
    coordinates = np.array([*corner[::-1], 0, 0, 0, 0], "i4")
    run(nvcc(HOPPER), "load_box", tiled, image, coordinates, len(corner), at, box.nbytes, shared=IMAGE_BYTES + 8)
    np.testing.assert_array_equal(image, want)


@on_both
@pytest.mark.parametrize("corner", [(2, 8), (-3, -8), (30, 88)], ids=["inside", "before", "after"])
@pytest.mark.parametrize(
    ("swizzle_bytes", "columns", "at"),
    [(0, 24, 0), (32, 16, 0), (64, 32, 0), (128, 64, 0), (128, 64, 384), (64, 32, 128), (128, 32, 0), (64, 8, 0)],
)
def test_tma_load(run, swizzle_bytes, columns, at, corner):
    load_box(run, Tiled(noise((40, 208)).view("f2"), (20, columns), swizzle_bytes, columns=101), corner, at)


@on_both
@pytest.mark.parametrize("rank", [1, 3, 4, 5])
def test_tma_ranks(run, rank):
    tensor = numbers((3, 2, 4, 5, 12)[-rank:], "f4", limit=1000)
    load_box(run, Tiled(tensor, (2, 2, 3, 4, 8)[-rank:], 32), (1, -1, 2, 0, 8)[-rank:])


@on_both
@pytest.mark.parametrize("add", [0, 1], ids=["store", "add"])
@pytest.mark.parametrize(
    ("dtype", "swizzle_bytes", "extent"),
    [("f4", 0, 24), ("f2", 32, 24), ("i4", 64, 24), ("f2", 128, 48), ("f2", 128, 43), ("f4", 0, 21), ("i4", 128, 17)],
)
def test_tma_store(run, dtype, swizzle_bytes, extent, add):
    tensor = numbers((20, 96), dtype, 1)
    box = numbers((16, (swizzle_bytes or 48) // tensor.itemsize), dtype, 2)
    image = np.zeros(IMAGE_BYTES, "u1")
    image[placed(box, swizzle_bytes)] = box.ravel().view("u1")
    want = tensor.copy()
    end = extent + -extent % (16 // tensor.itemsize)  # the hardware writes the whole of a row's last 16 bytes
    window = want[7:, 16:end][:, : box.shape[1]]
    window[...] = add * window + box[:13, : window.shape[1]]
    tiled = Tiled(tensor, box.shape, swizzle_bytes, columns=extent)
    run(nvcc(HOPPER), "store_box", tiled, image, 16, 7, add, shared=IMAGE_BYTES)
    np.testing.assert_array_equal(tensor, want)


def test_tma_refuses_what_the_hardware_does():
    tiled = Tiled(np.zeros((8, 64), "f2"), (8, 8))
    with pytest.raises(KernelError, match="misaligned: a box starts at byte 8"):
        load_box(simulate, tiled, (0, 4))
    with pytest.raises(KernelError, match="misaligned: byte 64 of shared memory"):
        load_box(simulate, tiled, (0, 0), at=64)
    with pytest.raises(KernelError, match="no coordinate of a store may be negative"):
        simulate(nvcc(HOPPER), "store_box", tiled, noise(IMAGE_BYTES), 0, -1, 0, shared=IMAGE_BYTES)


@on_both
def test_plain_bulk_copies_and_a_neighbours_shared_memory(run):
    source, out = noise((2, 2, 1024)), np.zeros((2, 2, 1024), "u1")
    run(nvcc(HOPPER), "swap_runs", source, out, grid=4, threads=256, shared=IMAGE_BYTES + 8)
    np.testing.assert_array_equal(out, source[:, ::-1])


def staged(matrix, k_major, swizzle_bytes):
    """The tensor map and the `Operand` of hopper.cu, for an operand given as [m or n, k]."""
    array, width = np.ascontiguousarray(matrix if k_major else matrix.T), swizzle_bytes or 16
    panel, lines = len(array) * width, 8 * width
    if k_major:
        leading, stride, starts = panel, lines, [32 * k // width * panel + 32 * k % width for k in range(4)]
    else:
        leading, stride = (panel, lines) if swizzle_bytes else (lines, panel)
        starts = [2 * lines * k for k in range(4)]
    fields = leading // 16 << 16 | stride // 16 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle_bytes] << 62
    columns = width // array.itemsize
    plan = [array.shape[1] // columns, columns, panel, *(fields | start // 16 for start in starts)]
    return Tiled(array, (len(array), columns), swizzle_bytes), plan


@on_both
@pytest.mark.parametrize("swizzle_bytes", [0, 32, 64, 128])
@pytest.mark.parametrize(
    "name", ["f16_kk", "f16_mk", "f16_kn", "f16_rn", "half_kk", "bf16_mn", "tf32_kk", "tf32_rk", "s8_kk", "s8_rk"]
)
def test_wgmma(run, name, swizzle_bytes):
    kind, (a_major, b_major) = name.split("_")
    k, n = 128 // np.dtype(TYPES[kind]).itemsize, 64 if kind == "half" else 128
    a, b = numbers((64, k), TYPES[kind], 1), numbers((n, k), TYPES[kind], 2)
    d = np.zeros((64, n), {"half": "f2", "s8": "i4"}.get(kind, "f4"))
    (a_map, a_plan), (b_map, b_plan) = (
        staged(a, a_major != "m", swizzle_bytes),
        staged(b, b_major == "k", swizzle_bytes),
    )
    run(nvcc(HOPPER), name, a_map, b_map, np.array([a_plan, b_plan], "u8"), a, d, threads=128, shared=24584)
    np.testing.assert_array_equal(d, product(a, b.T))


def pair_product(run, ptx):
    a, b, c = numbers((128, 320), "f2", 1), numbers((32, 320), "f2", 2), np.zeros((128, 32), "f4")
    maps = Tiled(a, (64, 64), 128), Tiled(b, (16, 64), 128), Tiled(c, (64, 32))
    run(ptx, "pair_product", *maps, 320, grid=2, threads=160, shared=32800)
    np.testing.assert_array_equal(c, product(a, b.T))


@on_both
def test_a_pair_of_ctas_with_a_multicast_pipeline(run):
    pair_product(run, nvcc(HOPPER))


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (r"mbarrier\.try_wait\.parity\.shared", "this read .* does not wait for an asynchronous write"),
        (r"mbarrier\.try_wait\.parity\.acquire", "race|arrivals"),
        (r"mbarrier\.arrive\.release", "deadlock: .*\n.*note: thread 128 .* lacks 2 of 2 arrivals"),
        (r"mbarrier\.arrive\.expect_tx", "deadlock"),
        (
            r"wgmma\.wait_group\.sync\.aligned 1",
            "this write .* does not wait for an asynchronous read.*\n.*warpgroup 0",
        ),
        (r"wgmma\.wait_group\.sync\.aligned 0", "the asynchronous result in %r.* is used before its wgmma.wait_group"),
        (r"wgmma\.commit_group", "does not wait for an asynchronous read"),
        (r"wgmma\.fence", "no wgmma.fence"),
        (r"fence\.proxy\.async", "missing proxy fence"),
        (r"bar\.sync", "race: nothing orders this read"),
        (r"cp\.async\.bulk\.wait_group", "exits without waiting for an asynchronous store"),
        (r"barrier\.cluster", "nothing orders this use of the mbarrier"),
    ],
)
def test_a_broken_hopper_pipeline_is_caught(instruction, message):
    ptx = without(nvcc(HOPPER), instruction)
    if "try_wait" in instruction:
        ptx = ptx.replace("AGAIN:  @!p bra AGAIN;", "")
    with pytest.raises(KernelError, match=message):
        pair_product(simulate, ptx)
