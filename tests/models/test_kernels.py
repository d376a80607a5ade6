"""The kernels of examples/models/ against NumPy, on ragged shapes, and what ptxas makes of them."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, wide
from support.launching import EXAMPLES, example, launch
from support.ptxas import assemble

import phobos

TOLERANCES = {"f16": 4e-3, "bf16": 3e-2}


@pytest.fixture
def dtypes(device):
    """Both types on `cpu` and on a GPU. The simulator is slow, so each of its chips takes one."""
    return ["bf16" if device == "sim:sm_90a" else "f16"] if device.startswith("sim") else ["f16", "bf16"]


def run(stem, name, device, *args, **pins):
    launch(example(f"models/{stem}", name), device, *args, pins=pins)


def softmax(x):
    """And the logsumexp."""
    top = x.max(-1, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore"):
        lse = top + np.log(np.exp(x - top).sum(-1, keepdims=True))
    return np.exp(x - lse), lse


def check_attention(device, data, dtype, shape, groups, **pins):
    batch, length, heads, depth = shape
    q, do = data.normal(shape, dtype), data.normal(shape, dtype)
    k, v = (data.normal((batch, length, groups, depth), dtype) for _ in "kv")
    o, dq, dk, dv = (blank(like.shape, dtype) for like in (q, q, k, v))
    lse, delta, scale = blank((batch, heads, length)), blank((batch, heads, length)), 0.15
    run("attention", "attention", device, q, k, v, o, lse, scale, D=depth, **pins)
    run("attention_backward", "query_gradient", device, q, k, v, o, do, lse, delta, dq, scale, D=depth, **pins)
    run("attention_backward", "key_value_gradients", device, q, k, v, do, lse, delta, dk, dv, scale, D=depth, **pins)

    q, k, v, do = (wide(x).swapaxes(1, 2).repeat(heads // x.shape[2], 1) for x in (q, k, v, do))
    p, want_lse = softmax(np.where(np.tri(length), scale * q @ k.mT, -np.inf))
    ds = scale * p * (do @ v.mT - (do * (p @ v)).sum(-1, keepdims=True))
    assert_close(lse, want_lse[..., 0], 1e-5)
    for got, want in (o, p @ v), (dq, ds @ k), (dk, ds.mT @ q), (dv, p.mT @ do):
        by_group = want.reshape(batch, got.shape[2], -1, length, depth).sum(2)
        assert_close(got, by_group.swapaxes(1, 2), 3 * TOLERANCES[dtype])


def test_attention_and_its_gradients(device, data, dtypes):
    for dtype in dtypes:
        check_attention(device, data, dtype, (1, 140, 2, 32), 1, BR=64, BC=64)


@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize(("shape", "groups"), [((2, 401, 4, 128), 2), ((3, 1, 2, 64), 2)])
def test_attention_with_more_heads(device, data, shape, groups):
    check_attention(device, data, "bf16", shape, groups, BR=64, BC=128)


def test_decoding_reads_only_each_sequences_own_tokens(device, data, dtypes):
    lengths, page, sizes = [150, 0, 1, 128], 16, {"D": 64, "GROUP": 3, "SPAN": 128}
    pages = guarded(data.rng.permutation(40).reshape(4, 10), "i32")
    slots = [pages[b, np.arange(length) // page] * page + np.arange(length) % page for b, length in enumerate(lengths)]
    for dtype in dtypes:
        q, k, v = data.normal((4, 2, 3, 64), dtype), blank((640, 2, 64), dtype), blank((640, 2, 64), dtype)
        for used in slots:  # all other slots stay NaN
            k[used], v[used] = (data.normal((len(used), 2, 64), dtype) for _ in "kv")
        parts, lse, o, given = blank((4, 2, 2, 3, 64)), blank((4, 2, 2, 3, 1)), blank(q.shape, dtype), np.int32(lengths)
        run("paged_decode", "decode_parts", device, q, k, v, pages, given, parts, lse, 0.2, **sizes)
        run("paged_decode", "merge_parts", device, parts, lse, given, o, **sizes)
        for b, used in enumerate(slots):
            keys, values = wide(k[used]).swapaxes(0, 1), wide(v[used]).swapaxes(0, 1)
            assert_close(o[b], softmax(0.2 * wide(q[b]) @ keys.mT)[0] @ values, 2 * TOLERANCES[dtype])


def test_experts_with_empty_and_ragged_groups(device, data, dtypes):
    starts = np.int32([0, 0, 135, 136, 136, 170])
    for dtype in dtypes:
        x, w, y = data.whole((60, 136), dtype), data.whole((5, 136, 136), dtype), blank((175, 136), dtype)
        tokens = data.whole(175, "i32", 0, 59)
        run("experts", "experts", device, x, tokens, starts, w, y)
        owners = np.repeat(np.arange(5), np.diff(starts))
        assert_same(y[:170], np.einsum("rk,rnk->rn", wide(x[tokens[:170]]), wide(w)[owners]))
        assert_same(y[170:], np.nan)


def test_rms_norm_and_its_gradients(device, data, dtypes):
    for dtype in dtypes:
        x, dy, w = (data.normal((rows, 520), dtype) for rows in (7, 7, 1))
        y, dx, dw, scale, parts = *(blank(a.shape, dtype) for a in (x, x, w)), blank((7, 1)), blank((3, 520))
        run("rms_norm", "forward", device, x, w, y, scale, 0.25, N=520)
        run("rms_norm", "backward", device, x, w, scale, dy, dx, parts, N=520)
        run("rms_norm", "weight_gradient", device, parts, dw)

        def normed(x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.25)

        # The derivative by a complex step, which shares no formula with the kernel.
        slopes = normed(wide(x)[:, None] + 1e-20j * np.eye(520)).imag * 1e20
        assert_close(y, normed(wide(x)) * wide(w), TOLERANCES[dtype])
        assert_close(dx, np.einsum("rij,rj->ri", slopes, wide(dy) * wide(w)), TOLERANCES[dtype])
        assert_close(dw, (wide(dy) * normed(wide(x))).sum(0), TOLERANCES[dtype])


@pytest.mark.parametrize("classes", [2504, 1031])
def test_cross_entropy_and_its_gradient_in_place(device, data, dtypes, classes):
    labels = np.int64([0, classes - 1, -100, 1030])
    for dtype in dtypes:
        logits, loss = guarded(3 * data.rng.standard_normal((4, classes)) - 20, dtype), blank((4, 1))
        logits[3, :1024] = -np.inf  # a whole step of classes that are ruled out
        (p, lse), is_label = softmax(wide(logits)), np.arange(classes) == labels[:, None]
        want = np.where(labels < 0, 0, lse[:, 0] - wide(logits)[range(4), labels])
        run("cross_entropy", "cross_entropy", device, logits, labels, loss, logits, 64.0, THREADS=128, EACH=8)
        assert_close(loss[:, 0], want, 1e-5)
        np.testing.assert_allclose(wide(logits), 64 * (p - is_label) * (labels >= 0)[:, None], TOLERANCES[dtype], 1e-6)


def test_cross_entropy_of_large_logits_and_of_padding(device):
    levels = np.array([1e8, -3.38e38, 3.38e38, np.nan])[:, None]
    logits, labels, loss = guarded(levels + np.zeros(16), "bf16"), np.int64([3, 3, 3, -100]), blank((4, 1))
    run("cross_entropy", "cross_entropy", device, logits, labels, loss, logits, 1.0, THREADS=128, EACH=8)
    assert_close(loss[:, 0], [np.log(16)] * 3 + [0], 1e-5)
    assert_same(logits, (1 / 16 - (np.arange(16) == 3)) * (labels >= 0)[:, None])


def test_a_product_of_rows_quantized_to_fp8(device, data, dtypes):
    for dtype in dtypes:
        x = guarded(data.rng.standard_normal((40, 272)) * np.geomspace(1e-2, 1e2, 40)[:, None], dtype)
        a, rows, b = blank(x.shape, "f8e4m3"), blank((40, 1)), data.normal((136, 272), "f8e4m3")
        columns = data.normal((1, 136))
        run("scaled_matmul", "quantize_rows", device, x, a, rows, K=272)
        assert_same(np.abs(wide(a)).max(1), 448)
        np.testing.assert_allclose(wide(a), wide(x) / rows, 2**-4 + 1e-6, 2**-10)
        for name in "scaled_matmul", "scaled_matmul_fast":
            c = blank((40, 136), dtype)
            run("scaled_matmul", name, device, a, b, rows, columns, c)
            assert_close(wide(c) / rows, wide(a) @ wide(b).T * columns, TOLERANCES[dtype])


FAST = {
    "attention": ["wgmma", "cp.async.bulk.tensor"],
    "query_gradient": ["wgmma", "cp.async.bulk.tensor"],
    "key_value_gradients": ["wgmma", "cp.async.bulk.tensor"],
    "decode_parts": ["mma.sync", "cp.async.cg"],
    "experts": ["wgmma", "cp.async.bulk.tensor", "cp.async.cg"],
    "scaled_matmul": ["k32.f32.e4m3.e4m3", "cp.async.bulk.tensor"],
}


@pytest.mark.parametrize("stem", sorted(path.stem for path in (EXAMPLES / "models").glob("*.ph")))
@pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning")
def test_hopper_gets_the_fast_instructions_with_no_spills(stem):
    kernels = phobos.load(EXAMPLES / "models" / f"{stem}.ph")
    for name in kernels:
        ptx = kernels[name].compile(chip="sm_90a").ptx
        assert [instruction for instruction in FAST.get(name, []) if instruction not in ptx] == []
        assert assemble(ptx, "sm_90a") == [], name
