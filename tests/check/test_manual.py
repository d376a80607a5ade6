"""The manual names all that the checker knows."""

import re
from pathlib import Path

from phobos.check import quantized
from phobos.check.builtins import ALONG_AXES, BUILTINS, COLLECTIVES

DOCS = Path(__file__).parents[2] / "docs"


def test_every_built_in_is_described():
    text = (DOCS / "language.md").read_text()
    known = *BUILTINS, *COLLECTIVES, *ALONG_AXES
    names = [name for name in known if not name.startswith("_") and name not in quantized.BUILTINS]
    assert [name for name in names if not re.search(rf"[` (\[]{name}[` (<]", text)] == []
