"""The text of a program, its grammar, and what is said about mistakes in either."""

import pickle
import random
from pathlib import Path

import pytest
from support.checking import parsed

from phobos.diagnostics import CompileError
from phobos.syntax import make_source, parse_program, tree

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.ph"))
PROGRAM = "// größe\n@launch(64)\nkernel k(x: f32) {\n  let y = x + 1\n}\n"


def shape(node):
    """A tree without its spans."""
    if isinstance(node, tree.Node):
        return type(node).__name__, *(shape(value) for key, value in vars(node).items() if key != "span")
    return tuple(map(shape, node)) if isinstance(node, tuple) else node


def bracketed(expr):
    if isinstance(expr, tree.Binary):
        text = bracketed(expr.first)
        for step in expr.steps:
            text = f"({text} {step.op} {bracketed(step.operand)})"
        return text
    return f"({expr.op}{bracketed(expr.operand)})" if isinstance(expr, tree.Unary) else expr.span.text


def expression(text):
    return parsed(f"fn f() = {text}").functions["f"].body


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PROGRAM,
        PROGRAM.replace("\n", "\r\n"),
        PROGRAM.replace("\n", "\r"),
        PROGRAM.replace(" ", "\t"),
        PROGRAM.replace(" ", "\u00a0"),
        PROGRAM.rstrip(),
        *(PROGRAM.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
    ],
)
def test_how_a_file_was_saved_changes_nothing(text):
    kernel = parse_program(make_source(text)).kernels["k"]
    assert shape(kernel) == shape(parsed(PROGRAM).kernels["k"])
    assert (kernel.body[0].span.line, kernel.body[0].span.column) == (4, 3)


@pytest.mark.parametrize(
    ("text", "grouped"),
    [
        ("a - b - c", "((a - b) - c)"),
        ("a + b * c % d", "(a + ((b * c) % d))"),
        ("a << b + c", "(a << (b + c))"),
        ("x & 7 == 1", "((x & 7) == 1)"),
        ("a | b ^ c & d >> e", "(a | (b ^ (c & (d >> e))))"),
        ("a < b == c > d", "((a < b) == (c > d))"),
        ("a || b && !c", "(a || (b && (!c)))"),
        ("-t[0] * ~f(x)", "((-t[0]) * (~f(x)))"),
        ("max < up", "(max < up)"),
        ("sum < axis - 1", "(sum < (axis - 1))"),
        ("sum < axis", "(sum < axis)"),
        ("sort < descending || b > (c)", "((sort < descending) || (b > c))"),
    ],
)
def test_precedence(text, grouped):
    assert bracketed(expression(text)) == grouped


@pytest.mark.parametrize(
    ("text", "value"), [("0x1F", 31), ("007", 7), ("1.", 1.0), ("1e-3", 0.001), ("2.5E+4", 25000.0), ("true", True)]
)
def test_literals(text, value):
    assert repr(expression(text).value) == repr(value)


def test_collectives_take_options():
    call = expression("sum<over ctx.lane, width 2 * W>(x)")
    assert [(option.name, option.value.span.text) for option in call.options] == [
        ("over", "ctx.lane"),
        ("width", "2 * W"),
    ]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("sum<axis 0, axis 2>(t)", ["axis 0", "axis 2"]),
        ("sum<axis -1>(t)", ["axis -1"]),
        ("take<axis (R - 1)>(t, i)", ["axis (R - 1)"]),
        ("scan<axis -2, reverse>(t, f)", ["axis -2", "reverse"]),
        ("sort<descending, axis axis>(t)", ["descending", "axis axis"]),
    ],
)
def test_axes_and_flags_are_options(text, options):
    assert [option.span.text for option in expression(text).options] == options


def test_two_comparisons_with_a_value_called_axis_stay_two_arguments():
    call = expression("f(sum < axis - 1, reverse > (2), sum, axis)")
    assert [bracketed(arg) for arg in call.args[:2]] == ["(sum < (axis - 1))", "(reverse > 2)"]


def test_where_a_line_may_break():
    broken = (
        "@launch(64,)\n@dynshared\nkernel k(\nx: f32,\n)\n{\nlet y =\nx +\nf(\n1,\n)\nif y\n{\n}\nelse\n{ y = 1; }\n}"
    )
    plain = "@launch(64) @dynshared kernel k(x: f32) { let y = x + f(1); if y {} else { y = 1 } }"
    assert shape(parsed(broken).kernels["k"]) == shape(parsed(plain).kernels["k"])


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        ("let x = a < b < c", 15, "comparisons do not chain"),
        ("let x = 1.0f", 9, "numbers take no suffix"),
        ("let x = 1e999", 9, "too large"),
        ("let x = 99999999999999999999", 9, "64 bits"),
        ("let x = a ** 2", 11, "pow(a, b)"),
        ("# note", 1, "a comment starts with `//`"),
        ("let x = a \u2212 b", 11, "plain minus"),
        ('print("x)', 7, "does not end"),
        ("let for = 1", 5, "reserved word"),
        ("let x", 6, "expected `=`"),
        ("var x", 6, "needs a type or a value"),
        ("return 1", 8, "takes no value"),
        ("f(x) = 1", 1, "only a name or a slice"),
        ("x[0:4:2:1] = 1", 8, "expected `,` or `]`"),
        ("let x = ctx.block", 9, "ctx.block.x"),
        ("let x = threadIdx.x", 9, "ctx.thread"),
        ("if a and b {}", 6, "&&"),
        ("for i in range() {}", 10, "1 to 3 arguments"),
        ("let x = 1_000", 9, "write `1000`"),
        ("if not a {}", 8, "write `!`"),
        ("let x = a if c else b", 11, "where(condition, a, b)"),
        ("k--", 4, "x -= 1"),
        ("x[0 : + 4] = 1", 7, "`:+` has no space"),
        ("let x = max(t, axis=1)", 20, "arguments have no names"),
        ("let x = reshape(t, [4, 8])", 20, "no lists"),
        ("let x = t[:, :].to(f16)", 9, "`f16(t[:, :])`"),
        ("let x = tl.exp(t)", 9, "leave out `tl.`"),
        ("tl.store(p, x)", 1, "assign a slice"),
        ("let x = tile<f32>[4, 8]", 9, "a type is not a value"),
        ("let x = sum<ctx.lane>(a)", 9, "`sum<over ctx.lane>(x)`"),
        ("let x = shfl<16>(a)", 9, "`shfl<xor 16>(v)`"),
        ("__shared__ float s[32]", 12, "declare a tile"),
        ("fn f(x) = x", 1, "outside any kernel"),
        ("else {}", 1, "follows no `if`"),
        ("let x = " + "(" * 70 + "1" + ")" * 70, 73, "64 levels"),
        ("if a { " * 70, 449, "64 levels"),
    ],
)
def test_mistakes(line, column, message):
    with pytest.raises(CompileError) as caught:
        parsed(f"kernel k() {{\n{line}\n}}")
    assert str(caught.value).startswith(f"test.ph:2:{column}: error: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kernel k() {\n\nkernel j() {}", "test.ph:1:12: note: this `{` is still open"),
        ("fn f() = 1\nkernel f() {}", "`f` is defined twice"),
        ("kernel k(x: f32, x: f32) {}", "two parameters called `x`"),
        ("fn f(x) { return x }", "`fn f(x) = x * x`"),
        ("@triton.jit\ndef k(x): pass", "import `phobos.lang`"),
        ("kernel k(float* X) {}", "`X: tensor<f32>[N]`"),
        ("kernel k(X: *f32) {}", "no pointers"),
        ("fn f(x: f32) = x", "have no types"),
        ("@launch(64) fn f() = 1", "attributes belong to a kernel"),
    ],
)
def test_mistakes_in_definitions(text, message):
    with pytest.raises(CompileError) as caught:
        parsed(text)
    assert message in str(caught.value)


def test_pasted_colour_codes_are_named_and_not_echoed():
    with pytest.raises(CompileError, match=r"U\+001B") as caught:
        parsed("\x1b[31mkernel k() {}")
    assert "\x1b" not in str(caught.value)


def test_a_program_pickles():
    program = parsed(PROGRAM)
    assert pickle.loads(pickle.dumps(program)).kernels == program.kernels


def test_a_file_cut_anywhere_parses_or_is_refused():
    rng, refused = random.Random(0), 0
    for path in EXAMPLES:
        text = path.read_text()
        for end in rng.sample(range(text.index("\nkernel") + 2, len(text) - 2), 10):
            try:
                parsed(text[:end])
            except CompileError as error:
                refused += error.diagnostic.span.line <= text.count("\n", 0, end) + 1
    assert refused > 9 * len(EXAMPLES)
