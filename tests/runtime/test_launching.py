"""What a call accepts, what it refuses before anything runs, and which variant it gets."""

import copy
import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
from runtime.sources import fresh
from support.arrays import blank

import phobos
from phobos import CompileError, LaunchError, PerformanceWarning
from phobos.dtypes import F16, F32
from phobos.options import TensorClass
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.tensor import Tensor
from phobos.runtime.compile import specialization

KERNELS = fresh()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def test_arguments_are_positional_or_named(device):
    out = ones(5)
    KERNELS.saxpy(ones(5), alpha=np.float64(2), out=out, y=read_only(ones(5)), device=device)
    assert (out == 3).all()


REFUSED = {
    "takes 4 arguments, but got 5": lambda out: KERNELS.saxpy(out, out, out, 1.0, 2.0),
    "is missing `alpha`": lambda out: KERNELS.saxpy(out, out, out),
    "got `x` twice": lambda out: KERNELS.saxpy(out, out, out, 1.0, x=out),
    "no parameter `TIEL`\nhelp: did you mean `TILE`": lambda out: KERNELS.bump(out, TIEL=64),
    "got `TILE` both as a keyword and in `pins`": lambda out: KERNELS.bump(out, TILE=64, pins={"TILE": 32}),
    "`x` must hold f32, but holds f64": lambda out: KERNELS.saxpy(np.ones(8), out, out, 1.0),
    "`x` must hold f32, but holds >f4": lambda out: KERNELS.saxpy(np.ones(8, ">f4"), out, out, 1.0),
    "`x` must be a tensor of f32, but is of type list": lambda out: KERNELS.saxpy([1.0], out, out, 1.0),
    "`y` must have the shape [N], but has [2, 4]": lambda out: KERNELS.saxpy(out, ones(2, 4), out, 1.0),
    "`N` is 8 in axis 0 of `x`, but 7 in axis 0 of `y`": lambda out: KERNELS.saxpy(out, ones(7), out, 1.0),
    "`alpha` must be a number (f32), but is of type ndarray": lambda out: KERNELS.saxpy(out, out, out, out),
    "`alpha` must be a number (f32), but is of type NoneType": lambda out: KERNELS.saxpy(out, out, out, None),
    "writes `X`, but that array is read-only": lambda out: KERNELS.bump(read_only(out[:])),
    "does not start at a multiple": lambda out: KERNELS.bump(out.view(np.uint8)[1:-3].view(np.float32)),
    "are not whole elements": lambda out: KERNELS.bump(np.zeros(4, "f4,i1")["f0"]),
    "axis 0 of `X` must have size 3": lambda out: KERNELS.count[1](out.view(np.int32)),
    "`n` must be an integer (i64), but is 1.5": lambda out: KERNELS.keep(out[:2].view(np.int64), 1.5),
    "but i64 holds -9223372036854775808 to": lambda out: KERNELS.keep(out[:2].view(np.int64), 2**63),
    "`B` must hold f16, but holds f32": lambda out: KERNELS.product(ones(2, 2, dtype="f2"), ones(2, 2), ones(2, 2)),
    "no constant `TIEL` to pin\nhelp: did you mean `TILE`": lambda out: KERNELS.bump(out, pins={"TIEL": 1}),
    "must be pinned to an integer or a type's name, not 1.5": lambda out: KERNELS.bump(out, pins={"TILE": 1.5}),
    "`pins` must map names": lambda out: KERNELS.bump(out, pins=[64]),
    "unknown device `gpu`": lambda out: KERNELS.bump(out, device="gpu"),
    "unknown chip `sm_70`": lambda out: KERNELS.bump(out, device="sim:sm_70"),
    "`stream` must be a CUDA stream": lambda out: KERNELS.bump(out, stream="main"),
    "one to six integers, but is (1, 1, 1, 1, 1, 1, 1)": lambda out: KERNELS.bump[(1,) * 7](out),
    "one to six integers, but is 2.0": lambda out: KERNELS.bump[2.0](out),
    "the result of the grid's function": lambda out: KERNELS.bump[lambda meta: None](out),
    "negative size, -1, on axis y": lambda out: KERNELS.bump[1, -1](out),
    "4900000000 CTAs, and the limit is 2147483647": lambda out: KERNELS.bump[70000, 70000](out),
    "no parameter `grid`\nhelp: index the kernel": lambda out: KERNELS.bump(out, grid=1),
    "a plan takes `pins=` when it is prepared": lambda out: KERNELS.bump.prepare(out)(out, pins={}),
    "`alpha` must be a number (f32), but is of type str": lambda out: KERNELS.saxpy(out, out, out, np.array("1")),
    "`declined` must list names of optional steps": lambda out: KERNELS.bump.prepare(out, declined=3),
    "has no kernel `[]`": lambda out: KERNELS[[]],
    "has no kernel `saxby`; did you mean `saxpy`": lambda out: KERNELS.saxby,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_call_is_refused_and_nothing_runs(message):
    out = ones(8)
    with pytest.raises(LaunchError) as caught:
        REFUSED[message](out)
    assert message in str(caught.value) and (out == 1).all()


def test_a_broken_promise_of_alignment_is_refused(device):
    kernel = phobos.parse("@autotune(T in [32]) @aligned(N = T) kernel k(X: tensor<f32>[N]) { X[0 :+ T] = 0.0 }").k
    with pytest.raises(LaunchError, match="`N` is 40, but `@aligned` promises a multiple of 32"):
        kernel(ones(40), device=device)
    kernel(x := ones(40), pins={"T": 20}, device=device)
    assert x.sum() == 20


def test_errors_share_a_base_and_pickle():
    assert all(issubclass(kind, phobos.Error) for kind in (CompileError, LaunchError, phobos.KernelError))
    with pytest.raises(CompileError) as caught:
        phobos.parse("kernel k( {", "broken.ph")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert str(caught.value).startswith("broken.ph:1:11: error: ")
    with pytest.raises(CompileError, match="cannot read missing\\.ph"):
        phobos.load("missing.ph")


@pytest.mark.parametrize("given", [None, 3, "a\0b"])
def test_load_takes_only_a_path(given):
    with pytest.raises(CompileError, match="`load` takes the path of a file"):
        phobos.load(given)


def test_parse_takes_only_a_text(tmp_path):
    with pytest.raises(CompileError, match=r"takes the text of a program.*\nhelp: `load` reads a file"):
        phobos.parse(tmp_path)


def test_compile_takes_one_declined_step_as_prepare_does():
    def cluster(declined):
        return KERNELS.product.compile("sm_90a", declined=declined).contract["cluster"]

    assert (cluster(()), cluster("pairs")) == (2, 1)


def test_compile_lists_each_name_that_it_can_pin_once():
    with pytest.raises(LaunchError, match=r"its constants are: TILE, N$"):
        KERNELS.saxpy.compile(pins={"Q": 1})


def test_a_plan_says_why_it_does_not_pickle():
    with pytest.raises(TypeError, match="send its kernel"):
        pickle.dumps(KERNELS.bump.prepare(ones(4)))


def test_a_module_lists_copies_and_pickles_its_kernels():
    assert list(KERNELS)[:2] == ["saxpy", "bump"] and KERNELS["bump"] is KERNELS.bump and not hasattr(KERNELS, "other")
    KERNELS.bump(x := ones(4))
    for module in (pickle.loads(pickle.dumps(KERNELS)), copy.deepcopy(KERNELS)):
        module.bump(x)
    assert (x == 4).all()


@pytest.mark.parametrize(
    ("grid", "seen"),
    [
        (3, [3, 1, 1]),
        ((2, 3), [2, 3, 1]),
        ([1, np.int64(2), 2], [1, 2, 2]),
        (lambda meta: (2,), [2, 1, 1]),
        ((4, 0), [0] * 3),
    ],
)
def test_a_grid_is_given_in_several_ways(device, grid, seen):
    KERNELS.count[grid](x := np.zeros(3, np.int32), device=device)
    assert x.tolist() == seen


def test_a_grid_function_sees_the_extents_and_the_constants():
    seen = []
    KERNELS.double[lambda meta: seen.append(meta) or (1, 1)](ones(3, 5), ones(3, 5), pins={"R": 4})
    assert seen == [{"M": 3, "N": 5, "R": 4}]


GRIDS = {
    "Y[ctx.block.x * 8 :+ 8, ctx.block.y * 16 :+ 16] = 1.0": [3, 3, 1],
    "Y[ctx.block.y * 8 :+ 8, 0 :+ 16] = 1.0": [1, 3, 1],
    "Y[ctx.block.z, ctx.block.x] = 1.0": [40, 1, 20],
    "let at = 4 * (2 * ctx.block.x); let rows = Y[at :+ 8, :]; rows[0 :+ 8, 0 :+ 4] = 1.0": [3, 1, 1],
    "Y[0 :+ 4, 0 :+ 4] = 1.0": [1, 1, 1],
    "let unused = ctx.block.y; Y[ctx.block.x, 0] = 1.0": [20, 1, 1],
    "Y[ctx.block.x * 8 :+ 8, 0 :+ 4] = X[ctx.block.x * 8 :+ 8, 0 :+ 4]": [3, 1, 1],
    "Y[ctx.block.x * 8 :+ 8, 0 :+ 4] = 1.0; X[ctx.block.x * 8 :+ 8, 0 :+ 4] = 1.0": [13, 1, 1],
    "Y[(ctx.blocks.x - 1 - ctx.block.x) * 8 :+ 8, 0 :+ 4] = 1.0": [3, 1, 1],
    "for i in range(0, 8, 2) { Y[ctx.block.x * 8 + i :+ 2, 0 :+ 4] = 1.0 }": [3, 1, 1],
    "Y[ctx.block.x * 32 + ctx.thread, 0] = 1.0": [1, 1, 1],
    "Y[ctx.block.x / 2, 0] = 1.0": None,
    "Y[ctx.block.x * n :+ 8, 0 :+ 4] = 1.0": None,
    "Y[0, 0] = f32(ctx.block.x)": None,
    "for i in range(ctx.block.x, M, ctx.blocks.x) { Y[i, 0] = 1.0 }": [20, 1, 1],
}


@pytest.mark.parametrize("body", GRIDS)
def test_the_grid_is_inferred_from_how_blocks_walk_the_tensors(body, monkeypatch):
    import phobos.reference

    kernel = phobos.parse(f"@launch(32) kernel k(X: tensor<f32>[L, N], Y: tensor<f32>[M, N], n: i32) {{ {body} }}").k
    grids = []
    monkeypatch.setattr(phobos.reference, "run_kernel", lambda kernel, args, grid: grids.append(list(grid)))
    if GRIDS[body] is None:
        with pytest.raises(LaunchError, match=r"cannot infer the grid of `k`.*\n.*`k\[8, 4\]"):
            kernel(ones(100, 40), ones(20, 40), 8)
    else:
        kernel(ones(100, 40), ones(20, 40), 8)
        assert grids == [GRIDS[body]]


def test_host_arrays_run_where_the_call_or_the_environment_says(monkeypatch):
    assert KERNELS.bump.prepare(ones(4)).device == "cpu"
    monkeypatch.setenv("PHOBOS_DEVICE", "sim:sm_86")
    assert KERNELS.bump.prepare(ones(4)).device == "sim:sm_86"
    assert KERNELS.bump.prepare(ones(4), device="cpu").device == "cpu"
    monkeypatch.setenv("PHOBOS_DEVICE", "gpu")
    with pytest.raises(LaunchError, match="PHOBOS_DEVICE: unknown device `gpu`"):
        KERNELS.bump(ones(4))


def test_any_host_array_with_dlpack_is_written_in_place():
    class Wrapped:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = ones(8)
    KERNELS.bump(Wrapped(x[::2]))
    assert x.tolist() == [2, 1] * 4
    with pytest.raises(LaunchError, match="read-only"):
        KERNELS.bump(Wrapped(read_only(x)))


def test_an_extent_that_must_be_constant_gets_a_variant_for_each_value(device):
    kernel = phobos.parse(
        "@launch(32) kernel k(X: tensor<f32>[M, N]) { X[ctx.block.x, :] = rowsum(X[ctx.block.x, :]) }"
    ).k
    for width in (3, 8, 3):
        kernel(x := ones(2, width), device=device)
        assert (x == width).all()


def test_the_arguments_bind_the_types():
    kernel = phobos.parse("@types(T in [f16, bf16]) kernel k(X: tensor<T>[4], s: T) { X[:] *= s }").k
    for dtype in (np.float16, ml_dtypes.bfloat16):
        kernel(x := ones(4, dtype=dtype), 3.5)
        assert (x == 3.5).all()
    with pytest.raises(LaunchError, match="must hold f16 or bf16, but holds f32"):
        kernel(ones(4), 1.0)


@pytest.mark.parametrize(
    ("array", "found"),
    [
        (blank((4, 64), "f16"), TensorClass(1, 16, 16, 8, True)),
        (blank((4, 64), "f16")[:, 8:20], TensorClass(1, 16, 16, 4, True)),
        (blank((4, 64), "f16").T, TensorClass(0, 16, 16, 8, True)),
        (blank((4, 64), "f16")[::-1], TensorClass(1, 16, 16, 8, False)),
        (blank((4, 64), "f16")[:, 2:], TensorClass(1, 4, 4, 2, False)),
        (blank((4, 65), "f16"), TensorClass(1, 2, 2, 1, False)),
        (blank((4, 64), "f16")[:, ::2], TensorClass(None, 2, 2)),
    ],
)
def test_arrays_fall_into_classes(array, found):
    assert specialization.classify(interop.describe("X", array, [F16]), tensor_maps=True) == found


def test_only_tensors_that_really_share_bytes_overlap():
    buffer = blank(64)

    def overlaps(x, out):
        return KERNELS.saxpy.prepare(x, x, out, 1.0)._variant.job.options.overlaps

    assert overlaps(buffer[:32], buffer[32:]) == overlaps(buffer[::2], buffer[1::2]) == set()
    assert overlaps(buffer[:32], buffer[31:63]) == {("x", "out"), ("y", "out")}


def test_a_launch_widens_the_index_only_for_arguments_that_need_it(monkeypatch):
    def bits(kernel, *args):
        return kernel.prepare(*args, device="sim:sm_80").contract["index_bits"]

    cell, far = np.zeros(1, np.int64), np.lib.stride_tricks.as_strided(ones(1), (3,), (4 << 30,))
    assert [bits(KERNELS.bump, ones(4)), bits(KERNELS.bump, far)] == [64, 64]  # the module holds a product
    alone = phobos.parse("kernel k(X: tensor<f32>[N], n: i64) { X[0] = f32(n) }").k
    assert [bits(alone, ones(4), 5), bits(alone, far, 5), bits(alone, ones(4), 2**40)] == [32, 64, 64]
    assert bits(phobos.parse("kernel k(X: tensor<i64>[1]) { X[0] = X[0] + 1 }").k, cell) == 64
    narrow = phobos.parse("@index_bits(32) kernel k(X: tensor<f32>[N]) { X[0] = 0.0 }").k
    with pytest.raises(LaunchError, match="spans 2147483649 elements, which needs a 64-bit index"):
        narrow(far)
    monkeypatch.setenv("PHOBOS_INDEX_BITS", "64")
    assert bits(alone, ones(4), 5) == 64


def test_the_span_of_a_view_counts_negative_strides():
    assert Tensor(1000, (3, 4), (-10, 1), F32, None).bounds == (920, 1016)


def test_a_plan_launches_its_specialization_and_refuses_others(device, compiles):
    x, y = blank((8, 64)), blank((8, 64))
    x[:], y[:] = 1, 0
    plan = fresh().double.prepare(x, y, pins={"R": 4}, device=device)
    assert plan.pins == {"R": 4} and not y.any()
    compiles.clear()
    plan(x[:5, :32], Y=y[:5, :32])
    assert y.sum() == 2 * 5 * 32 and not compiles
    others = {
        "multiples of 16 bytes": (x[:, 1:33], y[:, :32]),
        "the one with stride 1": (x.T, y.T),
        "a multiple of 4": (x[:, :30], y[:, :30]),
        "`X` must not overlap `Y`": (x, x),
    }
    for reason, arguments in others.items():
        with pytest.raises(LaunchError, match=f"prepared for another specialization: .*{reason}"):
            plan(*arguments)


def test_a_slow_path_warns_once_at_the_callers_line():
    kernel = phobos.parse("""
    @launch(32) kernel k(A: tensor<bf16>[16, 16], C: tensor<f32>[16, 16]) { C[:, :] = dot(A[:, :], A[:, :]) }
    """).k
    arguments = ones(16, 16, dtype=ml_dtypes.bfloat16), ones(16, 16)
    with pytest.warns(PerformanceWarning, match="<string>:2:.*warning") as caught:
        kernel(*arguments, device="sim:sm_75")
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        kernel(*arguments, device="sim:sm_75")


def test_a_misspelt_step_draws_a_warning():
    with pytest.warns(phobos.PerformanceWarning, match="`persistant`.*did you mean `persistent`"):
        fresh().bump.compile(declined=["persistant"])
    with pytest.warns(phobos.PerformanceWarning, match="`warp`.*the steps are: persistent, pairs"):
        fresh().bump.prepare(np.zeros(8, np.float32), declined="warp")
