"""What is known of a float: its sign and size, and where its last bits matter."""

import pytest
from support.passes import job_of

from phobos.analysis.magnitudes import is_at_most_one, is_never_negative
from phobos.analysis.precision import APPROXIMATE, Precision


def computed(steps):
    """The kernel, and its values by name. Each step is an elementwise one, and they start from x and y."""
    body = "\n".join(f"{step.replace(' = ', ' = tile.elementwise ')} : f32[8, 8]" for step in steps.split(" | "))
    kernel = job_of(f"""func.func @test(%X: global f32[16, 8], %Z: global f32[8, 8]) {{
      %x = tile.load %X[i32(0), i32(0)] : f32[8, 8]
      %y = tile.load %X[i32(8), i32(0)] : f32[8, 8]
      {body}
      tile.store %Z[i32(0), i32(0)], %z
    }}""").kernel
    return kernel, {value.name_hint: value for op in kernel.func.walk() for value in op.results}


@pytest.mark.parametrize(
    ("steps", "holds"),
    [
        ("%z = mul %x, %x", True),
        ("%e = exp %x | %z = add %e, f32(1.0)", True),
        ("%z = mul %x, %y", False),
        ("%e = exp %x | %z = add %e, f32(-1.0)", False),
    ],
)
def test_what_is_never_negative(steps, holds):
    assert is_never_negative(computed(steps)[1]["z"]) == holds


@pytest.mark.parametrize(
    ("steps", "holds"),
    [
        ("%top = max %x, %y | %d = sub %x, %top | %z = exp %d", True),
        ("%top = max %x, %y | %d = sub %x, %top | %s = mul %d, f32(2.0) | %z = exp2 %s", True),
        ("%top = max %x, %y | %d = sub %x, %top | %s = mul %d, f32(-2.0) | %z = exp2 %s", False),
        ("%low = min %x, %y | %d = sub %x, %low | %z = exp %d", False),
    ],
)
def test_what_is_at_most_one(steps, holds):
    assert is_at_most_one(computed(steps)[1]["z"]) == holds


@pytest.mark.parametrize(
    ("rest", "cancels", "steps"),
    [
        ("%z = add %q, %y", False, False),
        ("%top = max %q, %y | %d = sub %q, %top | %z = exp %d", True, False),
        ("%z = max %q, f32(0.0)", False, False),  # a clamp
        ("%s = add %q, %y | %z = floor %s", False, True),
        ("%d = sub %y, %q | %z = sqrt %d", False, True),
    ],
)
def test_where_the_last_bits_of_a_quotient_matter(rest, cancels, steps):
    kernel, values = computed(f"%q = div %x, %y | {rest}")
    precision = Precision(kernel)
    assert (values["q"] in precision.cancelling, values["q"] in precision.stepping) == (cancels, steps)


def test_an_approximations_error_is_carried_by_arithmetic_but_not_by_a_choice():
    kernel, values = computed("%e = exp %x | %s = add %e, %y | %z = max %s, %y")
    assert Precision(kernel).carrying_errors_of(APPROXIMATE) == {values["e"], values["s"]}
