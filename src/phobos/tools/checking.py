"""Checks every kernel of a file, as `compile` and `emit` both do."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from phobos import environment
from phobos.check.survey import in_order, survey
from phobos.diagnostics import CompileError, Diagnostic, Remark
from phobos.ir.kernel import Kernel
from phobos.runtime.compile.build import Library
from phobos.runtime.module import Module, load
from phobos.syntax import ParseError, parse_program, read_source, tree
from phobos.syntax.headers import DECLARING, size_names
from phobos.target import Target, find_target
from phobos.tools.common import UsageError, assignments, integer, report, split_settings


def target_of(options: argparse.Namespace) -> Target:
    return options.chip or find_target(environment.chip())


def library_of(options: argparse.Namespace) -> Library:
    if options.stdlib:
        return parse_program(read_source(options.stdlib))
    return None if options.no_std else "default"


def load_reporting_all(path: str, options: argparse.Namespace) -> Module:
    """A file with syntax errors is refused with the other mistakes too that can be seen in the rest of it."""
    try:
        return load(path)
    except ParseError as error:
        constants = {}
        with suppress(UsageError):  # a name may belong to what could not be parsed
            constants = settings_of(options.set, list(error.program.kernels.values()), path)
        found = survey(error.program, constants, library_of(options))
        error.diagnostics = in_order([*error.diagnostics, *(other for other in found if other.severity == "error")])
        raise


def check_all(module: Module, path: str, options: argparse.Namespace, only: str | None = None) -> list[Kernel] | None:
    """All kernels, or `only` one. None if there were errors, which it reports."""
    if not len(module):
        raise CompileError(None, f"{path} has no kernel")
    library = library_of(options)
    found = [module[name] for name in module]
    units = {kernel.unit: replace(kernel.unit, library=library) for kernel in found}
    kernels = list(dict.fromkeys((units[kernel.unit], kernel.name) for kernel in found))
    homes = {name: unit for unit, name in reversed(kernels)}
    for unit, name in kernels:
        if unit is not homes[name]:
            raise CompileError(unit.program.kernels[name].span, f"{path} has two kernels called `{name}`")
    constants = settings_of(options.set, [unit.program.kernels[name] for unit, name in kernels], path)
    requested = options.index_bits or environment.index_bits()
    errors: list[Diagnostic] = []
    bits, checked = 32, []
    for unit in units.values():
        bits = max(bits, unit.index_bits(constants, requested))
    for unit, name in kernels:
        if only not in (None, name):
            continue
        try:
            checked.append(unit.check(name, unit.with_sizes(name, constants), bits))
        except CompileError as error:
            errors += error.diagnostics
    for diagnostic in dict.fromkeys(errors):
        report(diagnostic, options)
    return None if errors else checked


def settings_of(words: list[str], definitions: list[tree.KernelDef], path: str) -> dict[str, int | str]:
    kinds: dict[str, str] = {}
    for definition in definitions:
        kinds |= dict.fromkeys(size_names(definition), "extent")
        kinds |= {parameter.name: "optional" for parameter in definition.parameters if parameter.is_optional}
        for attribute in definition.attributes:
            if attribute.name in DECLARING:
                kinds |= {argument.name.name: attribute.name for argument in attribute.args if argument.name}
                floats = [argument for argument in attribute.args if isinstance(argument, tree.FloatDefault)]
                kinds |= {argument.name.name: "float" for argument in floats if argument.name}
    given = assignments(split_settings(words), kinds, path)
    words_only = ("types", "float", "optional")
    return {name: text if kinds[name] in words_only else integer(name, text) for name, text in given.items()}


def report_remarks(remarks: Iterable[Remark], options: argparse.Namespace) -> bool:
    """Shows the notes and the warnings. False if one of them counts as an error."""
    shown = {str(found := remark.diagnostic()): found for remark in remarks if remark.level in ("note", "warning")}
    passed = True
    for diagnostic in shown.values():
        if options.werror and diagnostic.severity == "warning":
            diagnostic, passed = replace(diagnostic, severity="error"), False
        report(diagnostic, options)
    return passed
