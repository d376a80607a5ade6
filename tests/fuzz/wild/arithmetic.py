"""Float arithmetic on extreme numbers: factors on sums in loops, quotients that must be exact, and shared names."""

from fuzz.wild.draft import EXTREMES, INF, NAN


def row_factor(d):
    return f"{d.wild_tensor((d.rows, 1))}[0 :+ R, 0 :+ 1]"


def factor(d):
    return d.pick(
        *[lambda: d.scale(0.5)] * 4,
        lambda: row_factor(d),
        lambda: f"{d.wild_tensor((1, d.columns))}[0 :+ 1, 0 :+ C]",
    )


def scaled(d, term):
    size = d.pick(2.0**124, 1e30, 2.0**-124, 1e-30, 1e38)
    a, b = (d.number(size), d.number(1 / size)) if d.chance(0.5) else (factor(d), factor(d))
    return d.pick(
        *(f"({a} * {b}) * {term}", f"{term} * ({a} * {b})", f"{term} * {a} * {b}", f"{a} * ({b} * {term})"),
        *(f"{a} * {term}", f"{term} * {a}", f"{term} / {a}", f"-{term} * {b}", term),
    )


def scaled_sums(d):
    """A loop that adds up dots or row sums, with factors on the terms or on the running sum."""
    length = d.iterations * d.depth
    end = d.scalar(d.pick(length, length, length, length - 8, 0))
    is_dot = d.chance(0.75)
    columns = d.columns if is_dot else 1

    def term():
        if not is_dot:
            return f"rowsum({d.wild_tensor((d.rows, length))}[0 :+ R, k :+ D])"
        left, right = d.operand((d.rows, length)), d.operand((d.columns, length))
        return f"dot_t({left}[0 :+ R, k :+ D], {right}[0 :+ C, k :+ D])"

    def addend():
        return scaled(d, term()) if is_dot else d.pick(term, lambda: f"{term()} * {row_factor(d)}")

    update = d.pick(
        *[lambda: f"acc += {addend()}"] * 3,
        lambda: f"acc -= {addend()}",
        lambda: f"acc = {addend()} + acc",
        lambda: f"acc = acc * {d.scale(0.5)} + {term()}",
        lambda: f"acc = acc * {d.wild_tensor((d.rows, length))}[0 :+ R, k :+ 1] + {term()}",
        lambda: f"acc = acc * exp({d.wild_tensor((d.rows, length))}[0 :+ R, k :+ 1]) + {term()}",
        lambda: f"acc += {addend()} - {term()}",
        lambda: f"acc = max(acc, {addend()})",
    )
    start = d.pick(0, 0, 0, 0, lambda: f"i32({d.scalar(d.pick(0.25, 0.0, -0.0, NAN))} * f32({end}))")
    whole = f"[0 :+ R, 0 :+ {columns}]"
    first = d.pick("0.0", "0.0", lambda: d.wild_tensor((d.rows, columns)) + whole, lambda: d.number(d.pick(*EXTREMES)))
    return f"""
    var acc: tile<f32>[R, {columns}] = {first}
    for k in range({start}, {end}, D) {{
      {update}
    }}
    {d.tensor("Out", d.pick("f32", "f32", "f32", d.half), (d.rows, columns))}{whole} = acc
    """


def computed_operands(d):
    """Operands that are scaled or rounded on their way to a dot. Two CTAs share one, so a prepass may do that."""
    d.ctas, length = 2, d.iterations * d.depth - d.pick(0, 8)
    is_rounded = d.half != "f32" and d.chance(0.3)
    if is_rounded:
        d.header.append(f"@tensorcore({d.half})")

    def operand(rows, start, size):
        dtype = "f32" if is_rounded else d.pick(d.half, d.half, "f32")
        specials = {"specials": tuple(d.rng.sample(EXTREMES, 2)), "share": d.pick(0, 0.002, 0.01)}
        x = f"{d.tensor('In', dtype, (rows, length), d.pick(3, 100), **specials)}[{start} :+ {size}, k :+ D]"
        row = d.tensor("In", "f32", (1, length), 9, unit=d.pick(1.0, 0.1), **d.extremes(d.pick(0, 0.02)))
        value = d.pick(
            *(x, x, f"-{x}", f"max({x}, 0.0)"),
            *(f"{x} * {row}[0 :+ 1, k :+ D]", f"{x} / {row}[0 :+ 1, k :+ D]", f"{x} + {row}[0 :+ 1, k :+ D]"),
            lambda: f"{x} {d.pick('*', '/')} {d.scale()}",
            lambda: f"{x} * {d.scale()} + 1.0",
            lambda: f"floor({x} / {d.scale(0)})",
            f"exp({x} * 0.01)",
        )
        return value if is_rounded else f"{d.half}({value})"

    left, right = operand(2 * d.rows, "ctx.block.x * R", "R"), operand(d.columns, "0", "C")
    return f"""
    var acc: tile<f32>[R, C] = 0.0
    for k in range(0, {d.scalar(length)}, D) {{
      acc {d.pick("+=", "+=", "-=")} dot_t({left}, {right})
    }}
    {d.tensor("Out", "f32", (2 * d.rows, d.columns))}[ctx.block.x * R :+ R, 0 :+ C] = acc
    """


def quotients(d):
    """Whole quotients, which one wrong last bit takes to the other side of a `floor` or a comparison."""
    divisor = d.pick(41.0, 47.0, 55.0, 61.0, 83.0, 7.0, 3.0)
    if d.chance(0.7):
        left = d.tensor("In", d.half, (d.rows, d.depth), 1)
        right = d.tensor("In", d.half, (d.length, d.depth), 1, unit=divisor)
        x = f"dot_t({left}[0 :+ R, 0 :+ D], {right}[j :+ C, 0 :+ D])"
    else:
        x = f"{d.tensor('In', 'f32', (d.rows, d.length), 9, unit=divisor, **d.extremes(0.05))}[0 :+ R, j :+ C]"
    divisor *= d.pick(1, 1, 1, 1, -1, 2.0**-130, 2.0**120, 2.0**-100)
    by = d.pick(
        *[lambda: d.number(divisor)] * 4,
        lambda: f"{d.tensor('In', 'f32', (d.rows, 1), 2, unit=divisor)}[0 :+ R, 0 :+ 1]",
    )
    exact = [
        lambda: f"{d.output()} = {d.pick('floor', 'ceil', 'round')}({d.pick('q', 'q', '-q', 'q * 0.5', 'q + 1.0')})",
        lambda: f"{d.output('i32')} = i32(q)",
        lambda: f"{d.output('bool')} = q {d.pick('==', '<', '>=', '>')} {d.pick(1.0, 2.0, -1.0)}",
        lambda: f"{d.output(d.half)} = where(q >= 1.0, q, 0.0)",
        lambda: f"{d.output(d.half)} = floor(q)",
        lambda: f"{d.output()} = exp(floor(q))",
        lambda: f"{d.output()} = q",
    ]
    others = [
        lambda: f"{d.row_output()} = rowmax(q)",
        lambda: f"{d.output()} = exp(q - rowmax(q))",
        lambda: f"{d.output()} = tanh(q)",
        lambda: f"{d.output(d.half)} = q",
    ]
    uses = [d.pick(*exact), d.pick(*others), d.pick("", *exact, *others)]
    d.rng.shuffle(uses)
    quotient = d.pick(*[f"{x} / {by}"] * 3, f"where(j + iota(1) < N, {x} / {by}, -inf)", f"({x} * 2.0) / {by}")
    return "\n".join([d.loop(), f"let q = {quotient}", *uses, "}"])


def shared_names(d):
    """A graph of named values, each with several users. Differences of close values show a second rounding."""
    lines, names = [d.loop()], []

    def bind(value, keyword="let"):
        names.append(d.name("v"))
        lines.append(f"{keyword} {names[-1]} = {value}")
        if d.chance(0.3):
            lines.append(f"{d.output(prefix='Seen')} = {names[-1]}")

    def tile():
        return d.pick(*names[-3:], d.pick(*names))

    def operand():
        return d.pick(tile, tile, lambda: d.scale(), lambda: d.number(d.pick(*EXTREMES)), lambda: f"rowmax({tile()})")

    def test():
        return f"{tile()} {d.pick('<', '<=', '>', '>=', '==', '!=')} {operand()}"

    if d.chance(0.5):
        bind(d.scores())
    for _ in range(d.pick(1, 2)):
        dtype = d.pick("f32", "f32", "f32", "f16", "bf16")
        bind(f"f32({d.wild_tensor((d.rows, d.length), dtype)}[0 :+ R, j :+ C])", "var")
    for _ in range(d.rng.randint(3, 8)):
        x, half = tile(), d.pick("f16", "bf16")
        bind(
            d.pick(
                *[lambda x=x: f"{x} * {operand()}"] * 3,
                *[lambda x=x: f"{x} {d.pick('+', '-', '-', '/')} {operand()}"] * 3,
                lambda x=x: f"{operand()} {d.pick('-', '/')} {x}",
                f"{x} - rowmax({x})",
                f"{x} - {d.pick(x, f'floor({x})', f'f32({half}({x}))')}",
                lambda x=x: f"{x} * {operand()} {d.pick('+', '-')} {operand()}",
                lambda x=x: f"{d.pick('min', 'max')}({x}, {operand()})",
                lambda x=x: f"where({d.pick(test, lambda: f'!({test()})')}, {x}, {operand()})",
                f"{d.pick('abs', '-', 'floor', 'ceil', 'round')}({x})",
                f"{d.pick('exp', 'log', 'sqrt', 'tanh')}({x})",
                f"{x} {d.pick('* 0.0', '+ 0.0', '- 0.0', '* 1.0', '* -1.0', '/ 1.0', '+ -0.0', f'/ {x}', f'* {INF}')}",
                f"f32({half}({x}))",
                lambda x=x: f"{x} {d.pick('-', '/')} rowsum({tile()})",
            )
        )
    for name in {names[-1]: 0, tile(): 0, tile(): 0}:
        lines.append(f"{d.output(d.pick('f32', 'f32', 'f32', 'f32', 'f16', 'bf16', 'i32', 'i8'))} = {name}")
    if d.chance(0.25):
        lines.append(f"{d.tensor('Out', 'i32', (d.rows, d.iterations))}[0 :+ R, j / C :+ 1] = rowargmax({tile()})")
    return "\n".join([*lines, f"{d.output('bool')} = {test()}" * d.chance(0.3), "}"])
