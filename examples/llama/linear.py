"""Chooses the kernels of a linear layer, by the type of its weights and the number of its rows.

weights      one row             a few rows           many rows
floats       matvec              matmul               matmul
repacked     quantize, and integer_matmul             quantize, widen, and scaled_matmul
others       matmul, which decodes each block on its way to the tensor cores
"""

import functools
from pathlib import Path

import torch

import phobos
from phobos import cdiv

from .model import Repacked
from .products import PLAIN, STORE, SWIGLU, products, repacked_products, scaled_matmul
from .tiles import FEW_ROWS

layers = phobos.load(Path(__file__).with_name("layers.ph"))


def takes_integers(matrix, rows):
    return isinstance(matrix, Repacked) and rows <= FEW_ROWS


class Linear:
    """All layers share its scratch arrays, of which there is one for each shape, type and owner."""

    def __init__(self, engine):
        self.launch, self.tiles, self.eps = engine.launch, engine.tiles, engine.model.config.eps
        self.scratch = functools.cache(lambda *shape, dtype=None, owner=None: engine.zeros(*shape, dtype=dtype))

    def __call__(self, x, matrices, y, epilogue=STORE, gain=None, scales=None):
        """The matrices lie one above the other. With a `gain`, x is normed first. With `scales`, it is `i8` already."""
        rows, depth = x.shape
        floats = functools.cache(lambda: self.normed(x, gain))
        integers = functools.cache(lambda: self.quantized(x, gain) if scales is None else (x, scales))
        widths = [len(matrix.data) // (2 if epilogue == SWIGLU else 1) for matrix in matrices]
        for matrix, part in zip(matrices, y.split(widths, dim=1), strict=True):
            count = len(matrix.data)
            if takes_integers(matrix, rows):
                kernel, tile = repacked_products(matrix.kind).integer_matmul, self.tiles.integer(rows, count, depth)
                arguments = *integers(), matrix.data, matrix.scales, part
            elif isinstance(matrix, Repacked):
                kernel, tile = scaled_matmul, self.tiles.scaled()
                arguments = *integers(), *self.widened(matrix, depth), part
            elif matrix.kind in PLAIN and rows == 1:
                kernel, tile = products(matrix.kind).matvec, self.tiles.matvec(count, depth)
                inputs = (x, gain) if self.tiles.fuses_norm(count, depth) else (floats(), None)
                arguments = *inputs, matrix.data, part, self.eps
            else:
                kernel, tile = products(matrix.kind).matmul, self.tiles.matmul(rows, count, depth, matrix.kind)
                arguments = floats(), matrix.data, part
            grid = (cdiv(rows, tile["BM"]),) if "BM" in tile else ()
            self.launch(kernel, (*grid, cdiv(count, tile["BN"])), *arguments, EPILOGUE=epilogue, **tile)

    def normed(self, x, gain):
        if gain is None:
            return x
        y = self.scratch(*x.shape)
        self.launch(layers.norm, len(x), x, gain, y, self.eps)
        return y

    def integer_scratch(self, rows, depth):
        """The quants and their scales. `scaled_matmul` takes a column of those at a time."""
        quants = self.scratch(rows, depth, dtype=torch.int8)
        if rows <= FEW_ROWS:
            return quants, self.scratch(rows, depth // 32, dtype=torch.float32)
        return quants, self.scratch(depth // 256, cdiv(rows, 4) * 4, dtype=torch.float32).T[:rows]

    def quantized(self, x, gain):
        (rows, depth), (quants, scales) = x.shape, self.integer_scratch(*x.shape)
        run, tile = depth // scales.shape[1], self.tiles.quantize(rows, depth, gain is not None)
        arguments = x, gain, quants.view(rows, -1, run), scales[..., None], self.eps
        self.launch(layers.quantize, (cdiv(depth, tile["BK"]), rows), *arguments, RUN=run, **tile)
        return quants, scales

    def widened(self, matrix, depth):
        count, blocks, tile = len(matrix.data), depth // 256, self.tiles.widen()
        quants = self.scratch(count, depth, dtype=torch.int8, owner="weights")
        scales = self.scratch(blocks, count, dtype=torch.float32, owner="weights")
        stored = (tensor.view(count // 8, 8 * blocks, -1) for tensor in (matrix.data, matrix.scales))
        by_blocks = (tensor.view(count // 8, 8, blocks, -1).transpose(1, 2) for tensor in (quants, scales.T))
        grid = cdiv(blocks, tile["BLOCKS"]), count // 8
        self.launch(repacked_products(matrix.kind).widen, grid, *stored, *by_blocks, **tile)
        return quants, scales
