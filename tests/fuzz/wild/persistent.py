"""Persistent kernels, whose phases deal out the same tensors in different ways. The compiler places the barriers."""

ROWS, COLUMNS = 8, 64


def phases(d):
    """No phase reads the tensor that it writes, and no two CTAs write one element in a phase."""
    d.ctas, d.threads = d.pick(2, 3, 4), d.pick(32, 64, 128)
    d.header.append(f"@persistent({d.ctas})")
    dtype = d.pick("f32", "f32", "i32", "i8", "i8")
    tensors = [d.tensor("Shared", dtype, (ROWS, COLUMNS), constant_shape=True) for _ in range(3)]
    width = d.pick(8, 16)  # phases that deal out the same width look as if each CTA kept to its own part
    result = d.tensor("Out", "f32", (ROWS, COLUMNS))

    def dealt(count, body):
        return d.pick(
            *[f"for u in range(ctx.block.x, {count}, {d.pick('ctx.blocks.x', d.ctas)}) {{\n{body}\n}}"] * 4,
            *[f"if true {{\nlet u = ctx.block.x\n{body}\n}}"] * 2,
            f"for u in range({d.ctas - 1} - ctx.block.x, {count}, {d.ctas}) {{\n{body}\n}}",
            f"if ctx.block.x == {d.rng.randrange(d.ctas)} {{\nfor u in range({count}) {{\n{body}\n}}\n}}",
        )

    def copy(source, target):
        rows, columns = d.pick((1, COLUMNS), (2, COLUMNS), *[(ROWS, width)] * 4)
        some_rows = d.pick(":", "1 :+ 1", "1 :+ 3")
        count = ROWS // rows if rows < ROWS else COLUMNS // columns

        def piece(u):
            return f"[{u} * {rows} :+ {rows}, :]" if rows < ROWS else f"[{some_rows}, {u} * {columns} :+ {columns}]"

        other = d.pick("u", "u", "(u + 1)", f"({count - 1} - u)", "0", "(u / 2)", f"(u * 1640531527 & {count - 1})")
        ids = f"{d.tensor('In', 'i32', (ROWS, 1), ROWS)}[u :+ 1, 0 :+ 1]"
        value = d.pick(
            *[source + piece(other)] * 3,
            f"{source}[pick({ids}), 0 :+ {columns}]",
            f"{source}[u % {ROWS}, {d.rng.randrange(COLUMNS)}]",
            f"{source}[0 :+ 1, {other} * 8 :+ {columns}]",
        )
        return dealt(count, f"{target}{piece('u')} = {value} + 1")

    def flat(source, target):
        length = d.pick(width, width, COLUMNS)
        start = f"u * {length}"
        span = d.pick(f"{start} :+ {length}", *[f"{start} : min({start} + {length}, {d.scalar(ROWS * COLUMNS)})"] * 2)
        place = d.pick(f"[u :+ 1, 0 :+ {length}]", f"[0 :+ 1, {start} :+ {length}]")
        return dealt(
            ROWS if place.startswith("[u") else COLUMNS // length, f"{target}{place} = flat({source})[0, {span}]"
        )

    def quantized(source, _):
        ones = {"specials": (1.0, 0.5), "share": 1.0, "constant_shape": True}
        scales, weight_scales = d.tensor("In", "f32", (ROWS, 2), **ones), d.tensor("In", "f32", (COLUMNS, 2), **ones)
        weights, rows = d.tensor("In", "i8", (COLUMNS, COLUMNS), constant_shape=True), d.pick(2, ROWS)
        right = f"{weights}[u * 16 :+ 16, :], {weight_scales}[u * 16 :+ 16, :]"
        value = f"qdot_t({source}[0 :+ {rows}, :], {scales}[0 :+ {rows}, :], {right})"
        return dealt(COLUMNS // 16, f"{result}[0 :+ {rows}, u * 16 :+ 16] = {value}")

    lines, source = [], tensors[0]
    for _ in range(d.pick(2, 3, 4)):
        target = d.pick(*(name for name in tensors if name != source))
        lines.append(d.rng.choice([copy, copy, flat, *[quantized] * 2 * (dtype == "i8")])(source, target))
        source = d.pick(target, target, target, source)
    return "\n".join(["for again in range(2) {", *lines, "}"] if d.chance(0.25) else lines)
