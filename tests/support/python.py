"""Defines kernels from Python text."""

import linecache
import textwrap
import types
from typing import Annotated

PRELUDE = "from __future__ import annotations\nimport math\nimport phobos.lang as ph\n"


def define(text, name="<cell>", prelude=PRELUDE):
    """Runs the text as a notebook runs a cell."""
    text = prelude + textwrap.dedent(text)
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    module = types.ModuleType("cell")
    module.Annotated = Annotated
    exec(compile(text, name, "exec"), vars(module))
    return module
