"""From source text to the syntax tree, and what a kernel's header says. Nothing here imports xdsl.

tree                    the nodes, which both spellings share
source, lexer, parser   a `.ph` file, with `expressions` and `unpacking`
habits, resuming        the help after a mistake, and where parsing goes on
python                  a kernel in Python, with the files that start with `python_`
headers                 a kernel's attributes and parameters, with `attributes`, `sizes` and `integers`
library                 the standard library, parsed as it is needed
"""

from phobos.syntax.headers import Header, Parameter, header
from phobos.syntax.parser import ParseError, parse_program
from phobos.syntax.source import make_source, read_source
from phobos.syntax.tree import FunctionDef, KernelDef, Program

__all__ = [
    "FunctionDef",
    "Header",
    "KernelDef",
    "Parameter",
    "ParseError",
    "Program",
    "header",
    "make_source",
    "parse_program",
    "read_source",
]
