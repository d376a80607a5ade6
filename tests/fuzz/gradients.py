"""Holds the derived gradients of generated kernels to finite differences: `python -m fuzz.gradients [FIRST] [COUNT]`.

Each kernel is in `f64`, on tensors that its tiles do not divide. It has rows `r` on the grid, and may have a batch `b`,
columns `c` on the grid or in a loop, and a summed axis `k`. Its functions are smooth, or have kinks that random
numbers miss.
"""

import random
import sys
import warnings

import numpy as np
from support.gradients import assert_matches_differences, only_kernel

from phobos.gradients.nodes import NoGradient

EXTENTS = {"r": "M", "c": "N", "k": "K"}
TILES = {"r": "BR", "c": "BC", "k": "BK"}
UNARY = [
    *("tanh({})", "sin({})", "sigmoid({})", "gelu({})", "silu({})", "softplus({})", "relu({})", "abs({})", "-({})"),
    *("exp(tanh({}))", "log(1.0 + square({}))", "rsqrt(1.0 + square({}))", "({}) * scale", "clamp({}, -0.5, 0.7)"),
]
BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2.0 + cos({})))", "max({}, {})", "min({}, {})"]


class Writer:
    """A shape is two of the letters, or `1`. `live` has the letters whose positions are in scope."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sizes = {"B": 2, "M": rng.randint(3, 9), "N": rng.randint(3, 9), "K": rng.randint(3, 7), "G": 1}
        self.inputs, self.outputs, self.lines, self.names = {}, {}, [], []
        self.has_batch, self.live, self.count = rng.random() < 0.4, {"r"}, 0

    def chance(self, p):
        return self.rng.random() < p

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def line(self, text):
        self.lines.append(text)

    def name(self, shape, text, keyword="let"):
        name = self.fresh("v")
        self.line(f"{keyword} {name}: tile<f64>[{', '.join(TILES.get(axis, '1') for axis in shape)}] = {text}")
        return name

    def cuts(self, shape, shifts=False):
        def cut(axis):
            shift = self.rng.choice([" + 1", " - 2"]) if shifts and self.chance(0.15) else ""
            return f"{axis}{shift} :+ {TILES[axis]}" if axis != "1" else "0 :+ 1"

        return ", ".join(map(cut, shape))

    def load(self, shape):
        batch = self.rng.choice([(), ("B",), ("B",), ("G",)]) if self.has_batch else ()
        extents = (*batch, *(EXTENTS.get(axis, "1") for axis in shape))
        alike = [name for name, own in self.inputs.items() if own == extents]
        name = self.rng.choice(alike) if alike and self.chance(0.5) else self.fresh("X")
        self.inputs[name] = extents
        point = {(): "", ("B",): "b, ", ("G",): "b / (B / G), "}[batch]
        if "1" not in shape and self.chance(0.06):
            return f"{name}[{point}pick(({shape[0]} + arange({TILES[shape[0]]})) * 3 % 5), {self.cuts(shape[1:])}]"
        if not batch and self.chance(0.08):
            return f"window({name}[:, :], 0.5)[{self.cuts(shape, True)}]"
        return f"{name}[{point}{self.cuts(shape, True)}]"

    def test(self, shape):
        positions = {axis: f"{axis} + iota({at - 2})" for at, axis in enumerate(shape) if axis != "1"}
        tests = [f"{text} < {EXTENTS[axis]}" for axis, text in positions.items()]
        if len(positions) == 2:
            rows, columns = positions.values()
            tests += [f"{columns} <= {rows}", f"{columns} > {rows} - 3"]
        return self.rng.choice([*tests, f"{self.load(shape)} > 0.1"])

    def value(self, shape, depth):
        """Of just that shape."""
        rng, known = self.rng, [name for name, own in self.names if own == shape]
        if depth <= 0:
            return rng.choice(known[-3:]) if known and self.chance(0.6) else self.load(shape)
        kind = rng.choice(["unary", "binary", "binary", "binary", "where", "fold", "dot", "move", "name"])
        others = sorted(self.live - set(shape))
        if kind == "binary":
            smaller = tuple(axis if self.chance(0.7) else "1" for axis in shape)
            sides = [self.value(shape, depth - 1), self.value(smaller, depth - 2)]
            return rng.choice(BINARY).format(*rng.sample(sides, 2))
        if kind == "where":
            other = rng.choice(["0.0", self.value(shape, depth - 2)])
            return self.name(shape, f"where({self.test(shape)}, {self.value(shape, depth - 1)}, {other})")
        if kind == "fold" and "1" in shape and others:
            at = shape.index("1")
            whole = (*shape[:at], rng.choice(others), *shape[at + 1 :])
            return f"{rng.choice(['sum', 'sum', 'sum', 'max'])}<axis {at - 2}>({self.value(whole, depth - 1)})"
        if kind == "dot" and "1" not in shape and others:
            return self.dot(shape, others[0], depth - 1)
        if kind == "move" and self.chance(0.5):
            return f"transpose({self.value(shape[::-1], depth - 1)})"
        if kind == "move" and self.chance(0.3):
            return f"{rng.choice(['cumsum', 'flip'])}<axis {rng.choice([-1, -2])}>({self.value(shape, depth - 1)})"
        if kind == "name":
            self.names.append((self.name(shape, self.value(shape, depth - 1)), shape))
            return self.names[-1][0]
        return rng.choice(UNARY).format(self.value(shape, depth - 1))

    def dot(self, shape, summed, depth):
        left = self.value((shape[0], summed), depth)
        if self.chance(0.5):
            return f"dot({left}, {self.value((summed, shape[1]), depth - 1)})"
        return f"dot_t({left}, {self.value((shape[1], summed), depth - 1)})"

    def store(self, shape, depth):
        name, batch, text = self.fresh("Y"), ("B",) * self.has_batch, self.value(shape, depth)
        self.outputs[name] = (*batch, *(EXTENTS.get(axis, "1") for axis in shape))
        target = f"{name}[{'b, ' * self.has_batch}{self.cuts(shape)}]"
        self.line(f"{target} = {text}" if self.live <= set(shape) else f"atomic_add({target}, {text})")

    def term(self, shape, axis):
        """A sum over the loop's tile."""
        if shape[1] != "1":
            return self.dot(shape, axis, self.rng.randint(0, 2))
        text = self.value((shape[0], axis), 2)
        is_masked = self.chance(0.7)
        return f"rowsum(where({axis} + iota(-1) < {EXTENTS[axis]}, {text}, 0.0))" if is_masked else f"rowsum({text})"

    def loop(self, axis):
        rng, step, end = self.rng, TILES[axis], EXTENTS[axis]
        shapes = [("r", "1"), *(("r", other) for other in sorted(self.live - {"r"}))]
        kind, shape = rng.choice(["sum", "sum", "shifted", "shifted", "max", "recurrence"]), rng.choice(shapes)
        first = self.value(shape, 1) if self.chance(0.3) else "0.0"
        carry = self.name(shape, first, "var")
        if kind == "shifted":
            has_sink = self.chance(0.3)
            top = self.name(("r", "1"), self.value(("r", "1"), 1) if has_sink else "-30.0", "var")
            total = self.name(("r", "1"), "1.0" if has_sink or first != "0.0" else "1e-3", "var")
        is_causal = self.chance(0.3)
        low = rng.choice(["0", f"max(r - 2, 0) / {step} * {step}"]) if is_causal else "0"
        high = rng.choice(["r + BR", f"min(r + BR, {end})"]) if is_causal else end
        self.line(f"for {axis} in range({low}, {high}, {step}) {{")
        names, self.names = self.names, list(self.names)
        self.live.add(axis)
        if (inner := sorted(set(EXTENTS) - self.live)) and kind != "recurrence" and self.chance(0.4):
            self.loop(inner[0])
        at = f"{axis} + iota(-1)"
        seen = f"{at} <= r + iota(-2) && {at} > r + iota(-2) - 3" if is_causal else f"{at} < {end}"
        if kind == "sum" and is_causal:
            masked = self.name(("r", axis), f"where({seen}, {self.value(('r', axis), 2)}, 0.0)")
            term = f"rowsum({masked})" if shape[1] == "1" else f"dot({masked}, {self.value((axis, shape[1]), 1)})"
            self.line(f"{carry} += {term}")
        elif kind == "sum":
            self.line(f"{carry} {rng.choice('+-')}= {self.term(shape, axis)}")
        elif kind == "max":
            self.line(f"{carry} = max({carry}, rowmax({self.value(('r', axis), 1)}))")
        elif kind == "shifted":
            scores = self.name(("r", axis), f"where({seen}, 2.0 * tanh({self.value(('r', axis), 2)}), -inf)")
            higher = self.name(("r", "1"), f"max({top}, rowmax({scores}))")
            p = self.name(("r", axis), f"exp({scores} - {higher})")
            weights = self.value(("r", axis) if shape[1] == "1" else (axis, shape[1]), 1)
            term = f"rowsum({p} * {weights})" if shape[1] == "1" else f"dot({p}, {weights})"
            self.line(f"{total} = {total} * exp({top} - {higher}) + rowsum({p})")
            self.line(f"{carry} = {carry} * exp({top} - {higher}) + {term}")
            self.line(f"{top} = {higher}")
        else:
            self.names.append((self.name(shape, f"{carry} * 1.5"), shape))
            update = rng.choice([f"{carry} * sigmoid({self.value(shape, 1)})", f"tanh({carry})"])
            self.line(f"{carry} = {update} + {self.term(shape, axis)}")
        if self.chance(0.25):
            self.store(("r", axis), 2)
        self.live.remove(axis)
        self.names = names
        self.line("}")
        if kind == "shifted":
            self.names.append(
                (self.name(("r", "1"), f"{top} + log({total})" if self.chance(0.9) else total), ("r", "1"))
            )
            carry = self.name(shape, f"{carry} / {total}")
        self.names.append((carry, shape))
        return shape

    def kernel(self):
        rng = self.rng
        self.line(rng.choice(["let r = ctx.block.x * BR", "let r = (ctx.blocks.x - 1 - ctx.block.x) * BR"]))
        if has_columns := self.chance(0.7):
            self.line("let c = ctx.block.y * BC")
            self.live.add("c")
        self.lines += ["let b = ctx.block.z"] * self.has_batch
        shape = ("r", "c" if has_columns else "1")
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            carried = self.loop(rng.choice(sorted(set(EXTENTS) - self.live)))
            self.names.append((self.name(shape, f"{self.names[-1][0]} + {self.value(carried, 0)}"), shape))
        if self.chance(0.2):
            name = self.name(shape, self.value(shape, 1), "var")
            self.line(f"if {rng.choice(['r == 0', 'r >= 4', 'scale > 0.0'])} {{")
            names, self.names = self.names, list(self.names)
            self.line(f"{name} = {name} * {self.value(shape, 1)}")
            self.line("}")
            self.names = [*names, (name, shape)]
        for _ in range(rng.randint(1, 2)):
            self.store(shape, rng.randint(0, 3))
        self.inputs["Sizes"] = tuple(self.sizes)  # so that each extent is some input's
        tensors = [f"{name}: tensor<f64>[{', '.join(own)}]" for name, own in (self.inputs | self.outputs).items()]
        tuned = ", ".join(f"{tile} in {rng.choice(['[4, 2]', '[2, 4]', '[3, 2]'])}" for tile in TILES.values())
        return f"@autotune({tuned})\nkernel k({', '.join(tensors)}, scale: f64) {{\n" + "\n".join(self.lines) + "\n}"


def check(seed):
    """Gives the reason if the kernel is refused, and raises if a gradient is wrong."""
    writer, rng = Writer(seed), np.random.default_rng(seed)
    source = writer.kernel()
    args = [rng.standard_normal([writer.sizes.get(axis, 1) for axis in own]) for own in writer.inputs.values()]
    try:
        with warnings.catch_warnings(action="ignore"):
            assert_matches_differences(only_kernel(source), [*args, 0.7], rng)
    except NoGradient as refusal:
        return refusal.diagnostic.message
    except Exception as error:
        error.add_note(f"seed {seed}:\n{source}")
        raise
    return None


if __name__ == "__main__":
    first, count = [*map(int, sys.argv[1:]), *(0, 100)[len(sys.argv) - 1 :]]
    for seed in range(first, first + count):
        try:
            if reason := check(seed):
                print(f"seed {seed}: {reason}", flush=True)
        except Exception as error:
            print(f"seed {seed} FAILED: {type(error).__name__}: {str(error).splitlines()[0]}", flush=True)
