"""The layout algebra and the plans for shuffles, checked by enumeration on random layouts."""

import math
import random

import numpy as np
import pytest

from phobos.layout.algebra import CTA, LANE, REGISTER, WARP, compose, invert, join, reshape, resize, slice_steps, split
from phobos.layout.blocked import blocked
from phobos.layout.mma import fragments
from phobos.layout.registers import COL, ROW, Layout, Mode, points
from phobos.layout.shuffles import plan_shuffles


def held(layout, rank):
    """[cta, warp, lane, register, axis]: the coordinates that each register holds."""
    register, lane, warp, cta = (points(modes, rank) for modes in layout.levels)
    return cta[:, None, None, None] + warp[:, None, None] + lane[:, None] + register


def flat(layout, shape):
    """[cta, warp, lane, register]: each element's place in row-major order, and -1 for padding."""
    coordinates = held(layout, len(shape))
    index = np.ravel_multi_index(np.moveaxis(coordinates, -1, 0), shape, mode="clip")
    return np.where((coordinates < shape).all(-1), index, -1)


def random_layout(rng, rank):
    """With replicas, sizes of 3 and 5, and all four levels. Also gives its extents."""
    sizes = [rng.choices([2, 2, 2, 3, 5], k=rng.randrange(4)), [2] * 5]
    sizes += [rng.choices([2, 3], k=rng.randrange(3)), [2] * rng.randrange(2)]
    digits = [(level, index) for level in range(4) for index in range(len(sizes[level]))]
    shape, modes = [1] * rank, {}
    for level, index in rng.sample(digits, len(digits)):
        size, axis = sizes[level][index], rng.randrange(-rank, 0)
        if level and rng.random() < 0.15:
            modes[level, index] = Mode(size)
        else:
            modes[level, index] = Mode(size, axis, shape[axis])
            shape[axis] *= size
    return Layout(*(tuple(modes[at, i] for i in range(len(sizes[at]))) for at in range(4))), tuple(shape)


def random_shape(rng, elements):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([size for size in range(1, 65) if elements % size == 0]))
        elements //= shape[-1]
    return (elements, *shape)


def test_the_inverse_finds_the_first_holder_of_each_element():
    rng = random.Random(0)
    for _ in range(100):
        layout, shape = random_layout(rng, rng.randint(1, 3))
        elements = flat(layout, shape).ravel()
        holders = held(compose(layout, invert(layout, len(shape))), 4)
        numbers = np.ravel_multi_index([holders[..., at] for at in (CTA, WARP, LANE, REGISTER)], holders.shape[:4])
        assert np.array_equal(numbers.ravel(), np.unique(elements, return_index=True)[1][elements])


def test_a_reshape_leaves_each_element_in_its_register():
    rng, passed = random.Random(1), 0
    for _ in range(600):
        layout, extents = random_layout(rng, rng.randint(1, 3))
        shape = tuple(rng.randint(1, size) if rng.random() < 0.2 else size for size in extents)
        new_shape = random_shape(rng, math.prod(shape))
        if reshaped := reshape(layout, shape, new_shape):
            passed += 1
            assert reshaped.is_one_to_one()
            assert np.array_equal(flat(reshaped, new_shape), flat(layout, shape))
            assert shape != extents or reshape(reshaped, new_shape, shape) == layout
        else:
            assert shape != extents or math.prod(shape).bit_count() > 1, "powers of two always reshape"
    assert passed > 300


def test_splitting_and_joining_undo_each_other():
    accumulator = fragments(128, 96, 8, 1)
    groups = split(accumulator, (128, 96), COL, 32)
    assert np.array_equal(flat(groups, (128, 3, 32)), flat(accumulator, (128, 96)))
    assert join(groups, (128, 3, 32), COL) == accumulator
    assert join(groups, (128, 3, 32), ROW) == reshape(accumulator, (128, 96), (384, 32))


def test_no_layout_comes_of_a_cut_inside_a_digit_or_of_padding_between_rows():
    assert split(fragments(128, 96, 8, 1), (128, 96), COL, 3) is None
    assert join(fragments(128, 96, 8, 1), (128, 90), COL) is None


@pytest.mark.parametrize("part", [(128, 64), (64, 256), (32, 8), (128, 256)])
@pytest.mark.parametrize("given", [fragments(128, 256, 8, 1), fragments(128, 64, 2, 4), blocked((128, 256), 8, COL, 8)])
def test_a_slice_is_some_of_the_registers_if_the_threads_repeat_within_it(part, given):
    whole, starts = (128, 256), (128 - part[0], 256 - part[1])
    of_each_thread = [set(map(tuple, own)) for own in held(given, 2).reshape(256, -1, 2).tolist()]
    layout = resize(given, part, slice_steps(whole, starts, part))
    if layout is None:
        assert any((row % part[0], col % part[1]) not in own for own in of_each_thread for row, col in own)
        return
    assert set(flat(layout, part).ravel()) == set(range(math.prod(part)))
    for own, sliced in zip(of_each_thread, (held(layout, 2) + starts).reshape(256, -1, 2).tolist(), strict=True):
        assert own.issuperset(map(tuple, sliced))


def run(plan, source, registers):
    """What the plan makes of [cta, warp, lane, register] values."""
    thread = np.arange(source.shape[1] * 32).reshape(-1, 32)

    def swapped(words, swaps):
        for swap in swaps:
            takes = (thread // swap.thread_bit % 2 == 1)[..., None]
            words = {at: np.where(takes, words[swap.partner(at)], word) for at, word in words.items()}
        return words

    sent = {at: source[..., [at + offset for offset, _ in plan.word]] for at in plan.words_sent()[0]}
    sent = swapped(sent, plan.before)
    lane = sum((thread // bit % 2 * lane_bit for bit, lane_bit in plan.lane), 0 * thread)
    received = {read.target: sent[read.source][:, thread // 32, lane ^ read.lane_xor] for read in plan.reads}
    target = np.full((*source.shape[:3], registers), -2)
    for at, word in swapped(received, plan.after).items():
        target[..., [at + offset for _, offset in plan.word]] = word
    return target


def rearranged(rng, layout):
    """The same elements in each warp, in other registers and lanes, with more or fewer replicas."""
    digits = []
    for mode in layout.register + layout.lane:
        size, stride = mode.size, mode.stride
        for prime in (2, 3, 5):
            while mode.axis and size % prime == 0:
                digits.append(Mode(prime, mode.axis, stride))
                size, stride = size // prime, stride * prime
    rng.shuffle(digits)
    lane = [digit for digit in digits if digit.size == 2][: rng.choice([3, 5, 5])]
    register = [digit for digit in digits if digit not in lane]
    lane += [Mode(2)] * (5 - len(lane))
    return Layout(tuple(register), tuple(rng.sample(lane, 5)), layout.warp, layout.cta)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_shuffles_bring_every_element_to_its_place(bits):
    rng, planned = random.Random(bits), 0
    for _ in range(150):
        source, shape = random_layout(rng, 2)
        target = rearranged(rng, source)
        if plan := plan_shuffles(source, target, 2, bits):
            planned += 1
            assert np.array_equal(run(plan, flat(source, shape), target.registers), flat(target, shape))
            assert plan.shuffles <= target.registers
        else:
            assert math.prod(shape).bit_count() > 1
    assert planned > 100


def test_a_plan_between_any_two_layouts_is_right():
    """With padding, and with warps that are replicas in only one of the two."""
    planned = 0
    for shape in (1, 64), (3, 20), (8, 8), (16, 48), (40, 1), (64, 64):
        layouts = [blocked(shape, 4, axis, run) for axis in (ROW, COL) for run in (1, 2, 4)]
        layouts += [Layout(one.register, one.lane, (Mode(4),)) for one in (blocked(shape, 1), blocked(shape, 1, ROW))]
        layouts.append(fragments(shape[0], -(-shape[1] // 16) * 16, 4, 1))
        for source in layouts:
            for target in layouts:
                if plan := plan_shuffles(source, target, 2, 16):
                    planned += source != target
                    found, wanted = run(plan, flat(source, shape), target.registers), flat(target, shape)
                    assert np.array_equal(found[wanted >= 0], wanted[wanted >= 0])
    assert planned > 50


def test_no_shuffle_crosses_warps_or_ctas():
    lanes, rows, more_rows = (Mode(32, COL, 1),), (Mode(2, ROW, 1),), (Mode(2, ROW, 2),)
    assert plan_shuffles(Layout(rows, lanes, more_rows), Layout(more_rows, lanes, rows), 2, 32) is None
    assert plan_shuffles(Layout(rows, lanes, (), more_rows), Layout(more_rows, lanes, (), rows), 2, 32) is None


def test_narrow_neighbours_share_a_shuffle():
    source = Layout((Mode(2, COL, 1), Mode(2, COL, 64)), (Mode(32, COL, 2),), ())
    target = Layout((Mode(4, COL, 1),), (Mode(32, COL, 4),), ())
    assert [plan_shuffles(source, target, 1, bits).shuffles for bits in (32, 16)] == [4, 2]
