"""A quick batch of wild programs, and tests that their judge is both fair and strict."""

import itertools
import time
import zlib
from functools import partial

import numpy as np
import pytest
from fuzz import compare as comparing
from fuzz.compare import SLOW, TOO_BIG, Judge, compare, run
from fuzz.families import WILD, generate
from fuzz.program import Case, Contents, Tensor
from fuzz.wild import intervals
from fuzz.wild.draft import EXTREMES

import phobos

f32 = np.float32


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize("family", WILD)
def test_wild_programs_give_what_the_language_allows(device, family):
    """Each device has its own seeds."""
    first = 1000 * (zlib.crc32(device.encode()) % 1000)
    for seed in range(first, first + WILD[family][1] // 3):
        case = generate(seed, (family,)).case()
        fault = compare(case, device)
        command = f"make fuzz ARGS='--device {device} --family {family} --seed {seed} --count 1'"
        assert not fault or fault.kind == TOO_BIG, f"{command}\n{case.source}{fault.detail}"


@pytest.mark.parametrize("family", ["attention", "softmax", "factors", "quotients", "names"])
def test_the_model_pins_most_results_down(family):
    shares = []
    for seed in range(15):
        case = generate(seed, (family,)).case()
        on_cpu, _ = run(phobos.parse(case.source).test, case, "cpu")
        judge = Judge(case, on_cpu)
        assert not judge.fault(on_cpu, "wrong")
        for name, want in judge.wanted.items():
            if name.startswith("Out") and isinstance(want, intervals.Floats):
                is_narrow = np.isclose(want.low, want.high, rtol=0.02, atol=0.02) & ~want.can_be_nan
                shares.append(np.mean(is_narrow | np.isnan(want.low)))
    assert np.mean(shares) > 0.75


def accepts(body, result, **contents):
    """Whether the model lets `body` store `result(X)` to `Out`. It is a pair if the body also stores to `Seen`."""
    tensors = [Tensor(name, "f32", (4, 16), 99, contents=Contents(**contents)) for name in ("X", "Out", "Seen")]
    source = f"kernel test({', '.join(tensor.declaration() for tensor in tensors)}) {{ let x = X[:, :]; {body} }}"
    case = Case(source, tuple(tensors), (), (1, 1), "names")
    got = comparing.arguments(case)
    with np.errstate(all="ignore"):
        results = result(got["X"])
    for name, values in zip(("Out", "Seen"), results if "Seen" in body else [results], strict=False):
        got[name][...] = values
    return not Judge(case, None).fault(got, "wrong")


def fma(a, b, c):
    return (a.astype(float) * float(f32(b)) + c).astype(f32)


def test_only_a_product_with_one_user_may_be_fused():
    fused, rounded = (lambda x: fma(x, 0.7, -x)), (lambda x: x * f32(0.7) - x)
    assert accepts("Out[:, :] = x * 0.7 - x", fused) and accepts("Out[:, :] = x * 0.7 - x", rounded)
    shared = "let t = x * 0.7; Out[:, :] = where(t < inf, t - x, 0.0)"
    assert accepts(shared, rounded) and not accepts(shared, fused)


def test_the_maximum_cancels_even_if_it_is_not_known():
    body = "let t = exp(x); Out[:, :] = t - rowmax(t)"

    def below(x, excess):
        return np.exp(x) * f32(1 + excess) - np.exp(x).max(1, keepdims=True)

    assert accepts(body, partial(below, excess=0), unit=0.1)
    assert not accepts(body, partial(below, excess=2**-23), unit=0.1)


def test_all_users_of_a_name_see_the_value_that_was_stored():
    body = "let t = exp(x); Seen[:, :] = t; Out[:, :] = -t"

    def other(x):
        return np.nextafter(np.exp(x), f32(0))

    assert accepts(body, lambda x: (-other(x), other(x)), unit=0.1)
    assert not accepts(body, lambda x: (-other(x), np.exp(x)), unit=0.1)


def test_a_quotient_is_approximate_only_where_that_cannot_show():
    def rough(x):
        return x * (1 / f32(41))

    assert accepts("Out[:, :] = f16(x / 41.0)", lambda x: rough(x).astype(np.float16), unit=41)
    assert not accepts("Out[:, :] = f16(floor(x / 41.0))", lambda x: np.floor(rough(x)), unit=41)


def test_a_nan_an_infinity_and_the_sign_of_zero_all_count():
    for special, wrong in (np.nan, np.inf), (np.inf, np.nan), (-0.0, 0.0), (3e38, np.inf):
        contents = {"specials": (special,), "share": 1.0}
        assert accepts("Out[:, :] = x * 0.5", lambda x: x * f32(0.5), **contents)
        assert not accepts("Out[:, :] = x * 0.5", partial(np.full_like, fill_value=wrong), **contents)


def truncated_sum(terms):
    """As tensor cores add: the terms are cut to 25 bits below the largest, and the sum is rounded toward zero."""
    unit = np.ldexp(1.0, np.frexp(abs(terms).max(1, keepdims=True))[1] - 25)
    total = (np.trunc(terms / unit) * unit).sum(1)
    return np.where(total < 0, *intervals.outward(total, total)[::-1])


@pytest.mark.parametrize("mask", [0.0, -1e4, -1e9, -1e30, -intervals.LARGEST])
def test_a_sum_may_have_any_order_and_be_truncated(mask):
    rng = np.random.default_rng(0)
    terms = (rng.standard_normal((500, 16)) * 10.0 ** rng.integers(-3, 6, (500, 1))).astype(f32)
    terms[:, 0] += f32(mask)
    with np.errstate(all="ignore"):
        want = intervals.row_sum(intervals.exactly(terms))
        orders = [rng.permuted(terms, axis=1).cumsum(1)[:, -1] for _ in range(5)]
        for total in *orders, truncated_sum(terms.astype(float)):
            assert want.allows(total[:, None]).all()


@pytest.mark.parametrize(
    ("on_intervals", "on_numbers"),
    [
        (intervals.add, np.add),
        (intervals.multiply, np.multiply),
        (partial(intervals.divide, is_rough=False), np.divide),
        (intervals.maximum, np.fmax),
    ],
)
def test_an_interval_holds_the_results_of_all_numbers_in_its_operands(on_intervals, on_numbers):
    rng = np.random.default_rng(0)
    numbers = rng.choice(np.array([*EXTREMES, 0.0, -1.0], f32), (2, 3, 20000))
    operands = [
        intervals.Floats(np.fmin.reduce(x), np.fmax.reduce(x), np.isnan(x).any(0), np.zeros(x.shape[1], bool))
        for x in numbers.astype(float)
    ]
    with np.errstate(all="ignore"):
        want = on_intervals(*operands)
        for a, b in itertools.product(*numbers):
            assert want.allows(on_numbers(a, b)).all()


def test_a_compile_that_does_not_end_is_a_fault(monkeypatch):
    def endless(*args, **settings):
        while True:
            time.process_time()

    monkeypatch.setattr(comparing, "COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(phobos.Kernel, "prepare", endless)
    with pytest.raises(phobos.Error, match=SLOW):
        compare(generate(0).case(), "cpu")
