"""Gathers functions into one LLVM module, with their source lines, and turns that into PTX."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

from phobos.codegen.back_end import TRIPLE, run_llvm, run_llvm_apart
from phobos.codegen.llvm import Function
from phobos.codegen.ptxas_faults import avoid_ptxas_faults
from phobos.diagnostics import Span
from phobos.target import FP8_PTX_VERSION, VECTOR_ATOMICS_PTX_VERSION, Target

MOST_INTEGER_STEPS = 1000  # in a function that gets all of LLVM's back end; the bundled kernels have hundreds
_CALL_NUMBER = re.compile(r" // callseq \d+.*")  # LLVM counts calls through all the compilations of a process
_INTEGER_STEP = re.compile(r"= (?:add|sub|mul|shl|sdiv|srem)[a-z ]* i(?:32|64)")


def quoted(text: str | bytes) -> str:
    """As a string literal of LLVM."""

    def escaped(byte: int) -> str:
        return chr(byte) if 0x20 <= byte < 0x7F and chr(byte) not in '"\\' else f"\\{byte:02X}"

    return '"' + "".join(map(escaped, os.fsencode(text))) + '"'


class Module:
    def __init__(self, span: Span) -> None:
        self.globals: dict[str, str] = {}  # definitions and declarations, by name
        self.integer_steps: dict[str, int] = {}  # by function
        self._functions: list[str] = []
        self._metadata = {'distinct !{!0, !{!"llvm.loop.unroll.disable"}}': "!0"}
        self._unit = self._node(
            f"distinct !DICompileUnit(language: DW_LANG_C, file: {self._file(span)}, isOptimized: true, "
            "emissionKind: DebugDirectivesOnly)"
        )

    def _node(self, text: str) -> str:
        return self._metadata.setdefault(text, f"!{len(self._metadata)}")

    def _file(self, span: Span) -> str:
        # ptxas knows no escape for a quote, and LLVM drops the lines of a file with no name.
        name = span.source.name.replace('"', "'").encode(errors="replace") or b"<string>"
        return self._node(f'!DIFile(filename: {quoted(name)}, directory: "")')

    def _subprogram(self, name: str, span: Span) -> str:
        return self._node(
            f"distinct !DISubprogram(name: {quoted(name)}, file: {self._file(span)}, line: {span.line}, "
            f"type: !DISubroutineType(types: !{{}}), unit: {self._unit}, spFlags: DISPFlagDefinition)"
        )

    def start(self, name: str, span: Span) -> Function:
        subprogram = self._subprogram(name, span)

        def locate(at: Span) -> str:
            scope = self._node(f"!DILexicalBlockFile(scope: {subprogram}, file: {self._file(at)}, discriminator: 0)")
            return self._node(f"!DILocation(line: {at.line}, column: {min(at.column, 65535)}, scope: {scope})")

        return Function(locate, span)

    def finish(self, f: Function, name: str, span: Span, parameters: Sequence[str], attributes: dict[str, str]) -> None:
        self.globals.update(f.declarations)
        spelled = " ".join(f'"{key}"="{value}"' for key, value in attributes.items())
        head = f"define ptx_kernel void @{quoted(name)}({', '.join(parameters)}) convergent nounwind {spelled}"
        self._functions.append(f"{head} !dbg {self._subprogram(name, span)} {{\n{f.text()}\n}}")
        self.integer_steps[name] = len(_INTEGER_STEP.findall(self._functions[-1]))

    def text(self) -> str:
        version = self._node('!{i32 2, !"Debug Info Version", i32 3}')
        nodes = [f"{name} = {text}" for text, name in self._metadata.items()]
        named = [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{{version}}}"]
        return "\n".join([f'target triple = "{TRIPLE}"', *self.globals.values(), *self._functions, *named, *nodes, ""])


def ptx_version(text: str, target: Target) -> tuple[int, int]:
    """Only code with fp8 instructions asks for a driver that new."""
    return max(target.ptx_version, FP8_PTX_VERSION) if re.search(r"\.e(4m3|5m2)", text) else target.ptx_version


def to_ptx(module: Module, target: Target, show: Callable[[str, str], None] | None = None) -> str:
    text = module.text()
    if show:
        show("codegen", text)
    version = ptx_version(text, target)
    if re.search(r"red\.global\.add(\.noftz)?\.v[24]", text) or "st.async." in text:  # both came with that version
        version = max(version, VECTOR_ATOMICS_PTX_VERSION)
    run = run_llvm_apart if max(module.integer_steps.values()) > MOST_INTEGER_STEPS else run_llvm
    ptx, optimized = run(text, target.name, "+ptx{}{}".format(*version), show is not None)
    if show:
        show("llvm-optimize", optimized)
    return avoid_ptxas_faults(_CALL_NUMBER.sub("", ptx))
