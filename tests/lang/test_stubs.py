"""The stubs in `phobos.lang` are what the declarations and the library's source give."""

import pytest

from phobos.tools import stubs

FILES = stubs.files()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_generated_file_is_current(path):
    assert path.read_text("utf-8") == FILES[path], "run `make stubs`"


@pytest.mark.parametrize(
    "signature",
    [
        "cdiv(a: int, b: int) -> int",
        "sigmoid(x: float) -> float",
        "sigmoid(x: Value) -> Tile",
        "rowmean(t: Tile) -> Tile",
        "matmul(acc: Tile, A: Tile, B: Tile, m0: int, n0: int, BK: int) -> None",
    ],
)
def test_a_library_functions_types_follow_from_its_source(signature):
    assert f"def {signature}:" in FILES[stubs.FOLDER / "library.py"]
