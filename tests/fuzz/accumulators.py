"""Programs whose dots pass a few accumulators through nested loops and branches, and feed each other.

They are for the protocol of `tcgen05`, but run on any chip. The numbers are small and whole, so none rounds.
A long batch: `PYTHONPATH=tests python -m fuzz.accumulators FIRST_SEED COUNT [DEVICE]`.
"""

import random

import numpy as np
from fuzz.seeds import main
from support.launching import launch

import phobos
from phobos.diagnostics import DoesNotFit

HEAD = """@launch({threads}) {pipeline}
kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, {side}], F: tensor<f32>[M, 1], C: tensor<f32>[3, M, {side}],
            Flags: tensor<i32>[G], n: i32) {{
  let m = ctx.block.x * {rows}
  Flags[ctx.block.x] = i32(ctx.block.x % 2)
  let a = A[m :+ {rows}, 0 :+ {side}]{twice}
  let b = B[0 :+ {side}, :]
  let f = F[m :+ {rows}, :]
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(f"accumulators {seed}")
        self.pick = self.random.choice
        self.rows, self.threads = self.pick([(64, 128), (128, 256), (128, 128), (64, 256), (192, 384), (80, 128)])
        self.side = self.pick([16, 32, 32, 48])
        self.names = ["x", "y", "z"][: self.pick([1, 2, 2, 3])]

    def dot(self, counters):
        k = f"({' + '.join(counters) or '0'}) * {self.side} :+ {self.side}"
        loaded, chained = f"A[m :+ {self.rows}, {k}]", f"f16(clamp({self.pick(self.names)}, -1.0, 1.0))"
        twice = f"f16(clamp(dot(a, B[{k}, :]), -1.0, 1.0))"
        left = self.pick([loaded, loaded, loaded, "a", chained, twice, f"abs({loaded})"])
        right = self.pick([f"B[{k}, :]"] * 4 + ["b", f"abs(B[{k}, :])"])
        return f"{self.pick(['dot', 'dot', 'dot_t'])}({left}, {right})"

    def statement(self, counters, depth):
        x, counter = self.pick(self.names), f"i{depth}"
        kind = self.pick(["add"] * 4 + ["other"] + ["for", "for", "if", "while"][: 4 if depth < 2 else 0])
        if kind == "add":
            return self.pick(["{x} += {d}", "{x} += {d}", "{x} -= {d}", "{x} = {x} * f + {d}", "{x} = {d}"]).format(
                x=x, d=self.dot(counters)
            )
        if kind == "other":
            return self.pick([f"{x} += {self.pick(self.names)}", f"{x} = {x} - rowmax({x})", f"{x} = 0.0"])
        body = self.block([*counters, counter] if kind == "for" else counters, depth + 1)
        if kind == "for":
            return f"for {counter} in range(0, {self.pick(['n', 'n', 'ctx.block.x % 3', 'n - 3'])}) {{ {body} }}"
        if kind == "while":
            name = f"w{self.random.randrange(10**6)}"
            return f"var {name}: i32 = n + Flags[ctx.block.x]\nwhile {name} > 1 {{ {body}\n{name} /= 2 }}"
        tests = ["ctx.block.x % 2 == 0", "Flags[ctx.block.x] == 0", *(f"{name} != 1" for name in counters * 2)]
        otherwise = f" else {{ {self.block(counters, depth + 1)} }}" if self.random.random() < 0.4 else ""
        return f"if {self.pick(tests)} {{ {body} }}{otherwise}"

    def block(self, counters, depth):
        return "\n".join(self.statement(counters, depth) for _ in range(self.pick([1, 1, 2] if depth else [1, 2, 3])))

    def source(self):
        pipeline, twice = self.pick([""] * 5 + ["@pipeline(off)", "@pipeline(1)"]), self.pick(["", " * 2.0"])
        text = HEAD.format(**vars(self), pipeline=pipeline, twice=twice)
        for place, name in enumerate(self.names):
            first = self.pick(["0.0", "0.0", f"C[{place}, m :+ {self.rows}, :]"])
            text += f"var {name}: tile<f32>[{self.rows}, {self.side}] = {first}\n"
        text += self.block([], 0) + "\n"
        return text + "".join(f"C[{at}, m :+ {self.rows}, :] = {name}\n" for at, name in enumerate(self.names)) + "}"


def check(seed, device):
    writer, rng = Writer(seed), np.random.default_rng(seed)
    source, height, depth = writer.source(), 5 * writer.rows - 8, 5 * writer.side - writer.pick([0, 0, 0, 0, 2])
    shapes = (height, depth), (depth, writer.side), (height, 1), (3, height, writer.side)
    a, b, f, first = (rng.integers(-1, 2, shape).astype(kind) for shape, kind in zip(shapes, "eeff", strict=True))
    kernel, results = phobos.parse(source).test, [first.copy(), first.copy()]
    for place, c in zip(["cpu", device], results, strict=True):
        try:
            launch(kernel, place, a, b, f, c, np.zeros(5, np.int32), 3, grid=(5,), declined=[])
        except DoesNotFit:
            return
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error
    assert np.array_equal(*results), f"seed {seed}:\n{source}"


if __name__ == "__main__":
    main(check, "sim:sm_100a")
