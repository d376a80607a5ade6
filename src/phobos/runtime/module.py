"""The kernels of one source."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from phobos.diagnostics import CompileError, LaunchError, Source
from phobos.runtime.compile.build import Unit
from phobos.runtime.kernel import Kernel
from phobos.syntax import make_source, parse_program, read_source, tree


class Module:
    """The kernels of one source, as attributes and by name. Iterating gives the names."""

    def __init__(self, source_name: str, kernels: Mapping[str, Kernel]) -> None:
        self._source_name, self._kernels = source_name, dict(kernels)
        vars(self).update({name: kernel for name, kernel in self._kernels.items() if name not in vars(self)})

    def _missing(self, name: str) -> str:
        cure = tree.suggestion(name, self._kernels) or f"its kernels are: {', '.join(self._kernels) or 'none'}"
        return f"{self._source_name} has no kernel `{name}`; {cure}"

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NoSuchKernel(self._missing(name))

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str) or name not in self._kernels:
            raise NoSuchKernel(self._missing(str(name)))
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._source_name, self._kernels)

    def __repr__(self) -> str:
        return f"<kernels of {self._source_name}: {', '.join(self._kernels)}>"


class NoSuchKernel(LaunchError, AttributeError, LookupError):
    pass


def load(path: str | os.PathLike[str]) -> Module:
    """The kernels of a `.ph` file, or of a `.py` file, which is run. Each is checked and compiled at its first use."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (file := os.fsdecode(path)):
        raise CompileError(None, f"`load` takes the path of a file, not {path!r}")
    if file.lower().endswith(".py"):
        from phobos.runtime.scripts import names_defined_by

        defined = names_defined_by(file)
        return Module(file, {name: value for name, value in defined.items() if isinstance(value, Kernel)})
    if file.lower().endswith(".mlir"):
        raise CompileError(None, f"{file} is IR, and this takes a `.ph` or `.py` file", "`phobos compile` takes gpu IR")
    return _module_of(read_source(file))


def parse(text: str, name: str = "<string>") -> Module:
    """The kernels of a text, which diagnostics will call `name`."""
    if not isinstance(text, str | bytes):
        raise CompileError(None, f"`parse` takes the text of a program, not {text!r}", "`load` reads a file")
    return _module_of(make_source(text, str(name)))


def _module_of(source: Source) -> Module:
    unit = Unit(parse_program(source))
    return Module(source.name, {name: Kernel(unit, name) for name in unit.program.kernels})
