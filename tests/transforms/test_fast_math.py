"""The passes that may change a last bit."""

from support.passes import after

from phobos.transforms.contraction import contract_multiplies
from phobos.transforms.division import approximate_divisions


def on_tiles(*steps):
    """The steps make %z from %x and %y."""
    body = "\n".join(f"{step.replace(' = ', ' = tile.elementwise ')} : f32[8, 8]" for step in steps)
    return f"""func.func @test(%X: global f32[16, 8]) {{
      %x = tile.load %X[i32(0), i32(0)] : f32[8, 8]
      %y = tile.load %X[i32(8), i32(0)] : f32[8, 8]
      {body}
      tile.store %X[i32(0), i32(0)], %z
    }}"""


def test_a_product_whose_one_user_is_a_sum_is_contracted():
    after(contract_multiplies, on_tiles("%p = mul %x, %y", "%z = add %p, %y")).has("mul .. {tile.contract}")


def test_a_product_with_a_second_user_is_exact():
    ir = after(contract_multiplies, on_tiles("%p = mul %x, %y", "%s = add %p, %y", "%z = div %s, %p"))
    ir.has("mul .. {tile.exact}")


def test_a_quotient_of_an_approximation_is_approximate():
    ir = after(approximate_divisions, on_tiles("%e = exp %y", "%d = add %e, f32(1.0)", "%z = div %x, %d"))
    ir.has("div .. {tile.approximate, tile.divisor_at_least_one}")


def test_a_quotient_that_is_stored_or_floored_is_exact():
    after(approximate_divisions, on_tiles("%z = div %x, %y")).has("div .. {tile.exact}")
    after(approximate_divisions, on_tiles("%e = exp %y", "%q = div %x, %e", "%z = floor %q")).has("div .. {tile.exact}")


def test_a_quotient_that_is_sorted_or_is_moved_and_then_floored_is_exact():
    quotient = "%e = exp %y", "%d = add %e, f32(1.0)", "%q = div %x, %d"
    for last in (
        "%z, %at = tile.sort ascending %q {axis = -1} : f32[8, 8], i32[8, 8]",
        "%at = tile.iota {axis = -1} : i32[8, 8]\n%t = tile.take %q, %at {axis = -2} : f32[8, 8]\n%z = FLOOR",
        "%t = tile.flip %q {axis = -1} : f32[8, 8]\n%z = FLOOR",
    ):
        text = on_tiles(*quotient).replace("tile.store", f"{last}\ntile.store")
        after(approximate_divisions, text.replace("FLOOR", "tile.elementwise floor %t : f32[8, 8]")).has("tile.exact")


def test_a_product_that_a_maximum_may_cancel_is_contracted_only_if_it_never_rounds():
    def before_a_maximum(factor):
        steps = f"%p = mul %x, f32({factor})", "%s = sub %y, %p", "%z = max %s, %y"
        return after(contract_multiplies, on_tiles(*steps))

    before_a_maximum(3.0).has("mul .. {tile.exact}")
    before_a_maximum(2.0).has("mul .. {tile.exact}")  # which may overflow
    before_a_maximum(0.5).has("mul .. {tile.contract}")


def test_a_plain_sum_inside_an_exponential_is_contracted_but_a_difference_is_not():
    def inside_exp(fn):
        return after(contract_multiplies, on_tiles("%p = mul %x, %y", f"%s = {fn} %p, %y", "%z = exp %s"))

    inside_exp("add").has("mul .. {tile.contract}")
    inside_exp("sub").has("mul .. {tile.exact}")
