"""Tests from IR to IR: a few lines go into a pass, and the lines that matter are looked for in what comes out.

    ir = after(canonicalize, '''
        func.func @test(%X: global f32[8, 8]) {
          %x = tile.load %X[i32(0), i32(0)] : f32[8, 8]
          %y = tile.elementwise mul %x, f32(1.0) : f32[8, 8]
          tile.store %X[i32(0), i32(0)], %y
        }''')
    ir.has("%x = tile.load ..", "tile.store %X[..], %x")
    ir.lacks("mul")

The IR is abbreviated in the same way going in and coming out:

    f32[8, 8]           !tile.value<f32[8, 8]>
    global f32[8, 8]    !tile.memory<global f32[8, 8]>
    i32(0)              an `arith.constant`, where it is used
    nothing             `{axes = array<i32: 0, 1>}` on a load or a store, and `func.return`

A kernel's source may stand in place of the IR, for a pass that needs many others to have run: see `up_to`.
"""

import dataclasses
import re

from support.lowering import jobs_of

from phobos import compiler
from phobos.analysis.job import Job
from phobos.diagnostics import Source
from phobos.ir.gpu.verify import verify_ops
from phobos.ir.text import parse_kernels, tile_text
from phobos.runtime.compile.assumed import as_launched
from phobos.schedule.heuristics import propose
from phobos.target import find_target

DTYPE = r"(?:bf16|f8e\w+|[fiu]\d+|bool)"
CONSTANT = rf"\b({DTYPE})\(([^)]+)\)"
AXES = " {axes = array<i32: 0, 1>}"


def _spelled_out(text, threads, index_bits):
    constants = {}

    def named(match):
        return constants.setdefault(match.groups(), f"%constant{len(constants)}")

    text = re.sub(CONSTANT, named, text.strip())
    text = re.sub(r"(tile\.load [^]\n]*\]|tile\.store [^{\n]*$)(?= :|$)", rf"\1{AXES}", text, flags=re.MULTILINE)
    text = re.sub(rf"\b(global|shared) {DTYPE}\[[^]]*\]", r"!tile.memory<\g<0>>", text)
    text = re.sub(rf"(?<!global )(?<!shared )(?<!<)\b{DTYPE}\[[^]]*\]", r"!tile.value<\g<0>>", text)
    header, body = text.removesuffix("}").split("{", 1)
    defined = "".join(f" {name} = arith.constant {number} : {dtype}" for (dtype, number), name in constants.items())
    function = f"{header} attributes {{tile.threads = {threads}}} {{{defined}{body} func.return }}"
    return f"builtin.module attributes {{tile.index_bits = {index_bits}}} {{ {function} }}"


def _abbreviated(text):
    for name, number, dtype in re.findall(r"(%\w+) = arith.constant (\S+) : (\w+)", text):
        text = re.sub(rf" *{name} = .*\n", "", text)
        text = re.sub(rf"{name}\b", f"{dtype}({float(number) if '.' in number else number})", text)
    return re.sub(r"!tile\.(?:value|memory)<([^>]*)>", r"\1", text).replace(AXES, "")


def job_of(text, chip="sm_90a", threads=128, index_bits=32, **options):
    """The job of one function of abbreviated IR, or of one kernel's source, for dense tensors."""
    target = find_target(chip)
    if text.lstrip().startswith("func.func"):
        (kernel,) = parse_kernels(Source("test.mlir", _spelled_out(text, threads, index_bits)))
        assumed = as_launched(kernel.parameters, target)
    else:
        ((kernel, assumed),) = jobs_of(text, chip)
    assumed = dataclasses.replace(assumed, **options)
    return Job(kernel, assumed, target, propose(kernel, assumed, target)[0])


def up_to(last):
    """The compiler's passes, from its first through this one."""
    passes = [*compiler.TRANSFORMS, *compiler.PIPELINING, *compiler.PLANNING, *compiler.ALLOCATION, *compiler.EXPANSION]
    return passes[: passes.index(last) + 1]


def after(passes, text, chip="sm_90a", **settings):
    """What a pass, or a list of them, makes of the text. The IR is verified after each."""
    job = job_of(text, chip, **settings)
    for run_pass in [passes] if callable(passes) else passes:
        run_pass(job)
        verify_ops(job.kernel.func)
    return Printed(job, job.kernel)


def through(last, text, chip="sm_90a", **settings):
    """As `after(up_to(last), ..)`, but quicker, since only the last pass's IR is verified."""

    def run_all(job):
        for run_pass in up_to(last):
            run_pass(job)

    return after(run_all, text, chip, **settings)


class Printed:
    def __init__(self, job, kernel):
        self.job = job
        self.text = _abbreviated(tile_text([kernel], job.target.name))
        self.remarks = "\n".join(remark.message for remark in kernel.remarks)

    def has(self, *lines):
        """Asserts that parts of lines come in this order. `..` is any text, and a `%name` the same value each time."""
        seen = set()

        def translated(piece):
            if piece == "..":
                return ".*"
            if not piece.startswith("%"):
                return re.escape(piece)
            is_new = piece not in seen
            seen.add(piece)
            return rf"(?P<v{piece[1:]}>%\w+)\b" if is_new else rf"(?P=v{piece[1:]})\b"

        patterns = ["".join(map(translated, re.split(r"(\.\.|%\w+)", line))) for line in lines]
        for count, line in enumerate(lines, 1):
            assert re.search(r".*\n(?s:.*?)".join(patterns[:count]), self.text), f"no `{line}` in:\n{self.text}"
        return self

    def lacks(self, *texts):
        for text in texts:
            assert text not in self.text, f"`{text}` is in:\n{self.text}"
        return self

    def count(self, text):
        return self.text.count(text)
