"""A wild program while it is written: its parameters, the numbers in them, and its text."""

import itertools
import math
import random

from fuzz.program import Contents, Program, Statement, Tensor
from fuzz.world import ALIGNED_PLACEMENTS, PLACEMENTS

INF, NAN, MOST = math.inf, math.nan, 3.4028234663852886e38
MASKS = (-INF, -INF, -1e4, -1e9, -1e9, -1e30, -1e30, -MOST)
TAME_SCALES = (0.125, 0.18034, 0.7, 1.0, 3.0, 41.0, 0.1, 7.0, 49.0)
WILD_SCALES = (1e6, 1e-6, 1e20, 1e-20, 1e30, 1e-30, 2.0**124, 2.0**-124, 3e38, 1e-39, 0.0, INF)
EXTREMES = (INF, -INF, NAN, -0.0, MOST, -MOST, 1e30, -1e30, 1e9, -1e9, 1e-30, 1e-39, -1e-45, 65504.0, 65520.0, 0.5)
EXTREMES += (2.5, -1.5, 2.0**24, 2.0**31, -(2.0**31), 88.5, -104.0, 1 + 2.0**-23, 1 + 2.0**-11)
EDGES_32 = (2**31 - 1, -(2**31), 2**31 - 5, 7 - 2**31, 2**30, -1, 65536, 46341)


def literal(number):
    return "(0.0 * inf)" if math.isnan(number) else repr(number)


def statements(lines):
    """The tree of lines, of which those that open or close a block end in a brace."""
    block = []
    for line in lines:
        if line == "}":
            break
        if line.endswith("{"):
            block.append(Statement(line[:-2], (), (statements(lines),)))
        elif line:
            block.append(Statement(line))
    return tuple(block)


class Draft:
    """Tiles are `R` by `C`, and the left operand of a dot is `R` by `D`."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        # Friendly programs have the sizes and the alignment that reach TMA and `wgmma`.
        self.friendly = self.chance(0.55)
        if self.friendly:
            self.rows, self.threads = self.pick(*[(64, 128)] * 7, (128, 256))
            self.columns, self.depth = self.pick(16, 16, 32), self.pick(16, 16, 32)
        else:
            self.rows, self.threads = self.pick((16, 32), (16, 64), (32, 128), (16, 256), (5, 32), (24, 96))
            self.columns, self.depth = self.pick(16, 16, 32, 24, 7), self.pick(16, 16, 32, 12)
        self.half = self.pick("f16", "f16", "f16", "bf16", "bf16", "f16" if self.friendly else "f32")
        self.iterations = self.pick(2, 3)
        self.length = self.iterations * self.columns - self.pick(0, 0, 0, 8 if self.friendly else 3)
        self.ctas = 1
        self.header = [f"@const(R = {self.rows}, C = {self.columns}, D = {self.depth})"]
        self.tensors, self.scalars, self.types = [], {"N": self.length}, {}
        self._numbers = itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        """One of these. A function is called, so that only the chosen one declares parameters."""
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def tensor(self, prefix, dtype, shape, bound=3, constant_shape=False, **contents):
        is_aligned = self.chance(0.9 if self.friendly else 0.5)
        placement = "dense" if constant_shape else self.pick(*(ALIGNED_PLACEMENTS if is_aligned else PLACEMENTS))
        contents = Contents(self.rng.randrange(2**16), **contents)
        name, constant_shape = self.name(prefix), constant_shape or self.chance(0.2)
        self.tensors.append(Tensor(name, dtype, tuple(shape), bound, placement, constant_shape, contents=contents))
        return name

    def scalar(self, number, dtype=None):
        name = self.name("a")
        self.scalars[name], self.types[name] = number, dtype or ("f32" if isinstance(number, float) else "i32")
        return name

    def number(self, number):
        """As a literal or as a parameter."""
        return literal(number) if self.chance(0.35) else self.scalar(number)

    def scale(self, wildness=0.3):
        size = self.pick(*(WILD_SCALES if self.chance(wildness) else TAME_SCALES))
        return self.number(NAN if self.chance(wildness / 30) else size * self.pick(1, 1, 1, -1))

    def extremes(self, share=0.1):
        """Arguments of `tensor`."""
        return {"specials": tuple(self.rng.sample(EXTREMES, self.pick(1, 2, 6))), "share": share}

    def wild_tensor(self, shape, dtype="f32"):
        unit = self.pick(1.0, 1.0, 1.0, 0.5, 0.1, 41.0, 1e9, 1e30, 1e-30, 1e-41, 1e37)
        return self.tensor(
            "In", dtype, shape, self.pick(3, 9, 100), unit=unit, **self.extremes(self.pick(0, 0.02, 0.2))
        )

    def operand(self, shape, wildness=0.3):
        """A tensor for a dot. Its numbers have few digits, so most sums of their products are exact."""
        units = (256.0, 4096.0, 16384.0, 2.0**-12) + (2.0**40, 2.0**60, 2.0**-60) * (self.half != "f16")
        unit = self.pick(*units) if self.chance(wildness) else self.pick(1.0, 1.0, 0.25)
        specials = {}
        if self.chance(wildness / 3):
            specials = {"specials": (self.pick(INF, -INF, NAN, -0.0, 65504.0),), "share": 0.004}
        return self.tensor("In", self.half, shape, self.pick(1, 3, 3), unit=unit, **specials)

    def scores(self, wildness=0.3):
        """A dot that moves along with the counter `j`."""
        left = self.operand((self.rows, self.depth), wildness)
        if self.chance(0.75):
            return f"dot_t({left}[0 :+ R, 0 :+ D], {self.operand((self.length, self.depth), wildness)}[j :+ C, 0 :+ D])"
        return f"dot({left}[0 :+ R, 0 :+ D], {self.operand((self.depth, self.length), wildness)}[0 :+ D, j :+ C])"

    def output(self, dtype="f32", prefix="Out"):
        """A new tensor's tile for the iteration `j`."""
        return f"{self.tensor(prefix, dtype, (self.rows, self.length))}[0 :+ R, j :+ C]"

    def row_output(self, prefix="Out"):
        return f"{self.tensor(prefix, 'f32', (self.rows, self.iterations))}[0 :+ R, j / C :+ 1]"

    def loop(self):
        return f"for{self.pick(*[''] * 9, '<unroll 2>')} j in range(0, N, C) {{"

    def program(self, family, text):
        attributes = self.pick(*[()] * 7, ("@pipeline(off)",), ("@pipeline(2)",))
        body = statements(line.strip() for line in text.splitlines())
        scalars = tuple(self.scalars.items())
        settings = {"family": family, "header": tuple(self.header), "types": tuple(self.types.items())}
        return Program(self.threads, attributes, tuple(self.tensors), scalars, body, (self.ctas, 1), **settings)
