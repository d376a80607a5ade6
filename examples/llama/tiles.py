"""The size of each kernel's tile.

They follow from the shapes, and are not tuned. The tuner would time a product by itself, with its weights in L2, but
in a step it reads them from memory while the launch before it ends. And a prompt of a new length should not wait.
"""

import torch

from phobos import cdiv

from .products import PLAIN

FEW_ROWS = 64  # up to here, reading the weights is the cost of a product


class Tiles:
    def __init__(self, model, dtype):
        gpu = None if model.place == "cpu" else torch.cuda.get_device_properties(model.place)
        self.is_numpy = model.device == "cpu"  # which runs one CTA after another, so it likes them few
        self.sms = gpu.multi_processor_count if gpu else 1
        self.is_hopper = bool(gpu) and gpu.major == 9
        self.element_bytes = dtype.itemsize

    def matvec(self, count, depth):
        """A CTA takes about 16384 weights, which its threads can hold while they wait for the activations.

        In a huge matrix the start hardly counts, and more rows share each read of the activations. A small one before
        attention has small CTAs, which leave that the registers to start early.
        """
        if self.is_numpy:
            return {"BN": 1 << (2**20 // depth).bit_length() >> 1}
        if not self.fuses_norm(count, depth) and 2048 < depth <= 4096:
            return {"BN": 16, "THREADS": 256}
        rows = max(2, 1 << (16384 // depth).bit_length() >> 1)
        return {"BN": min(rows, 4) if depth < count <= 4096 else rows, "THREADS": 128 if depth <= 16384 else 512}

    def fuses_norm(self, count, depth):
        """In a large product, repeating the norm in every CTA costs more than a launch of its own."""
        return count * depth < 2**27

    def matmul(self, rows, count, depth, kind):
        if self.is_numpy:
            return {"BM": 1 if rows == 1 else 64, "BN": 1024, "BK": 256}
        if rows <= FEW_ROWS and kind not in PLAIN and self.element_bytes == 2:
            return {"BM": 1 if rows == 1 else 16, "BN": 16, "BK": 1024 if rows == 1 else 512, "THREADS": 128}
        if rows <= 16:
            return {"BM": 16, "BN": 32, "BK": 256, "THREADS": 128}
        step = 64 if kind in PLAIN else 256  # whole blocks
        if self.element_bytes > 2 or not self.is_hopper:
            return {"BM": 64, "BN": 128 if kind in PLAIN else 32, "BK": step, "THREADS": 128}

        def time(width):
            """Waves of tiles. A narrow tile reads more for each product."""
            return cdiv(cdiv(rows, 128) * cdiv(count, width), self.sms) * (width + 32)

        return {"BM": 128, "BN": min((256, 192, 128, 64), key=time), "BK": step, "THREADS": 256}

    def integer(self, rows, count, depth):
        """Up to four rows go through `dp4a`, where a thread takes 64 weights from each of four rows."""
        if self.is_numpy:
            return {"BM": min(rows, 16), "BN": 256}
        if rows > 4:
            return {"BM": 16, "BN": 32, "THREADS": 128}
        if depth > 8192:
            return {"BM": rows, "BN": 16, "THREADS": 256}
        return {"BM": rows, "BN": 8, "THREADS": 64 if count > 8192 else 128 if count > 1024 else 256}

    def scaled(self):
        """A thread holds both a block's integer sums and the total, so the tile is half that of `matmul`."""
        if self.is_numpy:
            return {"BM": 128, "BN": 1024, "BK": 256}
        return {"BM": 128, "BN": 128 if self.is_hopper else 64, "BK": 128}

    def quantize(self, rows, depth, has_norm):
        """Only a norm needs a whole row in one CTA."""
        if has_norm or self.is_numpy:
            return {"BK": depth}
        return {"BK": 256} if rows <= FEW_ROWS else {"BK": 2048, "THREADS": 128}

    def widen(self):
        return {"BLOCKS": 32} if self.is_numpy else {"BLOCKS": 4, "THREADS": 128}

    def parts(self, heads):
        """Of each head's cache, so that every SM has one."""
        return min(16, cdiv(self.sms, heads))

    def prompt(self):
        side = 32 if self.element_bytes > 2 else 128 if self.is_hopper else 64
        return {"BR": side, "BC": side}

    def token(self, head_size):
        return {"BC": 128 // self.element_bytes}
