"""What a program being generated has so far: its settings, its tensors and the names in scope."""

import itertools
import random
from dataclasses import dataclass, replace

from fuzz.program import EXACT, Tensor

ODD_SIZES = (1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 40, 48, 50)
ODD_THREADS = (32, 32, 64, 96, 128, 160, 256, 512, 1024)
ALIGNED_PLACEMENTS = ("dense", "framed", "framed")
PLACEMENTS = ("dense", "dense", "framed", "shifted", "odd pitch", "transposed", "strided", "reversed")
STORED_BOUND = 100  # of every value in a tensor that is both read and written


@dataclass
class Variable:
    """A tile or a scalar. Its magnitude stays within `bound`, even in a loop and after any shrinking.

    Plain assignments stay within `base`. Each accumulation pays for all of its iterations out of `spare`.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    base: int
    spare: int = 0
    mutable: bool = True

    def __post_init__(self):
        self.bound = self.base + self.spare


@dataclass(frozen=True)
class Counter:
    name: str
    step: int
    bound: int


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        # Friendly programs have the sizes and the alignment that reach TMA and `wgmma`.
        self.friendly = rng.random() < 0.5
        if self.friendly:
            rows = rng.choice((64, 64, 64, 128))
            self.sizes = (rows, *rng.choices((16, 32, 32, 64) if rows == 64 else (16, 32), k=2))
            self.threads = rng.choice((128, 128, 256) if rows == 64 else (128, 256, 256))
            self.dtypes = (rng.choice(("f16", "f16", "bf16")), "f32", rng.choice(("f16", "f32", "f32", "i32", "i8")))
        else:
            self.sizes = tuple(rng.choices(ODD_SIZES, k=3))
            self.threads = rng.choice(ODD_THREADS)
            self.dtypes = ("f32", *rng.sample(sorted(EXACT), 2))
        self.tensorcore = rng.choice((None,) * 5 + ("f16", "f16", "bf16", "tf32"))
        self.grid = rng.choice(((1, 1), (1, 1), (2, 1), (1, 2), (3, 1), (2, 2)))
        self.scalars = {f"s{i}": rng.randint(-3, 9) for i in range(2)}
        self.tensors = {}
        self.inputs, self.slabs = [], []
        self.variables, self.counters = [], []
        self.iterations = 1  # the most times that the current statement can run
        self.in_loop = False
        self._numbers = itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def name(self, prefix):
        name = f"{prefix}{next(self._numbers)}"
        return f"{name}_" if name in ("u1", "u2", "u4", "i2", "i4") else name  # which would hide a type of field

    def dtype(self):
        return self.rng.choice(self.dtypes)

    def shape(self):
        rows, columns = self.rng.sample(self.sizes, 2)
        if self.friendly and self.chance(0.7):
            rows, columns = self.sizes[0], self.rng.choice(self.sizes[1:])
        return self.pick({(rows, columns): 8, (rows, 1): 1, (1, columns): 1})

    def tensor(self, prefix, dtype, shape, bound):
        aligned = self.chance(0.9 if self.friendly else 0.3)
        placement = self.rng.choice(ALIGNED_PLACEMENTS if aligned else PLACEMENTS)
        tensor = Tensor(self.name(prefix), dtype, tuple(shape), bound, placement, constant_shape=self.chance(0.15))
        tensor = replace(tensor, divisor=self.pick({0: 12, 1: 1, 3: 1}), is_optional=self.chance(0.1))
        self.tensors[tensor.name] = tensor
        return tensor

    def ragged(self, size):
        """An extent near `size`, so that some tiles are whole and some are cut."""
        if self.friendly and self.chance(0.7):
            return max(8, size + self.rng.choice((-8, 0, 0, 16)))
        return max(1, size + self.rng.randint(-min(9, size // 2), 3))

    def input(self, dtype, shape):
        """A tensor that nothing writes, with room for a few tiles of this shape."""
        known = [tensor for tensor in self.inputs if tensor.dtype == dtype]
        if known and self.chance(0.15 + 0.1 * len(self.inputs)):
            return self.rng.choice(known)
        leading = self.rng.choice(((), (), (), (2,), (2, 3)))
        sizes = [self.ragged(size * self.rng.randint(2, 4)) if size > 1 else self.rng.randint(1, 3) for size in shape]
        self.inputs.append(self.tensor("In", dtype, (*leading, *sizes), self.rng.choice((2, 3, 9))))
        return self.inputs[-1]

    def slab(self):
        """A tensor with a matrix for each CTA, which may read and write all of its own."""
        if self.slabs and self.chance(0.75):
            return self.rng.choice(self.slabs)
        if self.slabs and self.chance(0.4):
            first = self.slabs[0]
            tensor = replace(first, name=self.name("Same"), alias=first.name)
            self.tensors[tensor.name] = tensor
        else:
            side = max(self.sizes)
            tensor = self.tensor("Own", self.dtype(), (*self.grid, self.ragged(2 * side), self.ragged(side)), 5)
        self.slabs.append(tensor)
        return tensor
