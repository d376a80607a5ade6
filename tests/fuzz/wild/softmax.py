"""Softmax as attention has it, with every kind of mask and scale, in many spellings."""

from fuzz.wild.draft import INF, MASKS, MOST, NAN, literal


def visible(d):
    return d.pick(
        "j + iota(1) < N",
        f"j + iota(1) <= iota(0) + {d.pick(0, 3, d.columns)}",
        f"j + iota(1) >= {d.pick(3, d.columns, d.columns + 2)}",  # left padding
        f"j + iota(1) <= iota(0) + C && j + iota(1) > iota(0) + {d.pick(-4, d.columns - 5)}",
        f"!(iota(1) >= N - j || iota(0) > {d.rows - 2})",
        lambda: f"{d.tensor('Keep', 'bool', (d.rows, d.length), 1)}[0 :+ {d.pick('R', 1)}, j :+ C]",
    )


def bias(d):
    """An additive mask: a row, a column or a whole tile."""
    rows, columns = d.pick((1, d.length), (d.rows, d.length), (d.rows, d.length), (d.rows, 1))
    masks = (d.pick(*MASKS),) if d.chance(0.85) else (d.pick(*MASKS), d.pick(1e9, 1e30, NAN, INF, -1e9))
    pattern = "scattered" if columns == 1 else d.pick("leading", "leading", "scattered", "trailing")
    contents = {"specials": masks, "share": d.pick(0.3, 0.55, 0.7), "pattern": pattern}
    name = d.tensor("Bias", d.pick("f32", "f32", "f32", "bf16"), (rows, columns), d.pick(0, 0, 2), **contents)
    return f"{name}[0 :+ {'R' if rows > 1 else 1}, {'j :+ C' if columns > 1 else '0 :+ 1'}]"


def adjusted(d, s):
    return d.pick(
        *[lambda: f"{s} * {d.scale()}"] * 3,
        lambda: f"{d.scale()} * {s}",
        lambda: f"{s} / {d.scale()}",
        *[lambda: f"({s} + {bias(d)})"] * 2,
        lambda: f"({bias(d)} + {s})",
        *[lambda: f"where({visible(d)}, {s}, {d.number(d.pick(*MASKS))})"] * 2,
        lambda: f"where(!({visible(d)}), {literal(d.pick(*MASKS))}, {s})",
        lambda: f"({s} + where({visible(d)}, 0.0, {literal(d.pick(*MASKS))}))",
        lambda: d.pick(
            lambda: f"{d.scale(0.1)} * tanh({s} * {d.scale()})",
            lambda: f"({s} - {d.number(d.pick(1.0, 1e9, -1e30))})",
            lambda: f"({s} - 0.25 * f32(iota(0) - j - iota(1)))",
            lambda: f"{s} * {d.wild_tensor((d.rows, 1))}[0 :+ R, 0 :+ 1]",
            lambda: f"({s} + {d.scores()})",
            f"(-{s})",
        ),
    )


def scores(d, after_dot, may_be_seen=True):
    """Lines that end with the scores in `s`."""
    lines, s = [], d.scores() if after_dot else f"{d.wild_tensor((d.rows, d.length))}[0 :+ R, j :+ C]"
    for _ in range(d.pick(0, 1, 1, 2, 2, 2, 3)):
        if d.chance(0.35):
            lines.append(f"let {(name := d.name('t'))} = {s}")
            s = name
        s = adjusted(d, s)
    if d.chance(0.25):
        update = f"s = {adjusted(d, 's')}"
        lines += [f"var s = {s}", d.pick(update, f"if j + C >= N {{\n{update}\n}}")]
    else:
        lines.append(f"{'let' if lines or '(' in s else 'var'} s = {s}")
    if may_be_seen and d.chance(0.2):
        lines.append(f"{d.output(prefix='Seen')} = s")
    return "\n".join(lines)


def weights(d, top):
    """Lines that end with the exponentials in `p`, and the factor that is on their exponents."""
    if d.chance(0.25):
        factor = f" * {d.number(d.pick(0.125, 0.18034, 1.4427, 1e6, 1e-6, 1e30))}"
        return f"let p = exp((s - {top}){factor})", factor
    lines = d.pick(
        *[f"let p = exp(s - {top})"] * 4,
        f"let p = exp(-({top} - s))",
        f"let p = exp(-{top} + s)",
        f"let p = where(j + iota(1) < N, exp(s - {top}), 0.0)",
        lambda: f"let below = s - {top}\n{d.output()} = below\nlet p = exp(below)",
        lambda: f"let p = exp(s - {top})\n{d.output('bool')} = s == {top}",
    )
    return lines, ""


def online_softmax(d):
    has_values = d.chance(0.6)
    top = d.pick("next", "next", "next", "safe")
    exponentials, factor = weights(d, top)
    update = ""
    if has_values:
        weighted = f"dot({d.half}(p), {d.operand((d.length, d.depth), 0.1)}[j :+ C, 0 :+ D])"
        update = d.pick(f"acc = acc * f + {weighted}", f"acc *= f\nacc += {weighted}", f"acc = {weighted} + f * acc")
    result = d.tensor("Out", d.pick("f32", "f32", d.half), (d.rows, d.depth))
    return f"""
    var top: tile<f32>[R, 1] = {literal(d.pick(-INF, -INF, -INF, -1e30, -MOST))}
    var total: tile<f32>[R, 1] = 0.0
    var acc: tile<f32>[R, D] = 0.0
    {d.loop()}
      {scores(d, after_dot=d.chance(0.9))}
      let next = {d.pick("max(top, rowmax(s))", "max(rowmax(s), top)")}
      {"let safe = where(next == -inf, 0.0, next)" * (top == "safe")}
      {exponentials}
      let f = exp((top - {top}){factor})
      {d.pick("total = total * f + rowsum(p)", "total = rowsum(p) + f * total", "total *= f; total += rowsum(p)")}
      {update}
      {f"{d.output(prefix=d.pick('Out', 'Seen'))} = p" if d.chance(0.3 if has_values else 0.8) else ""}
      top = next
    }}
    {f"{result}[0 :+ R, 0 :+ D] = {d.pick('acc / total', 'acc / total', 'acc * (1.0 / total)', 'acc')}" * has_values}
    {d.tensor("Out", "f32", (d.rows, 1))}[0 :+ R, 0 :+ 1] = {d.pick("total", "total", "top + log(total)")}
    {f"{d.tensor('Out', 'f32', (d.rows, 1))}[0 :+ R, 0 :+ 1] = top" * d.chance(0.5)}
    """


def tile_softmax(d):
    """Each tile by itself, against its own maximum or against a given one, as in a backward pass."""
    if is_own := d.chance(0.6):
        top = "rowmax(s)"
    else:
        contents = {"specials": (NAN, INF, -INF, -1e30, -1e9, -MOST, 1e30), "share": 0.3}
        shape, place = d.pick(((d.rows, 1), "[0 :+ R, 0 :+ 1]"), ((1, d.length), "[0 :+ 1, j :+ C]"))
        top = d.tensor("In", "f32", shape, 9, unit=d.pick(1.0, 0.125, 25.0, 4096.0), **contents) + place
    result = d.pick("p", "p / rowsum(p)", "s - top - log(rowsum(p))") if is_own else "p"
    return f"""
    {d.loop()}
      {scores(d, after_dot=d.chance(0.6 if is_own else 0.95))}
      let top = {top}
      {weights(d, "top")[0]}
      {d.output(d.pick("f32", d.half))} = {result}
    }}
    """


def two_pass_softmax(d):
    """The scores are computed again after their maximum is known, and must come out the same."""
    again = scores(d, after_dot=d.chance(0.7), may_be_seen=False)
    return f"""
    var top: tile<f32>[R, 1] = -inf
    {d.loop()}
      {again}
      top = max(top, rowmax(s))
    }}
    var total: tile<f32>[R, 1] = 0.0
    var highest: tile<f32>[R, 1] = -inf
    {d.loop()}
      {again}
      {weights(d, "top")[0]}
      total += rowsum(p)
      {"highest = max(highest, rowmax(s - top))" * (is_checked := d.chance(0.6))}
    }}
    {d.tensor("Out", "f32", (d.rows, 1))}[0 :+ R, 0 :+ 1] = total
    {f"{d.tensor('Zero', 'f32', (d.rows, 1))}[0 :+ R, 0 :+ 1] = highest" * is_checked}
    """
