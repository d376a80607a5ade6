"""Loops that reduce, and loops that nearly do, with all kinds of epilogue. `compare.py` has the launcher split them."""


def reductions(d):
    d.ctas, depth = d.pick(1, 2, 3), d.pick(3, 5, 9) * d.depth - d.pick(0, 0, 8)
    height, tile = d.ctas * d.rows - d.pick(0, 0, 3), "[m :+ R, 0 :+ C]"
    left, right = d.operand((height, depth), 0.1), d.operand((depth, d.columns), 0.1)
    extra = d.tensor("In", "f32", (height, depth + d.columns), **d.extremes(d.pick(0, 0, 0.003)))
    out, rows = d.tensor("Out", "f32", (height, d.columns)), d.tensor("Out", "f32", (height, 1))
    dot, x = f"dot({left}[m :+ R, k :+ D], {right}[k :+ D, 0 :+ C])", f"{extra}[m :+ R, k :+ C]"
    extent = depth if d.tensors[0].constant_shape else f"{left}_1"

    def update():
        plain = [f"acc += {dot}"] * 4 + [f"acc -= {dot}", f"acc = {x} + acc", f"acc += {dot} * 2.0"]
        plain += [f"if k != D {{\nacc += {dot}\n}}", f"for again in range(2) {{\nacc -= {x}\n}}"]
        plain += [f"acc = where({x} > 0.0, acc + {x}, acc)", f"side += rowsum({x})", f"side = max(side, rowmax({x}))"]
        near_misses = [f"acc = {x} - acc", f"acc += acc + {x}", "side += rowmax(acc)", f"acc = max(acc, {x})"]
        near_misses += [f"if k == D {{\nacc = {x}\n}}", f"acc = where({x} > 0.0, acc, {x})", f"{out}{tile} = {x}"]
        return d.pick(*(near_misses if d.chance(0.15) else plain))

    def loop():
        end = d.pick(depth, extent, extent, extent, f"{extent} - D", f"{extent} - {depth}")
        body = "\n".join(update() for _ in range(d.pick(1, 1, 2)))
        return f"for{d.pick('', '', '', '<unroll 2>')} k in range({d.pick(0, 0, 'D', 3)}, {end}, D) {{\n{body}\n}}"

    epilogue = d.pick(
        *[f"{out}{tile} = acc + side"] * 3,
        f"{out}{tile} += acc * f32(m + iota(-2) - iota(-1)) + side",
        f"{out}{tile} = acc - rowmax(acc) + f32(ctx.blocks.x)\n{rows}[m :+ R, :] = side",
        f"{out}{tile} = acc + {out}[m :+ 1, 0 :+ C] + side",
        f"if m > 0 {{\n{out}{tile} = acc\n}}\n{rows}[m :+ R, :] = rowsum(acc) + side",
    )
    work = "\n".join([*(loop() for _ in range(d.pick(1, 1, 1, 2))), epilogue])
    guarded = f"if m != R {{\n{work}\n}}"
    # A case leaves out the tensors that it does not name, and with `left` its extent.
    return f"""
        let m = ctx.block.x * R
        let unused = {left}[0 :+ 1, 0 :+ 1]
        var acc: tile<f32>[R, C] = {d.pick("0.0", "0.0", "-0.0", "3.0", out + tile)}
        var side: tile<f32>[R, 1] = {d.pick("0.0", "-5.0")}
        {d.pick(work, work, work, guarded)}
    """
