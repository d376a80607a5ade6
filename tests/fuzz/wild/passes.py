"""Loops that pass over one row, and loops that nearly do. `compare.py` has the launcher hold the row."""


def passes(d):
    d.ctas, rows, width = d.pick(1, 2), d.pick(1, 1, 4), d.pick(32, 64, 128, 24)
    d.threads, length = d.pick(32, 64, 128), d.pick(1, 3, 5, 7) * width - d.pick(0, 0, 8, 3)
    d.header = [f"@const(R = {rows}, C = {width})"]
    shape, place = (d.ctas * rows - d.pick(0, 0, rows > 1), length), f"[m :+ {rows}, j :+ {width}]"
    source = d.tensor("In", d.pick("f32", "f32", "bf16"), shape, **d.extremes(d.pick(0, 0, 0.01)))
    extent = length if d.tensors[0].constant_shape else f"{source}_1"
    out, ends = d.tensor("Out", "f32", shape), d.tensor("Out", "f32", (shape[0], 1))
    x, end = f"f32({source}{place})", d.pick(extent, extent, length - 9)
    header = f"for j in range({d.pick(0, 0, 0, 8)}, {end}, {width})"
    masked = f"where(j + iota(-1) {d.pick('<', '<', '<=')} {extent}, {x}, {d.pick('-inf', '-1.0e30', '0.0')})"

    def step():
        online = f"let higher = max(top, rowmax({masked}))\n"
        online += f"total = total * exp(top - higher) + rowsum(exp({masked} - higher))\ntop = higher"
        plain = [f"top = max(top, rowmax({masked}))", f"total += rowsum({x})", f"total -= rowsum({x} * {x})"]
        plain += [f"wide += {x}", f"total = total * 0.5 + rowmax({x})", f"total += rowsum({out}{place})"]
        stores = [f"{out}{place} = {x} - top", f"{out}{place} += {x} * total", f"{out}{place} = {x} / {d.scale(0.1)}"]
        near_misses = [f"total = rowsum({x})", "top = max(top, total)", f"total = total * 3.0 + rowsum({x})"]
        near_misses += [f"{out}[m :+ {rows}, j + 1 :+ {width}] = {x}", f"{ends}[m :+ {rows}, :] += top"]
        return d.pick(*(near_misses if d.chance(0.1) else [online, online, *plain, *stores]))

    def loop():
        return "\n".join([f"{header} {{", *dict.fromkeys(step() for _ in range(d.pick(1, 2, 2))), "}"])

    work = "\n".join(loop() for _ in range(d.pick(1, 2, 2, 3)))
    return f"""
        let m = ctx.block.x * {rows}
        let unused = {source}[0 :+ 1, 0 :+ 1]
        var top: tile<f32>[{rows}, 1] = {d.pick("-inf", "-5.0")}
        var total: tile<f32>[{rows}, 1] = {d.pick("0.0", "3.0")}
        var wide: tile<f32>[{rows}, {width}] = {d.pick("0.0", "1.0")}
        {work}
        {ends}[m :+ {rows}, :] = {d.pick("total", "top + total", "total + rowsum(wide)", "top - rowmax(wide)")}
    """
