"""Attributes and parameters."""

import pytest
from support.checking import parsed

from phobos.diagnostics import CompileError, DoesNotFit
from phobos.dtypes import BF16, F16
from phobos.syntax import header


def header_of(attributes, constants=None, parameters="X: tensor<f32>[M, N]"):
    return header(parsed(f"\n{attributes} kernel k({parameters}) {{}}").kernels["k"], constants)


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("16, 128", (16, 32, 64, 128)),
        ("16, 100", (16, 32, 64, 100)),
        ("128, 16", (128, 16)),
        ("16, 64, 256", (16, 64, 256)),
        ("0, 4", (0, 4)),
        ("7", (7,)),
    ],
)
def test_two_rising_values_are_a_range(listed, values):
    found = header_of(f"@autotune(T in [{listed}])")
    assert (found.tuned, found.constants) == ({"T": values}, {"T": values[0]})


def test_arguments_may_be_tuned_names():
    attributes = "@launch(2 * T, 2, 64) @pipeline(S) @persistent(S) @aligned(N = T) @autotune(T in [32], S in [2])"
    found = header_of(attributes, {"T": 64, "S": 5})
    assert (found.threads, found.min_blocks, found.max_registers) == (128, 2, 64)
    assert (found.pipeline_depth, found.blocks, found.aligned) == (5, 5, {"N": 64})


def test_a_name_is_an_extent_unless_it_has_a_value():
    found = header_of("@const(D = 8)", {"M": 3}, "X: tensor<f32>[M, N, D, cdiv(D, 3)]")
    assert (found.parameters[0].shape, found.extents) == ((3, "N", 8, 3), ["N"])


def test_types_are_the_first_unless_given():
    for constants, dtype in [({}, F16), ({"T": "bf16"}, BF16)]:
        assert header_of("@types(T in [f16, bf16])", constants, "x: T").parameters[0].dtype == dtype


@pytest.mark.parametrize(
    "hint", ["@registers(a, b)", "@padstage", "@swizzle", "@swizzle(on)", "@swizzle(off)", "@cluster(X in [1, 2])"]
)
def test_hints_change_nothing(hint):
    assert {**vars(header_of(hint)), "span": None} == {**vars(header_of("")), "span": None}


@pytest.mark.parametrize(("word", "rounding"), [("", "f16"), ("wmma", "f16"), ("sync", "f16"), ("tf32", "tf32")])
def test_tensorcore(word, rounding):
    assert header_of(f"@tensorcore({word})").tensorcore == rounding


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("@autotun(T in [1])", "did you mean `@autotune`?"),
        ("@launch(100)", "multiple of 32"),
        ("@launch(2048)", "up to 1024"),
        ("@launch(64, 1, 300)", "from 16 to 255"),
        ("@launch(T)", "`T` is not a constant"),
        ("@const(EPS = 1e-5)", "a float can be a scalar parameter"),
        ("@launch(64) @launch(64)", "given twice"),
        ("@autotune(T in [])", "at least one value"),
        ("@autotune(T in [1]) @const(T = 1)", "declared twice"),
        ("@index_bits(16)", "32 or 64"),
        ("@tensorcore(fast)", "takes one of"),
        ("@pipeline(maybe)", "`on`, `off` or a count of stages"),
        ("@persistent(0)", "at least 1"),
        ("@shared(T) @global(T)", "both"),
        ("@types(T in [half])", "write `f16`"),
    ],
)
def test_mistakes(attributes, message):
    with pytest.raises(CompileError) as caught:
        header_of(attributes)
    assert caught.value.diagnostic.span.line == 2
    assert message in str(caught.value)


def test_a_constant_extent_that_breaks_a_promise_is_a_variant_to_skip():
    with pytest.raises(DoesNotFit, match="not a multiple of 16"):
        header_of("@aligned(N = 16)", {"N": 24})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [("X: tensor<f32>[N, N << 4]", "`<<` cannot be part of a size"), ("TILE: constexpr", "with `@const")],
)
def test_mistakes_in_parameters(parameters, message):
    with pytest.raises(CompileError, match=message):
        header_of("", parameters=parameters)
