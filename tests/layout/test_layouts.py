"""Layouts, checked by enumeration."""

import itertools
import math

import numpy as np
import pytest

from phobos.layout.blocked import blocked, unpadded
from phobos.layout.mma import fma_tiling, fragments, mma_tiling, wgmma_tiling
from phobos.layout.registers import COL, ROW, points
from phobos.layout.shared import SharedLayout, exchange_layout

SHAPES = [(1, 1), (1, 1000), (3, 33), (64, 64), (200, 7), (128, 256), (2, 5, 48)]


def holders(layout, rank):
    """[thread, register, axis]: the coordinates that each register of each thread holds."""
    return points(layout.thread, rank)[:, None] + points(layout.register, rank)[None]


def assert_covers(layout, shape, warps):
    held = holders(layout, len(shape))
    assert len(held) == 32 * warps
    inside = held[(held < shape).all(2)]
    replicas = math.prod(mode.size for mode in layout.thread if mode.axis is None)
    assert np.array_equal(np.bincount(np.ravel_multi_index(inside.T, shape)), np.full(math.prod(shape), replicas))


@pytest.mark.parametrize("warps", [1, 3, 4, 8, 32])
def test_a_blocked_layout_holds_each_element_equally_often(warps):
    for shape, axis, run in itertools.product(SHAPES, (ROW, COL), (1, 4, 8)):
        assert_covers(blocked(shape, warps, axis, run), shape, warps)


@pytest.mark.parametrize("warps", [1, 3, 8])
def test_so_does_one_without_padding(warps):
    for shape, run, pads_first_axis in itertools.product(SHAPES, (1, 8), (False, True)):
        layout = unpadded(shape, warps, run, pads_first_axis)
        assert_covers(layout, shape, warps)
        assert all(layout.extent(axis) == shape[axis] for axis in range(pads_first_axis - len(shape), 0))


@pytest.mark.parametrize("warps", [4, 8, 12])
def test_so_does_each_tiling_of_a_product(warps):
    for shape in [shape for shape in SHAPES if len(shape) == 2]:
        tilings = [wgmma_tiling(*shape, warps, 256), mma_tiling(*shape, warps, True), mma_tiling(*shape, warps, False)]
        for tiling in [*tilings, fma_tiling(*shape, warps, 4, 4, False), fma_tiling(*shape, warps, 1, 4, True)]:
            assert_covers(tiling.layout, shape, warps)


def test_fragments_are_those_of_the_ptx_manual():
    held = holders(fragments(64, 32, 4, 1), 2)
    for thread, register in itertools.product(range(128), range(16)):
        row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
        col = register // 4 * 8 + thread % 4 * 2 + register % 2
        assert held[thread, register].tolist() == [row, col]


def test_a_warp_reads_whole_lines_of_a_wide_tile():
    first_vectors = holders(blocked((64, 256), 8, COL, 4), 2)[:32, :4]
    assert first_vectors.reshape(-1, 2).tolist() == [[0, col] for col in range(128)]


@pytest.mark.parametrize(("cols", "bits"), [(16, 1), (32, 2), (64, 3), (192, 3)])
def test_a_swizzle_is_the_hardwares(cols, bits):
    """TMA and wgmma take an address within a panel, and flip its bits from 4 on by those from 7 on."""
    layout = SharedLayout.swizzled((16, cols), 2, COL)
    assert layout.swizzle_bytes == 16 << bits
    for row, col in itertools.product(range(16), range(cols)):
        plain = (col // layout.panel * 16 + row) * layout.swizzle_bytes + col % layout.panel * 2
        assert layout.offset_bytes(row, col) == plain ^ (plain >> 7) % (1 << bits) << 4


def test_a_transpose_goes_through_shared_memory_with_few_conflicts():
    rows = blocked((64, 64), 8, COL, 4)
    shared = exchange_layout((64, 64), 4, rows, rows.transposed())
    assert shared.wavefronts(rows) + shared.wavefronts(rows.transposed()) <= 3 * rows.registers
    assert SharedLayout.plain((64, 64), 4).wavefronts(rows.transposed()) >= 8 * rows.registers
