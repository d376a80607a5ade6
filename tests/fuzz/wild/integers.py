"""Integers that wrap, as values and as addresses; 64-bit scalars; and unsigned and `bool` tensors."""

from fuzz.wild.draft import EDGES_32

MULTIPLIERS = (1640531527, 22695477, 1103515245, -1640531535, 2**30, 2**31 - 1, 65537, 2**29 + 8, 1812433253)
WIDE = (2**31, 2**32, 2**32 + 5, 2**31 + 4096, -(2**31) - 1, -(2**32) + 3, 2**40 + 7, 2**62)


def hashed(d, x, bits=32):
    """One to three steps that wrap. Their operands are mostly ones that an analysis takes to be small and positive."""
    for _ in range(d.pick(1, 1, 2, 3)):
        multiplier = d.pick(*MULTIPLIERS) * (d.pick(1, 2**32 + 1, 2**31) if bits == 64 else 1)
        large = d.pick(2**31 - 1, 2**31 - 9, 2**31 - 40) + (2**63 - 2**31) * (bits == 64)
        x = d.pick(
            *[f"({x} * {multiplier})"] * 3,
            f"(({x} + 1) * {multiplier} + 12345)",
            f"({x} + {large})",
            f"({x} - {large} - 3)",
            f"(({x} + 1) << {bits - d.pick(1, 2, 3, 5)})",
            f"({x} * {multiplier} {d.pick('>> 7', '/ 8', '/ 3', '^ 40503', '| 8')})",
            f"abs({x} * {2 ** (bits - 2)})",
            lambda x=x: f"({x} {d.pick('+', '*', '-')} i{bits}({d.scalar(d.pick(*EDGES_32))}))",
        )
    return x


def reduced(d, x, size):
    """Near the range from 0 to `size`, and often below it."""
    return d.pick(
        *[f"{x} % {size}"] * 3,
        f"{x} % {size} / 8 * 8",
        f"abs({x}) % {size}",
        f"({x} % {size} + {size}) % {size}",
        f"min({x}, {size} - 4)",
        f"max({x} % {size}, -5)",
        f"({x} >> 26)",
        f"({x} / 50000000)",
        f"({x} & 31)",
        x,
    )


def hashes(d):
    bits = d.pick(32, 32, 32, 64)
    d.header.append(f"@index_bits({bits})")

    def scalar():
        return hashed(d, d.pick("j", "j", "(j / C)", "(j + ctx.block.x)", "(j + N)", "N"), bits)

    def positions():
        return hashed(d, d.pick("(iota(0) * C + iota(1) + i32(j))", "(iota(1) + i32(j))", "(iota(1) - iota(0))"))

    def data(shape):
        return d.tensor("In", d.pick("f32", "f16", "i32", "i8"), shape, 50)

    def load():
        start, row = reduced(d, scalar(), "N"), d.pick("0", "0", lambda: reduced(d, scalar(), "R"))
        return f"{d.output()} = {data((d.rows, d.length))}[{row} :+ R, {start} :+ C]"

    def store():
        target = d.tensor("Out", d.pick("f32", "f16", "i8"), (d.rows, d.length))
        row = d.pick("0", "0", lambda: reduced(d, scalar(), "R"))
        return f"{target}[{row} :+ R, {reduced(d, scalar(), 'N')} :+ C] {d.pick('=', '+=')} 1 + j / C"

    def dot():
        left, right = d.operand((d.rows, d.depth), 0), d.operand((d.length, d.depth), 0)
        row, column = d.pick((reduced(d, scalar(), "N"), "0"), ("j", reduced(d, scalar(), "D")))
        return f"{d.output()} = dot_t({left}[0 :+ R, 0 :+ D], {right}[{row} :+ C, {column} :+ D])"

    def mask():
        limit = d.pick("0", "0", "N", lambda: f"i32({scalar()})", lambda: str(d.pick(*EDGES_32)))
        test = f"{positions()} {d.pick('>', '<', '>=', '<=')} {limit}"
        value = d.pick(lambda: d.scores(0), lambda: d.scores(0), lambda: f"{data((d.rows, d.length))}[0 :+ R, j :+ C]")
        return f"{d.output()} = where({test}, {value}, {d.pick('0.0', '-inf')})"

    def own_mask():
        """It looks like the tensor's own mask, which the compiler drops."""
        start = d.name("at")
        source = f"{data((d.rows, d.length))}[0 :+ R, {start} :+ C]"
        test = d.pick(f"i32({start}) + iota(1) < N", f"iota(1) < N - {start}", f"iota(1) + i32({start}) >= 0")
        return f"let {start} = {reduced(d, scalar(), 'N')}\n{d.output()} = where({test}, {source}, 0)"

    def pick():
        ids = d.name("ids")
        declaration = f"var {ids}: tile<i32>[R, 1] = {reduced(d, hashed(d, '(iota(0) + i32(j))'), 'R')}"
        target = d.tensor("Out", "f32", (d.rows, d.length))
        use = d.pick(
            lambda: f"{d.output()} = {data((d.rows, d.length))}[pick({ids}), j :+ C]",
            f"{target}[pick({ids}), j :+ C] = 7.0",
        )
        return f"{declaration}\n{use}"

    def loop():
        """Its counter hides the outer one, and may be negative."""
        first, last = f"{scalar()} % 24", f"{scalar()} % 40"
        target = d.tensor("Out", "i32", (d.length,))
        body = d.pick(f"{target}[j :+ 8] += 1", f"{target}[j :+ 8] = j", store, load, dot)
        return f"for j in range({first}, {last}, {d.pick(8, 16, 5)}) {{\n{body}\n}}"

    def branch():
        x = d.name("h")
        test = d.pick(f"{x} >= 0", f"{x} + 9 > {x}", f"{x} < N", f"{x} * 2 / 2 == {x}", f"{x} % 8 == {x} & 7")
        return f"let {x} = {scalar()}\nif {test} {{\n{d.pick(store, load)}\n}}"

    def value():
        a, b, target = d.name("h"), d.name("h"), d.tensor("Out", "i64", (d.iterations,))
        result = d.pick(
            *(f"i64({a}) + i64({b}) - i64({a} + {b})", f"i64({a} * 4) - i64({a}) * 4", f"i64({a} + 50) - i64({a})"),
            *(f"{a} * 6 / 3", f"{a} * 12 % 3", f"({a} * 8 + 3) % 8", f"max({a} + 50, {a})", f"({a} << 4) >> 4"),
            *(f"i64(i32({a})) - {a}", f"i32({a} + 50) - i64(i32({a}))", f"i8({a})", f"abs({a}) / 7", f"-{a} >> 3"),
        )
        return f"let {a} = {scalar()}\nlet {b} = {scalar()}\n{target}[j / C] = {result}"

    def values():
        return f"{d.output(d.pick('i32', 'i64', 'f32', 'i8'))} = {reduced(d, positions(), d.pick('N', 7, 16))}"

    kinds = (load, store, store, dot, mask, mask, own_mask, pick, loop, branch, value, value, values)
    return "\n".join([d.loop(), *(d.pick(*kinds) for _ in range(d.pick(1, 2, 3))), "}"])


def counters(d):
    """Loops and variables at the ends of the index's range, where one more step would wrap."""
    bits = d.pick(32, 32, 32, 64)
    d.header.append(f"@index_bits({bits})")
    top, step = 2 ** (bits - 1) - 1, d.pick(d.depth, d.depth, d.depth, 1, 5, 2 ** (bits - 2))
    span = min(top, step * d.pick(1, 2, 3, 6) - d.pick(0, 0, 3) * (step > 3))
    first = d.pick(top - span, top - span, top - span - 8, -top - 1, -top + 15, -8, 0)

    def number(value):
        is_literal = d.chance(0.4) and value >= -top
        return f"({value})" if is_literal else d.scalar(value, f"i{bits}")

    low, high = number(first), number(min(top, first + span))
    if d.chance(0.1):
        low, high = high, number(d.pick(first, -top - 1))  # no iterations, though the difference may wrap
    width = 3 * d.depth
    left, right = d.operand((d.rows, width), 0), d.operand((d.columns, width), 0)
    line, tally = d.tensor("Out", "i32", (1, width)), d.tensor("Out", "i64", (1,))

    def start():
        return d.pick(*[f"k - {low}"] * 3, "k", "k % 32", "(k & 31)", "h", "h % 48", f"{high} - k", "k + h", "k * 2")

    def use():
        at = start()
        return d.pick(
            *[f"acc += dot_t({left}[0 :+ R, {at} :+ D], {right}[0 :+ C, {at} :+ D])"] * 3,
            f"acc += f32({left}[0 :+ R, {at} :+ C])",
            f"{line}[0, {at} :+ 8] += 1",
            f"atomic_add({line}[0 :+ 1, {at} :+ 8], 1)",
            lambda: f"{line}[0, ({at}) % 64 : ({start()}) % 61] = k % 100",
            f"{tally}[0] = {at}",
        )

    def test():
        limit = d.pick(high, low, "h", lambda: number(min(top, first + step)))
        return (
            f"{d.pick('k', 'k', f'k + {step}', 'k * 2', f'k - {low}', 'k - 9')} {d.pick('<', '<=', '>', '>=')} {limit}"
        )

    body = "\n".join(use() for _ in range(d.pick(1, 1, 2)))
    body = d.pick(
        *[body] * 3,
        lambda: f"if {test()} {{\n{body}\n}}",
        lambda: f"if {test()} {{\n{d.pick('break', 'continue')}\n}}\n{body}",
        lambda: f"{body}\nif {test()} {{\nbreak\n}}",
    )
    advance = d.pick("h += 16", "h -= 8", f"h += {2 ** (bits - 2) + 8}", "h = h * 1640531527 + 8", "h += k")
    head = f"for{d.pick('', '', '', '<unroll 2>', '<unroll 3>')} k in range({low}, {high}, {step}) {{"
    return f"""
    var acc: tile<f32>[R, C] = 0.0
    var h = {number(d.pick(0, 8, top - 7, top - 23, -top - 1, -top + 7))}
    {head}
      {body}
      {advance}
    }}
    {d.tensor("Out", "f32", (d.rows, d.columns))}[0 :+ R, 0 :+ C] = acc
    """


def widths(d):
    """Scalars that do not fit the tiles beside them, and the types that are only for storage."""

    def wide():
        number = d.pick(*WIDE)
        element = {"specials": (number,), "share": 1.0}
        return d.pick(lambda: d.scalar(number, "i64"), lambda: f"{d.tensor('In', 'i64', (1,), **element)}[0]")

    def unsigned(shape, dtype=None):
        dtype = dtype or d.pick("u8", "u16", "u32", "u32")
        top = 2 ** int(dtype[1:])
        return d.tensor("In", dtype, shape, 100, specials=(top - 1, top // 2, top // 4 * 3, top // 2 - 1), share=0.6)

    def values():
        return d.pick(lambda: d.scores(0), lambda: f"{d.tensor('In', 'f32', (d.rows, d.length))}[0 :+ R, j :+ C]")

    def comparison():
        small = d.tensor("In", "i32", (d.rows, d.length), 9, specials=EDGES_32, share=0.3)
        sides = [
            d.pick("iota(1)", "iota(1) + i32(j)", f"{small}[0 :+ R, j :+ C]"),
            d.pick(wide, lambda: f"{wide()} - j"),
        ]
        d.rng.shuffle(sides)
        return f"{d.output()} = where({sides[0]} {d.pick('<', '>=', '==', '>')} {sides[1]}, {values()}, -1.0)"

    def far_slice():
        source = d.tensor("In", "f32", (d.rows, d.length), 9)
        return d.pick(
            lambda: f"{d.output()} = {source}[0 :+ R, {wide()} + j :+ C] + 1.0",
            lambda: f"{d.tensor('Out', 'f32', (d.rows, d.length))}[{wide()} :+ R, j :+ C] = {values()}",
            lambda: f"{d.output()} = {source}[pick(i64({ids()}) + {wide()}), j :+ C]",
        )

    def ids():
        return f"{d.tensor('In', 'i32', (d.rows, 1), 9)}[0 :+ R, 0 :+ 1]"

    def wide_tile():
        return f"{d.output('i64')} = i64(iota(1) + iota(0)) {d.pick('*', '+', '-', '^')} {wide()}"

    def wide_operand():
        x = f"{d.tensor('In', 'i32', (d.rows, d.length), 9, specials=EDGES_32, share=0.3)}[0 :+ R, j :+ C]"
        form = d.pick("{} / {}", "{} % {}", "min({}, abs({}))", "max({}, -abs({}))", "{} + {}", "{} * {}", "{} & {}")
        return f"{d.output('i32')} = {form.format(x, wide())}"

    def unsigned_scalar():
        x, dtype = f"{unsigned((d.iterations,))}[j / C]", d.pick("i64", "f32")
        value = d.pick(f"{dtype}({x})", f"{dtype}({x})", f"{x} >> 4", f"{x} / 3", f"{x} % 10", f"where({x} > 9, 1, 0)")
        return f"{d.tensor('Out', dtype, (d.iterations,))}[j / C] = {value}"

    def unsigned_tile():
        x = f"{unsigned((d.rows, d.length))}[0 :+ R, j :+ C]"
        return d.pick(
            lambda: f"{d.output()} = {values()} {d.pick('+', '*')} f32({x})",
            lambda: f"{d.output()} = where(i32({x}) > 100, {values()}, 0.0)",
            lambda: f"{d.output(d.pick('i64', 'i32', 'f32', 'u8', 'u32'))} = {x}",
            lambda: f"{d.output(d.pick('u8', 'u16', 'u32'))} = {values()} * {d.scale()}",
            lambda: f"{d.output('i64')} = i64({x}) >> 3",
        )

    def unsigned_operand():
        left, right = d.operand((d.rows, d.depth), 0), unsigned((d.length, d.depth), "u8")
        return f"{d.output()} = dot_t({left}[0 :+ R, 0 :+ D], {d.half}({right}[j :+ C, 0 :+ D]))"

    def bools():
        keep = f"{d.tensor('Keep', 'bool', (d.rows, d.length), 1)}[0 :+ R, j :+ C]"
        return d.pick(
            lambda: f"{d.output()} = where({d.pick(keep, f'!{keep}')}, {values()}, -inf)",
            lambda: f"{d.output('bool')} = {values()} > 0.0{d.pick('', f' && {keep}', f' || !{keep}')}",
            lambda: f"{d.output()} = {values()}\n{d.output('bool')} = {keep}",
        )

    def bool_operand():
        left, keep = d.operand((d.rows, d.depth), 0), d.tensor("Keep", "bool", (d.length, d.depth), 1)
        return f"{d.output()} = dot_t({left}[0 :+ R, 0 :+ D], {d.half}(where({keep}[j :+ C, 0 :+ D], 1.0, 0.0)))"

    kinds = (
        comparison,
        comparison,
        far_slice,
        wide_tile,
        wide_operand,
        unsigned_scalar,
        unsigned_scalar,
        unsigned_tile,
    )
    kinds += (unsigned_tile, unsigned_operand, bools, bools, bool_operand)
    return "\n".join([d.loop(), *(d.pick(*kinds) for _ in range(d.pick(1, 2))), "}"])
