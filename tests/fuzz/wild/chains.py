"""Long chains in which each step uses the one before it twice. A pass that walks one as a tree never ends."""


def scalar_step(d, x, table):
    bit = 1 << d.rng.randrange(6)
    return d.pick(
        f"{x} = where({table}[min({x} + {bit}, 63)] <= 1, {x} + {bit}, {x}) & 63",
        f"{x} = ({x} * {x} + 5) & 63",
        f"{x} = min({x} + {bit}, max({x}, 9))",
        f"{x} = ({x} + {x} / 2) % 61",
        f"if {x} & 1 == 1 {{\n{x} = ({x} + {bit}) % 64\n}}",
    )


def integer_step(d, x):
    return d.pick(
        *(f"{x} = {x} * {x} + 12345", f"{x} = {x} ^ {x} >> 7", f"{x} = {x} + {x} * 3", f"{x} = max({x}, 5 - {x})"),
        f"{x} = where({x} > 9, {x} - 9, {x} + 4)",
    )


def float_step(d, x):
    return d.pick(
        *(f"{x} = {x} * 0.5 + {x} * 0.5", f"{x} = max({x}, -{x})", f"{x} = where({x} > 1.0, {x} - 1.0, {x})"),
        *(f"{x} = min({x} * {x}, 3.0)", f"{x} = ({x} + {x}) / 2.0", f"{x} = {x} / (1.0 + abs({x}))"),
        f"{x} = f32(f16({x})) + {x} * 0.0",
    )


def chains(d):
    d.header.append("@index_bits(32)")
    count, table = d.rng.randint(22, 30), d.tensor("In", "i32", (64,))

    def repeated(step):
        """One step again and again, since a walk may follow only some ops; or a mixture."""
        return "\n".join([step()] * count if d.chance(0.7) else [step() for _ in range(count)])

    def scalar():
        left, right = d.operand((d.rows, 64), 0), d.operand((d.columns, 64), 0)
        first, last, start = d.pick(("0", "x", "k"), ("x", "64", "k"), ("0", "N", "k + x"))
        return f"""
        var x = {d.pick("ctx.block.x", "N % 7")}
        {repeated(lambda: scalar_step(d, "x", table))}
        var acc: tile<f32>[R, C] = 0.0
        for k in range({first}, {last}, D) {{
          acc += dot_t({left}[ctx.block.x * R :+ R, {start} :+ D], {right}[0 :+ C, {start} :+ D])
        }}
        {d.tensor("Out", "f32", (d.rows, d.columns))}[ctx.block.x * R :+ R, 0 :+ C] = acc"""

    def mask():
        return f"""{d.loop()}
        var x: tile<i32>[R, C] = iota(0) * C + iota(1) + i32(j)
        {repeated(lambda: integer_step(d, "x"))}
        {d.output()} = where(x > 0, {d.scores(0)}, 0.0)
        }}"""

    def conditions():
        steps = ("{0} && ({0} || iota(1) < N)", "!({0} && iota(0) > 3) && {0}", "{0} || {0} && iota(1) == 2")
        lines = [f"let x{i + 1} = {d.pick(*steps).format(f'x{i}')}" for i in range(count)]
        result = f"{d.output()} = where(x{count}, {d.scores(0)}, -inf)"
        first = f"let x0 = {d.tensor('In', 'i32', (d.rows, d.length))}[0 :+ R, j :+ C] < 1"
        return "\n".join([d.loop(), first, *lines, result, "}"])

    def picks():
        column = d.tensor("In", "i32", (64, 1))
        search = f"x = where({column}[pick(x + 3), 0 :+ 1] <= 1, x + 3, x)"
        return f"""
        var x: tile<i32>[R, 1] = iota(0)
        {repeated(lambda: d.pick(search, search, lambda: integer_step(d, "x")))}
        {d.tensor("Out", "i32", (d.rows, 1))}[0 :+ R, 0 :+ 1] = x + {column}[pick(x & 63), 0 :+ 1]"""

    def floats():
        source = f"{d.tensor('In', 'f32', (d.rows, d.length))}[0 :+ R, j :+ C]"
        right = f"{d.operand((d.length, d.columns), 0)}[j :+ C, 0 :+ C]"
        result = d.pick("x", "exp(x - rowmax(x))", f"dot({d.half}(x), {right})", "x / 3.0")
        return f"""{d.loop()}
        var x = {d.pick(source, lambda: d.scores(0))}
        {repeated(lambda: float_step(d, "x"))}
        {d.output(d.pick("f32", "f16"))} = {result}
        }}"""

    def sums():
        source, flags = d.tensor("In", "f32", (d.rows, d.length)), d.scalar(d.rng.randrange(2**30))
        steps = [f"if {flags} >> {i} & 1 == 1 {{\nx += rowsum({source}[0 :+ R, j :+ C])\n}}" for i in range(count)]
        result = f"{d.tensor('Out', 'f32', (d.rows, 1))}[0 :+ R, 0 :+ 1] = x"
        return "\n".join(["var x: tile<f32>[R, 1] = 0.0", d.loop(), *steps, "}", result])

    def factors():
        steps = [f"let x{i + 1} = x{i} * x{i}" for i in range(count)]
        result = f"{d.tensor('Out', 'f32', (d.rows, d.columns))}[0 :+ R, 0 :+ C] = acc"
        head = [f"let x0 = {d.scalar(-1.0)}", *steps, "var acc: tile<f32>[R, C] = 0.0", d.loop()]
        return "\n".join([*head, f"acc += {d.scores(0)} * x{count}", "}", result])

    return d.pick(scalar, scalar, mask, conditions, picks, floats, floats, sums, factors)
