"""Sizes that are formulas, tensors with no axes, and optional tensors."""

from typing import Annotated

import numpy as np
import pytest
from support.launching import kernel_of, launch

import phobos
import phobos.lang as ph

f32, i32 = np.float32, np.int32

PACKED = """@launch(32)
kernel test(X: tensor<f32>[M, K], S: tensor<f32>[M, cdiv(K, 8)], Y: tensor<f32>[M, K / 8], Z: tensor<i32>[2 * M + 1]) {
  let m = ctx.block.x
  for g in range(K / 8) { Y[m, g] = X[m, 8 * g] * S[m, g] }
  Z[2 * m :+ 2] = extent(S, 1) * 100 + cdiv(K, 8)
}"""
AFFINE = """@launch(32)
@aligned(B = 1)
kernel test(X: tensor<f32>[N], Y: tensor<f32>[N], gain: tensor<f32>[]?, bias: tensor<f32>[B]?, Total: tensor<f32>[]?) {
  let at = ctx.block.x * 32
  var y = X[at :+ 32]
  if present(gain) && gain[] > 0.0 { y *= gain }
  if N > 0 && present(bias) { y += bias[at :+ 32] + f32(B) }
  Y[at :+ 32] = y
  if present(Total) { atomic_add(Total[], rowsum(where(at + iota(-1) < N, y, 0.0))) }
}"""


def test_formulas_size_inputs_and_outputs(device, data):
    x, s = np.arange(3 * 21, dtype=f32).reshape(3, 21), np.arange(9, dtype=f32).reshape(3, 3)
    y, z = kernel_of(PACKED)[3](x, s, device=device)
    assert y.tolist() == (x[:, :16:8] * s[:, :2]).tolist()
    assert z.tolist() == [303] * 6 + [0]
    with pytest.raises(phobos.LaunchError, match=r"axis 1 of `S` must have size `cdiv\(K, 8\)`, which is 3, but has 2"):
        kernel_of(PACKED)[3](x, s[:, :2].copy(), device=device)


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ("(N - 7) / 2 + 1", lambda n, g: int((n - 7) / 2) + 1),
        ("N / G", lambda n, g: n // g if g else 0),
        ("cdiv(N, G + 1) * G", lambda n, g: -(-n // (g + 1)) * g),
        ("max(min(N, 5) - G, 0)", lambda n, g: max(min(n, 5) - g, 0)),
    ],
)
def test_division_in_a_size_truncates_as_in_the_body(size, wanted):
    source = f"kernel test(X: tensor<f32>[N, G], Y: tensor<i32>[{size}]) {{ Y[0 :+ 64] = {size} }}"
    for n, g in (6, 4), (4, 1), (13, 3), (9, 0):
        assert kernel_of(source)[1](np.zeros((n, g), f32), device="cpu").tolist() == [wanted(n, g)] * wanted(n, g)


def test_an_extent_that_only_formulas_have_is_pinned():
    kernel = kernel_of("kernel test(W: tensor<i32>[K / 8], Y: tensor<i32>[K + 1]) { Y[0 :+ 32] = W[0] + K }")
    w = np.ones(2, i32)
    assert kernel[1](w, pins={"K": 17}, device="cpu").tolist() == [18] * 18
    assert kernel.prepare(w, grid=1, pins={"K": 16}, device="cpu")(w).tolist() == [17] * 17
    with pytest.raises(phobos.LaunchError, match=r'`K` alone.*\n.*pins={"K"'):
        kernel[1](w, device="cpu")
    with pytest.raises(phobos.LaunchError, match="axis 0 of `W` must have size 3"):
        kernel[1](w, pins={"K": 24}, device="cpu")
    with pytest.raises(phobos.CompileError, match="--set K="):
        kernel.compile("sm_80")


def test_a_formula_is_a_constant_once_its_extents_are():
    kernel = kernel_of("kernel test(X: tensor<f32>[D], Y: tensor<f32>[2 * D]) { var y = Y[:]; Y[:] = y + iota(-1) }")
    y = np.zeros(6, f32)
    kernel[1](np.zeros(3, f32), y, device="cpu")
    assert y.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_loop_up_to_a_quotient_has_the_masks_of_a_loop_up_to_an_extent():
    def compiled(size, promise):
        source = f"""@aligned({promise})
        kernel test(X: tensor<f32>[K], W: tensor<f32>[{size}]) {{
          for k in range(0, {size}, 1024) {{ W[k :+ 1024] *= 2.0 }}
        }}"""
        ptx = kernel_of(source).compile("sm_80").ptx
        return [line for line in ptx[ptx.index("trap") :].splitlines() if "setp" in line or "global" in line]

    assert len(compiled("K / 8", "K = 8192")) == len(compiled("K8", "K8 = 1024"))


def test_optional_tensors_and_tensors_with_no_axes(device):
    x, bias, gain = np.arange(40, dtype=f32), np.ones(40, f32), np.array(2.0, f32)
    y, total = np.zeros(40, f32), np.zeros((), f32)
    launch(AFFINE, device, x, y, gain, bias, total)
    assert y.tolist() == (2 * x + 41).tolist() and total == y.sum()
    assert kernel_of(AFFINE)(x, None, None, None, device=device).tolist() == x.tolist()


def test_none_is_matched_to_its_parameter_when_outputs_are_left_out():
    kernel, x, gain = kernel_of(AFFINE), np.arange(4, dtype=f32), np.array(3.0, f32)
    y, total = kernel(x, gain, None, device="cpu")
    assert y.tolist() == (3 * x).tolist() and total.shape == () and total == 18
    assert kernel(x, bias=x, gain=None, Total=None, device="cpu").tolist() == (2 * x + 4).tolist()
    plan = kernel.prepare(x, gain, None, None, device="cpu")
    assert plan(x, gain, None, None).tolist() == (3 * x).tolist()
    with pytest.raises(phobos.LaunchError, match="`bias` must be None"):
        plan(x, gain, x, None)
    with pytest.raises(phobos.LaunchError, match="`gain` must be a tensor"):
        plan(x, None, None, None)
    with pytest.raises(phobos.LaunchError, match="`gain` must be a tensor of f32"):
        kernel(x, 3.0, None, device="cpu")
    with pytest.raises(phobos.LaunchError, match="`X`"):
        kernel(None, x, None, None, None, device="cpu")
    with pytest.raises(phobos.LaunchError, match="`X` must be a tensor"):
        kernel(None, gain, None, device="cpu")
    with pytest.raises(phobos.LaunchError, match=r"`gain` must have the shape \[\], but has \[1\]"):
        kernel(x, gain[None], None, device="cpu")


def test_an_output_beyond_the_largest_extent_is_refused():
    kernel = kernel_of("kernel test(X: tensor<f32>[N], Y: tensor<f32>[N * N * N * N]) { Y[0 :+ 1] = X[0 :+ 1] }")
    with pytest.raises(phobos.LaunchError, match=r"cannot allocate `Y`: its size `N \* N \* N \* N`"):
        kernel(np.zeros(2**16, f32), device="cpu")


def test_an_element_with_no_axes_is_read_written_and_counted(device):
    source = """kernel test(A: tensor<f16>[], B: tensor<i32>[], C: tensor<i32>[]) {
      A[] += 1.5
      B[] = atomic_add(C, 0, 3) + B
    }"""
    a, b, c = np.array(1, np.float16), np.array(10, i32), np.array(4, i32)
    launch(source, device, a, b, c)
    assert (a, b, c) == (2.5, 14, 7)


def test_only_a_contract_with_something_new_has_version_2():
    def contract(parameters, **pins):
        return kernel_of(f"kernel test(Y: tensor<f32>[N], {parameters}) {{}}").compile("sm_80", pins).contract

    assert contract("X: tensor<f32>[N]?")["version"] == contract("X: tensor<f32>[N / 2]", N=8)["version"] == 1
    without = contract("X: tensor<f32>[N]?", X=None)
    assert (without["version"], without["absent"], len(without["arguments"])) == (2, ["X"], 5)
    assert (scalar := contract("X: tensor<f32>[]"))["version"] == 2 and len(scalar["arguments"]) == 8
    halved = contract("X: tensor<f32>[N/2]")
    assert halved["version"] == 2 and halved["parameters"][1]["shape"] == ["N / 2"]
    (size,) = halved["assumptions"]["sizes"]
    assert (size["given"], size["wanted"]) == (["size", "X", 0], ["div", ["size", "Y", 0], 2])


@pytest.mark.parametrize(
    ("parameters", "body", "message"),
    [
        ("B: tensor<f32>[N]?", "Y[0] = B[0]", "`B` is None here\n.*\n.*\n.*if present\\(B\\)"),
        ("B: tensor<f32>[L]?", "Y[0] = L", "`L` is an extent of only `B`"),
        ("B: f32?", "", "`B` is no tensor"),
        ("S: tensor<f32>[]", "Y[0] = S[0]", "`S` has no axes"),
        ("S: tensor<f32>[]", "S = 1.0", "`S\\[\\]` is its elements"),
        ("S: tensor<f32>[N % 2]", "", "`%` cannot be part of a size"),
        ("S: tensor<f32>[N / 0]", "", "divides by zero"),
        ("n: i32", "Y[0] = Y[]", "there is no subscript"),
        ("n: i32", "var t: tile<f32>[] = 0.0", "at least one axis"),
        ("n: i32", "Y[0] = n > 0 ? 1 : 2", "where\\(condition"),
    ],
)
def test_mistakes(parameters, body, message):
    with pytest.raises(phobos.CompileError, match=message):
        kernel = phobos.parse(f"kernel test(Y: tensor<f32>[N], {parameters}) {{ {body} }}").test
        kernel.compile("sm_80", {"B": None} if "]?" in parameters else None)


Bias = Annotated[ph.Tensor, ph.f32, "N"] | None


@ph.kernel
def pairs(
    X: Annotated[ph.Tensor, "T", "N"],
    scale: Annotated[ph.Tensor, ph.f32, ""] | None,
    bias: Bias,
    Y: Annotated[ph.Tensor, "T", "cdiv(N,2)"],
) -> None:
    at = ph.ctx.block.x * 32
    y = X[2 * at : 2 * at + 64].reshape(32, 2).sum(axis=1)
    if scale is not None:
        y = y * scale[()] + scale.ndim
    Y[at : at + 32] = y if bias is None else y + bias[at : at + 32]


def test_the_python_spelling():
    x = np.arange(5, dtype=f32)
    assert pairs(x, None, None, device="cpu").tolist() == [1, 5, 4]
    assert pairs(x, np.array(2, f32), x, device="cpu").tolist() == [2, 11, 10]


def test_torch_compile_keeps_a_formula_symbolic():
    torch = pytest.importorskip("torch")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def model(x, scale):
        return pairs(x, scale, None, device="cpu") + 1

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for n in 6, 9, 71:
        x = torch.arange(n, dtype=torch.float32)
        wanted = torch.nn.functional.pad(x, (0, n % 2)).reshape(-1, 2).sum(1) * 2 + 1
        assert compiled(x, torch.tensor(2.0)).tolist() == wanted.tolist()
    assert len(graphs) == 1


def test_an_operator_takes_none():
    torch = pytest.importorskip("torch")
    from phobos.torch import op

    x, y, total = torch.arange(4.0), torch.zeros(4), torch.zeros(())
    affine = op(kernel_of(AFFINE))
    torch.compile(lambda *args: affine(*args), backend="aot_eager", fullgraph=True)(x, y, None, x, total)
    assert y.tolist() == [4, 6, 8, 10] and total == 28
