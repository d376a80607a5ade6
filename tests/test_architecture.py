"""docs/architecture.md shows what the compiler really does."""

import re
from pathlib import Path

from phobos import compiler
from phobos.tools.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", PAGE, re.M | re.S)


def pattern(line):
    """Any name stands for each `%name`, and anything for `..`."""
    pieces = (re.sub(r"%\w+", r"%\\w+", re.escape(piece)) for piece in line.split(".."))
    return ".*".join(pieces)


def test_each_excerpt_is_in_the_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("gemm.ph").write_text(next(text for language, text in BLOCKS if not language))
    main(["emit", "gemm.ph", "--stage", "tile", "-o", "tile.out"])
    main(["emit", "gemm.ph", "--chip", "sm_90a", "-o", "gpu.out"])
    monkeypatch.setenv("PHOBOS_PRINT_PHASES", "1")
    main(["compile", "gemm.ph", "--chip", "sm_90a", "-o", "ptx.out"])
    output = "".join([*capsys.readouterr(), *(path.read_text() for path in tmp_path.glob("*.out"))])
    lines = [line for language, text in BLOCKS if language in ("mlir", "ptx") for line in text.splitlines()]
    assert lines and [line for line in lines if not re.search(pattern(line), output)] == []


def test_every_pass_is_described():
    passes = *compiler.TRANSFORMS, *compiler.PIPELINING, *compiler.PLANNING, *compiler.ALLOCATION, *compiler.EXPANSION
    assert [one.__name__ for one in passes if f"`{one.__name__}`" not in PAGE] == []
