"""The runtime's imports point one way, wherever in a file they stand."""

import ast
import graphlib
from pathlib import Path

import phobos.runtime

RUNTIME = Path(phobos.runtime.__file__).parent
# From the top down. A part imports only from itself and from later parts.
PARTS = ["pullbacks", "module", "scripts", "kernel", "plan", "graphs", "launch", "gradients", "matching", "tune"]
PARTS += ["timer", "devices", "compile", "arguments", "driver", "allocators", "forks"]
FILES = {".".join(path.relative_to(RUNTIME).with_suffix("").parts): path for path in RUNTIME.rglob("*.py")}
FILES["driver"] = FILES.pop("driver.__init__")  # the one folder that is imported as a whole
MODULES = {name: path for name, path in FILES.items() if not name.endswith("__init__")}


def imported_by(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {name for name in MODULES if f"phobos.runtime.{name}" in names}


IMPORTS = {name: imported_by(path) for name, path in FILES.items()}


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("driver") < order.index("launch.operators")


def test_the_folders_follow_the_way_of_a_launch():
    def depth(module):
        return PARTS.index(module.partition(".")[0])

    assert [(name, other) for name in MODULES for other in IMPORTS[name] if depth(other) < depth(name)] == []
    assert not any(IMPORTS[name] for name in FILES.keys() - MODULES.keys())
