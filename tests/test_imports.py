"""The parts of the package import only from parts below them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "phobos"

# From the top down. A part may import from later rows; the values of the last row may also import each other.
LAYERS = [
    {"__main__"},
    {"tools"},
    {"lang", "torch", "jax", "peak"},
    {"__init__"},
    {"runtime"},
    {"explain", "gradients"},
    {"compiler"},
    {"reference"},
    {"codegen"},
    {"lower"},
    {"transforms"},
    {"analysis"},
    {"schedule"},
    {"check"},
    {"ir", "sim"},
    {"syntax", "toolkit"},
    {"quant"},
    {"layout", "std", "target", "diagnostics", "dtypes", "contract", "options", "environment", "limits"}
    | {"intmath", "frozen"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
# The simulator must not be able to share the compiler's mistakes.
SIMULATOR_MAY_IMPORT = {"contract", "diagnostics", "dtypes", "target"}
# Code generation only translates the gpu IR, so it has nothing to ask of a pass or an analysis.
CODEGEN_MAY_NOT_IMPORT = {"lower", "transforms", "analysis", "schedule", "check"}


def imported_parts(path):
    package = ("phobos", *path.relative_to(PACKAGE).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names = [[*base, *(node.module.split(".") if node.module else ()), alias.name] for alias in node.names]
        else:
            continue
        for name in names:
            if name[0] == "phobos":
                yield node.lineno, name[1] if name[1:] and name[1] in DEPTH else "__init__"


def allowed(importer, imported):
    if importer == "sim":
        return imported in {"sim", *SIMULATOR_MAY_IMPORT}
    if importer == "codegen" and imported in CODEGEN_MAY_NOT_IMPORT:
        return False
    return importer == imported or DEPTH[importer] < DEPTH[imported] or {importer, imported} <= LAYERS[-1]


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_part_has_a_layer():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} <= set(DEPTH)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_imports_point_down(part):
    wrong = [
        f"{path.relative_to(PACKAGE)}:{line} imports {imported}"
        for path in PACKAGE.rglob("*.py")
        if part_of(path) == part
        for line, imported in imported_parts(path)
        if not allowed(part, imported)
    ]
    assert wrong == []
