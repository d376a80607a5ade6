"""Writes a product or attention in many ways, to meet the passes that schedule them in odd combinations.

A long batch: `PYTHONPATH=tests python -m fuzz.spellings FIRST_SEED COUNT [DEVICE]`.
"""

import random

import numpy as np
from fuzz import products
from fuzz.seeds import main
from support.arrays import Data, blank, wide
from support.launching import launch

import phobos
from phobos.diagnostics import DoesNotFit

STEPS = ["persistent", "pairs", "sorting", "streams", "tails", "lookahead", "rotation", "turns", "skips"]
HEAD = """@launch({threads}) {pipeline}
kernel test(Q: tensor<{T}>[N, {D}], K: tensor<{T}>[N, {D}], V: tensor<{T}>[N, {D}], S: tensor<{T}>[N, N],
            B: tensor<f32>[1, N], R: tensor<f32>[N, 1], O: tensor<f32>[N, {D}], L: tensor<f32>[N, 1], scale: f32) {{
  let row = ctx.block.x * {BR}
"""


def attention(pick, dtype):
    dot, values = "dot_t(q, K[COLS, :])", "V[COLS, :]"
    scores = pick(
        *(f"{dot} * scale", f"scale * {dot}", f"{dot} / 4.0", dot, f"-({dot} * scale)", f"{dot} * scale + 1.0"),
        *(f"({dot} + B[:, COLS]) * scale", f"{dot} * scale + S[ROWS, COLS]", f"{dot} * R[ROWS, :]"),
        *(f"{dot} * scale - 0.1 * (row + iota(0) - col - iota(1))", f"3.0 * tanh({dot} * scale)"),
        *(f"{dot} * scale + dot_t(q, {values}) * 0.1", f"({dot} - dot_t(Q[ROWS, :], S[COLS, 0 :+ DEPTH])) * scale"),
    )
    filler = pick("-inf", "-inf", "-1e30", "-1000.0")
    shown = pick(
        *(
            "col + iota(1) < N",
            "(B[:, COLS] > 0.0 || iota(1) == 0) && col + iota(1) < N",
            "!(col + iota(1) >= N)",
            "iota(1) * 2 < (N - col) * 2",
        ),
        *("col + iota(1) <= row + iota(0) && iota(1) < N - col", "col + iota(1) < N && iota(1) != 3"),
    )
    mask = f"s = where({shown}, s, {filler})"
    masks = pick(
        *("", mask, f"{mask}; s = s * 2.0", f"{mask}; s = where(iota(1) + col < N - 3, s, {filler})"),
        f"s = where(col + iota(1) >= N || col + iota(1) > row + iota(0) + 7, {filler}, s)",
        f"if col + 32 > N {{ {mask} }}",
    )
    total = pick("total * f + rowsum(p)", f"rowsum(f32({dtype}(p))) + f * total", "total * f + rowsum(p) * 1.5")
    weighted = f"dot({dtype}(p), {values})"
    acc = pick(
        *(f"acc = acc * f + {weighted}", f"acc *= f; acc += {weighted}", f"let pv = {weighted}; acc = pv + f * acc"),
        f"acc = acc * f - {weighted}",
        f"acc = acc * f + {weighted} + dot({dtype}(p * 0.5), K[COLS, :])",
    )
    weights = pick(
        "exp(s - next)", "exp(-next + s)", "exp(-(next - s))", "where(iota(1) < N - col, exp(s - next), 0.0)"
    )
    updates = pick(f"total = {total}; {acc}", f"{acc}; total = {total}")
    return f"""
  {pick("var q = Q[ROWS, :]", "let q = Q[ROWS, :]", f"var q = {dtype}(Q[ROWS, :] * 0.5)")}
  var top: tile<f32>[BR, 1] = {pick("-1e30", "-inf")}
  var total: tile<f32>[BR, 1] = {pick(0.0, 0.0, 0.5)}
  var side: tile<f32>[BR, 1] = 0.0
  var acc: tile<f32>[BR, DEPTH] = 0.0
  for{pick("", "", "<unroll 2>")} col in range(0, {pick("N", "N", "min(N, row + BR)")}, BC) {{
    var s = {scores}
    {masks}
    let next = {pick("max(top, rowmax(s))", "where(rowmax(s) - top > 2.0, rowmax(s), top)")}
    let p = {weights}
    let f = exp(top - next)
    {updates}
    top = next
    {pick("", "", "", "L[ROWS, :] = total", "side += rowmax(p)", "side += total", "if col > 100 { break }")}
  }}
  O[ROWS, :] = acc / total
  L[ROWS, :] = top + log(total) + side
}}"""


def product(pick, dtype):
    def term():
        left = pick(
            *("S[ROWS, COLS]", "S[ROWS, COLS]", "transpose(S[COLS, ROWS])", f"{dtype}(S[ROWS, COLS] * 0.5)"),
            *(f"{dtype}(S[ROWS, COLS] * B[:, COLS])", f"{dtype}(dot_t(Q[ROWS, :], K[COLS, :]) * 0.25)"),
        )
        return f"dot({left}, {pick('V[COLS, :]', 'K[COLS, :]', f'{dtype}(V[COLS, :] + K[COLS, :])')})"

    def loop():
        body = pick(
            *(f"acc += {term()}", f"acc += {term()}", f"acc += {term()} + {term()}"),
            *(f"acc += {term()}; other += {term()}", f"acc += {term()} * scale", f"if col != BC {{ acc += {term()} }}"),
        )
        bounds = pick("0, N", "0, N", "0, row", "row, N")
        return f"for{pick('', '', '<unroll 2>')} col in range({bounds}, BC) {{ {body} }}"

    first = pick("0.0", "0.0", "O[ROWS, :]", "Q[ROWS, :] * R[ROWS, :]", "dot(S[ROWS, 0 :+ 16], V[0 :+ 16, :])")
    loops = pick(loop(), loop(), f"{loop()}; {loop()}", f"for again in range(2) {{ {loop()}; acc += K[ROWS, :] }}")
    return f"""
  var acc: tile<f32>[BR, DEPTH] = {first}
  var other: tile<f32>[BR, DEPTH] = 0.0
  {pick(loops, loops, f"if row < 150 {{ {loops} }}")}
  O[ROWS, :] {pick("=", "+=")} acc + {pick("other", "other * V[ROWS, :]", "B[:, 0 :+ DEPTH] + K[ROWS, :]")}
  {pick("", "L[ROWS, :] = rowmax(acc)")}
}}"""


def check(seed, device):
    """Fails, with the program, unless the device agrees with `cpu`."""
    if seed % 4 > 1:
        return products.check(seed, device)
    rng, data = random.Random(seed), Data(seed)

    def pick(*choices):
        return rng.choice(choices)

    rows, threads = pick((128, 256), (128, 256), (64, 128), (192, 384), (64, 256), (48, 96), (128, 128), (100, 256))
    dtype, depth, size = pick("f16", "f16", "f16", "bf16", "f32"), pick(16, 32, 40), pick(8, 136, 200)
    pipeline = pick("", "", "", "@pipeline(1)", "@pipeline(2)", "@pipeline(3)")
    body = (attention, product)[seed % 2](pick, dtype).replace("ROWS", "row :+ BR").replace("COLS", "col :+ BC")
    for name, value in ("BR", rows), ("BC", pick(16, 32, 64, 24)), ("DEPTH", depth):
        body = body.replace(name, str(value))
    source = HEAD.format(threads=threads, pipeline=pipeline, T=dtype, D=depth, BR=rows) + body

    # Whole numbers keep a product exact, however its operands are rounded.
    make = (data.normal, data.whole)[seed % 2]
    inputs = [*(make((size, depth), dtype) for _ in "qkv"), make((size, size), dtype), make((1, size))]
    inputs.append(make((size, 1)) / 4)
    first, scale, declined = data.whole((size, depth)), pick(0.25, -0.25), rng.sample(STEPS, pick(0, 0, 1, 3))
    kernel, results = phobos.parse(source).test, []
    for place in "cpu", device:
        results.append([blank((size, depth)), blank((size, 1))])
        results[-1][0][...] = first
        try:
            launch(kernel, place, *inputs, *results[-1], scale, declined=declined)
        except DoesNotFit:
            return
        except Exception as error:
            raise AssertionError(f"seed {seed}, without {declined}:\n{source}") from error
    tolerance = 3e-2 if dtype == "bf16" else 5e-3
    for want, got in zip(*results, strict=True):
        is_close = np.allclose(wide(got), wide(want), tolerance, tolerance, equal_nan=True)
        assert is_close, f"seed {seed}, without {declined}:\n{source}"


if __name__ == "__main__":
    main(check, "sim:sm_90a")
