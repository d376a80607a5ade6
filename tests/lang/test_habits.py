"""What a PyTorch user writes from habit means what it does in NumPy or PyTorch, or gets a message with the cure."""

import math
import textwrap

import numpy as np
import pytest
from support.python import define

import phobos
from phobos import CompileError

HEADS = {
    "typed": 'def k(X: Annotated[ph.Tensor, "T", "{x}"], Y: Annotated[ph.Tensor, "U", "{y}"], n: int) -> None:',
    "bare": "def k(X: ph.tensor[ph.f32][{x}], Y: ph.tensor[ph.f32][{y}], n: ph.i32):",
}


def kernel_of(body, x=(6, 8), y=(6, 8), style="typed"):
    x, y = ((" " if style == "typed" else ", ").join(map(str, shape)) for shape in (x, y))
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return define(f"@ph.kernel\n@ph.launch(64)\n{HEADS[style].format(x=x, y=y)}\n{body}\n").k


def result(body, x, like, device="cpu", n=3, style="typed"):
    y = np.zeros_like(np.atleast_1d(like), order="C")
    kernel_of(body, x.shape, y.shape, style)(x, y, n, device=device)
    return y.reshape(np.shape(like))


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


def assert_means(expression, x, want, device):
    """The value, and the shape too."""
    want = np.asarray(want)
    shape = "".join(f"assert y.shape[{axis}] == {size}\n" for axis, size in enumerate(want.shape))
    rank = f"assert y.ndim == {want.ndim}\nY[...] = y" if want.ndim else "Y[0] = y"
    got = result(f"x = X[...]\ny = {expression}\n{shape}{rank}", x, want, device)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, err_msg=expression)


AS_IN_NUMPY = [
    "x**2 + x**3 - x**0 + x**1 + x**2.0",
    "(abs(x) + 1) ** -2 + (abs(x) + 1) ** 0.5 + 2 ** (x / 4)",
    "x.T",
    "x @ x.T",
    "x.T[1:5, :]",
    "x[None]",
    "x[:, None]",
    "x[..., None]",
    "x[1:3, None, 2:6]",
    "x[:, :, None] * x[:, None, :]",
    "x.sum(axis=1)[:, None] + x.max(axis=0)[None, :]",
    "x - x.mean(axis=-1, keepdims=True)",
    "x.sum(1)",
    "x.sum() + x.min() * x.mean()",
    "x.argmax(axis=0)",
    "x.argmin(axis=1, keepdims=True)",
    "x.argmax() + 100 * x.argmin()",
    "(x > 8).any(axis=0)",
    "(x > -9).all(axis=1)",
    "(x > 0).sum(axis=0)",
    "x.cumsum(axis=0) + 100 * x.cumsum(axis=1)",
    "x.reshape(4, -1)",
    "x.reshape((2, 3, 8)).sum(axis=1)",
    "x.flatten()",
    "x[2:3, :].squeeze()",
    "x * len(x) + x.shape[-1]",
    "x if x.dtype == x.T.dtype and x.dtype != (x > 0).dtype else -x",
]


@pytest.mark.parametrize("expression", AS_IN_NUMPY)
def test_an_expression_means_what_it_does_in_numpy(expression, device):
    x = numbers(6, 8)
    assert_means(expression, x, eval(expression, {"x": x}), device)


AS_IN_PYTORCH = [
    "x.softmax(dim=-1) + ph.log_softmax(x, dim=0)",
    "x.amax(dim=1, keepdim=True) + ph.sum(x, dim=0) + ph.mean(x)",
    "x.clamp(min=0) + x.clamp(-2, 3) + x.masked_fill(x < 0, 7.0) + x.tril()",
    "x.abs().sqrt() + x.sigmoid() + x.relu().pow(2)",
    "(x > 0).float() + (x / 2).int() + x.bool().to(x.dtype) + (x / 7).half().float()",
    "x.unsqueeze(1).transpose(0, 2)",
    "x.t().contiguous().view(-1, 12) + x.size(0) + x.numel()",
    "ph.zeros((6, 8)) + ph.ones([6, 1], dtype=x.dtype) + ph.full((8,), 2.5) + ph.full_like(x, 3) + ph.zeros(x.shape)",
    "ph.arange(6)[:, None] * 10 + ph.arange(2, 10) + ph.arange(20, -3, -3)",
    "x.var(dim=1, keepdim=True) + x.std(0, unbiased=False) + x.var(correction=2) + x.norm(dim=0) + x.norm(1)",
    "x.chunk(3, dim=-1)[2] + x.split([6, 2], 1)[1] * x.view(6, 4, 2).unbind(1)[3] + x.split(4)[1].sum()",
    "x.gather(1, x[:, :3].abs().long() % 8) + x.max(1, keepdim=True).indices + x.min(dim=0).values.sum()",
    "x.triu(1) + 2 * x.view(2, 3, 8).tril(-1).flatten(0, 1) + x.where(x > 0, 7) + (x / 4).trunc().clamp_min(-1)",
    "x.reciprocal().isfinite().type_as(x) + (-1.0) ** x.int() + (x / 8).clamp_max(-1) ** (x.int() // 1)",
]


@pytest.mark.parametrize("expression", AS_IN_PYTORCH)
def test_an_expression_means_what_it_does_in_pytorch(expression, device):
    torch, x = pytest.importorskip("torch"), numbers(6, 8)
    assert_means(expression, x, eval(expression, {"x": torch.from_numpy(x), "ph": torch}).numpy(), device)


@pytest.mark.parametrize("fold", ["sum", "max", "argmin"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((37,), 0), ((5, 1), 1), ((3, 5, 7), 0), ((3, 5, 7), 1), ((3, 5, 7), -1), ((2, 1, 3, 4), 0)]
)
def test_a_fold_takes_any_axis(fold, shape, axis, device):
    x = numbers(*shape)
    assert_means(f"x.{fold}(axis={axis})", x, getattr(x, fold)(axis=axis), device)


def test_logsumexp_at_extreme_numbers(device):
    x = np.float32([[-np.inf, -np.inf], [np.inf, 0], [1e30, -1e30], [np.nan, 1], [-1e4, -1e4]])
    assert_means("x.logsumexp(1)", x, np.float32([-np.inf, np.inf, 1e30, np.nan, np.log(2) - 1e4]), device)


def with_pytorch(line):
    imports = "import torch\nimport torch.nn.functional as F\n"
    return define(f"{imports}@ph.kernel\n{HEADS['typed'].format(x='6 8', y='6 8')}\n    x = X[:, :]\n    {line}\n").k


def test_functions_of_pytorch_and_of_math_keep_their_meaning():
    torch, x = pytest.importorskip("torch"), numbers(6, 8)
    text = "torch.where(x > 0, F.silu(x), torch.sum(x, dim=0)).to(torch.float16) + F.softmax(x / math.sqrt(n), dim=0)"
    with_pytorch(f"Y[:, :] = {text}")(x, y := np.zeros_like(x), 3)
    names = {"torch": torch, "F": torch.nn.functional, "math": math, "x": torch.from_numpy(x), "n": 3}
    np.testing.assert_allclose(y, eval(text, names), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        ("torch.matmul(x, x.T)", "`a @ b`"),
        ("F.gelu(x, approximate='tanh')", "ph.gelu_tanh"),
        ("F.mse_loss(x, x)", "For each row"),
    ],
)
def test_a_namesake_with_another_meaning_is_not_offered_as_the_same(call, cure):
    pytest.importorskip("torch")
    with pytest.raises(CompileError, match=cure):
        with_pytorch(f"y = {call}")(numbers(6, 8), numbers(6, 8), 3)


def test_a_fold_takes_several_axes(device):
    x = numbers(3, 5, 7)
    assert_means("x.mean(axis=(0, 2), keepdims=True)", x, x.mean((0, 2), keepdims=True), device)


@pytest.mark.parametrize(
    ("x", "expression", "want"),
    [
        (np.full((2, 64), 127, np.int8), "x.sum(axis=1)", np.int32([8128, 8128])),
        (np.full((2, 64), 255, np.uint8), "x.sum()", np.int32(32640)),
        (np.full((2, 64), 6e4, np.float16), "x.sum(axis=1)", np.float32([384e4, 384e4])),
        (np.int32([[5, -(2**31), 7, -(2**31)]]), "x.argmin(axis=1)", np.int32([1])),
        (np.float32([[np.nan, 2, -1, np.nan]]), "x.max() + 10 * x.argmin()", np.float32(22)),
        (np.float16([[1, 2], [4, 3]]), "x.max()", np.float16(4)),
        (np.int32([[3, -2]]), "x**19", np.int32([[3**19, -(2**19)]])),
        (np.float32([[np.nan, 0, np.inf]]), "x**0", np.float32([[1, 1, 1]])),
    ],
)
def test_extreme_numbers(x, expression, want, device):
    assert_means(expression, x, want, device)


STATEMENTS = {
    "swap": ("a, b = X[:, :], 2 * X[:, :]\nfor _ in range(n):\n  a, b = b, a + b\nY[:, :] = a", lambda x: 5 * x),
    "swap slices": (
        "Y[:, :] = X[:, :]\nY[:, :4], Y[:, 4:] = Y[:, 4:], Y[:, :4]",
        lambda x: np.roll(x, 4, axis=1),
    ),
    "nested": ("(r, c), n = X.shape, n + 1\nY[:, :] = r * 100 + c * 10 + n", lambda x: 684 + 0 * x),
    "constants": (
        "rows, cols = X.shape[:2]\nhalf = cols // 2\nY[:, :half] = ph.ones((rows, half), Y.dtype)",
        lambda x: 0 * x + (np.arange(8) < 4),
    ),
    "new type and shape": (
        "x = X[:, :].half()\nx = x.float() / 3\nx = x.sum(axis=0)\nY[:, :] = x",
        lambda x: x.sum(0) / 3 + 0 * x,
    ),
    "scalar sum": (
        "total = 0.0\nfor i in range(n):\n  total += X[i, :].sum()\nif total != 1e9:\n  Y[:, :] = total",
        lambda x: x[:3].sum() + 0 * x,
    ),
    "largest and where": (
        "top, at = X[:, :].abs().max(dim=0)\nY[:, :] = top + 10 * at",
        lambda x: 0 * x + abs(x).max(0) + 10 * abs(x).argmax(0),
    ),
    "power in place": ("x = X[:, :]\nx **= 3\nY[:, :] = x", lambda x: x**3),
    "choice by a tile": ("x = X[:, :]\nY[:, :] = x if x > 0 else 1", lambda x: np.where(x > 0, x, 1)),
    "choice by a constant": ("Y[:, :] = X[:, :] if X.ndim == 2 else X[:, :, :]", lambda x: x),
    "choice guards a load": (
        "for i in range(8):\n  Y[:, i] = X[i, 0] if i < 6 else -1",
        lambda x: 0 * x + [*x[:, 0], -1, -1],
    ),
    "choice of tiles": (
        "x = X[:, :]\nY[:, :] = 1 if n < 0 else x[n + 9, :] if n > 3 else x[n, :]",
        lambda x: 0 * x + x[3],
    ),
    "inner function": (
        """
        def spread(x, gain=2):
            x = x - x.min()
            return x * gain + n, x.max(axis=0)
        x = X[:, :]
        a, b = spread(x)
        Y[:, :] = a + b + x + spread(gain=0, x=x * 2)[0]
        """,
        lambda x: (x - x.min()) * 2 + 6 + (x - x.min()).max(0) + x,
    ),
    "lexical scope": (
        """
        total = ph.zeros((6, 8))
        def add():
            nonlocal total
            total += X[:, :]
        def twice(total):
            for _ in range(total):
                add()
        twice(n)
        Y[:, :] = total
        """,
        lambda x: 3 * x,
    ),
    "arguments": (
        """
        def change(tile, copy, count):
            tile += 1
            copy = copy + 10
            count += 100
        a, b, c = X[:, :], X[:, :], 0
        change(a, b, c)
        Y[:, :] = a + b + c
        """,
        lambda x: 2 * x + 1,
    ),
    "late binding": (
        """
        def scaled():
            return X[:, :] * gain
        gain = 1
        if n > 5:
            return
        gain = X.shape[0]
        Y[:, :] = scaled()
        """,
        lambda x: 6 * x,
    ),
    "a built-in's name": (
        "def relu(x):\n  return 2 * ph.relu(x)\nY[:, :] = (relu(X[:, :]) - 1).relu()",
        lambda x: np.maximum(2 * x - 1, 0),
    ),
    "lambda": ("Y[:, :] = ph.reduce(ph.ctx.thread, lambda a, b: a | b, over=ph.ctx.thread)", lambda x: 0 * x + 63),
    "named lambda": (
        "relu = lambda x, low=1: ph.max(x, low)\nY[:, :] = relu(X[:, :]) + ph.relu(X[:, :])",
        lambda x: np.maximum(x, 1) + np.maximum(x, 0),
    ),
    "a parameter's new type": ("def put(x):\n  x = x.float() / 3\n  Y[:, :] = x\nput(X[:, :].half())", lambda x: x / 3),
    "assigned by a function": (
        """
        def step():
            nonlocal count
            count += 1
        count = 0
        for _ in range(n):
            Y[count, :] = 1
            step()
        """,
        lambda x: 0 * x + (np.arange(6) < 3)[:, None],
    ),
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_statements_mean_what_they_do_in_python(name, device):
    (body, meaning), x = STATEMENTS[name], numbers(6, 8)
    for style in HEADS if device == "cpu" else ["typed"]:
        np.testing.assert_allclose(result(body, x, x, device, style=style), meaning(x), rtol=1e-5, atol=1e-5)


def test_in_the_typed_style_a_name_takes_each_new_values_type(device):
    x = numbers(6, 8, dtype=np.int32)
    body = "x = X[:, :]\nx = x * 0.5\ntotal = 1.0\ntotal = 0\ntotal += 0.25\nY[:, :] = x + total"
    assert np.array_equal(result(body, x, np.float32(x), device), x / 2 + 0.25)


def test_a_function_with_statements_gives_a_value_and_leaves_its_argument():
    cell = define("""
    @ph.fn
    def centred(x):
        x = x - 1.0
        return x * 2.0

    @ph.kernel
    def k(X: ph.tensor[ph.f32][N]):
        (N,) = X.shape
        x = X[:]
        X[:] = centred(x) + x + N
    """)
    cell.k(x := np.float32([1, 2]))
    assert x.tolist() == [3, 6]


def test_without_a_habit_a_plain_name_stays_a_variable():
    kernel = define("@ph.kernel\ndef k(X: ph.tensor[ph.f32][4], Y: ph.tensor[ph.f32][N]):\n  n = N\n  X[:] = Y[:n]").k
    with pytest.raises(CompileError, match="known only at run time"):
        define("@ph.kernel\ndef k(Y: ph.tensor[ph.f32][N]):\n  n = 4\n  y = Y[:n]").k.compile()
    assert kernel.compile().contract["parameters"][1]["shape"] == ["N"]


def test_a_write_in_an_inner_function_is_foreseen():
    kernel = kernel_of("def put(T):\n  T[:, :] = X[:, :]\nput(Y)")
    assert kernel.unit.possibly_written("k", {}) == {"Y"}


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        ("y = x.amax(dim=1).values", "`argmax` their positions"),
        ("y = x.cummax(1)[0]", "`argmax` their positions"),
        ("y = x.max(dim=1)[0]", "`argmax` their positions"),
        ("y, at = x.amax(dim=1)", "`argmax` their positions"),
        ("a, b, c = x.shape", "give each value one name"),
        ("a, *b = x.shape", "give each value a name"),
        ("y = x.var(axis=1)", "`correction=0`"),
        ("y = x.norm(-1)", "the axis is `dim=`"),
        ("a, b = x.split([3, 4], dim=1)", "adds up to 7"),
        ("y = x.gather(1, x[:1, :].int())", "only axis 1 may differ"),
        ("y = x.max(x)", "ph.maximum"),
        ("y = ph.matmul(x, x.T)", "`a @ b`"),
        ("y = ph.clamp(x, min=0)", "x.clamp("),
        ("y = (-1.0) ** x", "n.int()"),
        ("y = x[slice(0, 2), :]", "in each subscript"),
        ("y = x[:, ::0]", "take one position"),
        ("x[x < 0] = 0", "where(mask"),
        ("x.exp_()", "assign the result"),
        ("y = x.sofmax(1)", "did you mean `.softmax`"),
        ("y = x.dropout(0.1)", "ph.dropout"),
        ("y = x.softmax()", "axis=-1"),
        ("y = x.sum", "x.sum()"),
        ("y = x.sum(axis=2)", "no axis 2"),
        ("y = x.sum(axis=n)", "must be a constant"),
        ("y = x.sum(axis=0, dim=0)", "keep one"),
        ("y = x.sum(axes=0)", "sum(x, axis, keepdims"),
        ("y = x @ x.sum(axis=0)", "sum `a * b`"),
        ("y = x.view(5, -1)", "do not fill"),
        ("y = ph.zeros(6, 8)", "brackets of its own"),
        ("y = ph.zeros((n, 8))", "must be a constant"),
        ("y = ph.zeros((6, 8), device=x.device)", "leave it out"),
        ("y = ph.stack((x, x))", "a new axis"),
        ("y = x.to(ph.float16)", "ph.f16"),
        ("y = math.floor(x)", "ph.floor"),
        ("y = ph.iota(0)[:, None]", "ph.arange"),
        ("y = x.shape + 1", "unpack it"),
        ("Y[None, :, :] = x", "leave out `None`"),
        ("(X if n else Y)[:, :] = x", "cannot be changed"),
        ("def f():\n  x += 1\nf()", "nonlocal x"),
        ("def f(a):\n  return f(a)\ny = f(x)", "write a loop"),
        ("def f(a):\n  if n:\n    return a\n  return -a\ny = f(x)", "on its last line"),
    ],
)
def test_what_the_language_lacks_gets_a_cure(body, cure):
    with pytest.raises(CompileError) as caught:
        result(f"x = X[:, :]\n{body}", numbers(6, 8), numbers(6, 8))
    assert cure in str(caught.value) and caught.value.diagnostic.span.line >= 8


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y[:, :] = X[0, :].sum(axis=0)", "folds nothing"),
        ("Y[:, :] = X[:, 0].softmax(-1)", "folds nothing"),
        ("Y[:, :] = X[:, 0][:, None].sum()", "a column as it is"),
        ("Y[:, :] = X[0, :][:, None]", "a point keeps its axis"),
        ("x = X[:, :].half()\nif n:\n  x = x.float()\nY[:, :] = x", "stays `f16`"),
    ],
)
def test_a_habit_that_means_something_else_draws_a_warning(body, message):
    with pytest.warns(phobos.PerformanceWarning, match=message):
        result(body, numbers(6, 8), numbers(6, 8))


def test_an_element_that_is_read_at_each_use_gives_a_constant_length_until_it_may_change():
    body = """
    def part(at):
        t = X[0, at : at + 2] * 10
        return t
    first = part(X[0, 0])
    Y[0, 0] = 2
    before = Y[0, 0]
    Y[0, 0] = 3
    Y[1, :] = first + X[0, Y[0, 0] : Y[0, 0] + 2] + 100 * before
    """
    found = result(body, np.arange(1, 7, dtype=np.int32)[None], np.zeros((2, 2), np.int32))
    assert found[1].tolist() == [224, 235]
