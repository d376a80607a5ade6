"""Which tensors some variant of a kernel may write."""

from pathlib import Path

import pytest

import phobos
from phobos.runtime.compile import build

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").rglob("*.ph"))
FUNCTIONS = """
fn put(to) { to[:] = 1 }
fn put_in_b() { B[:] = 1 }
fn part(t) = t[0 :+ 2]
fn apply(f, t) { f(t) }
fn count(i, j) = fetch_add(B, 0, 1)
fn forever(t) { forever(t) }
"""


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("if N > 4 { A[0] = 1 } else if N > 2 { B[0] += 1 }", "AB"),
        ("let v = window(A[0 : N]); let w = v[0 :+ 2]; w[:] = B[0 :+ 2]", "A"),
        ("let v = flat(B); v[0, 0] = A[0]", "B"),
        ("var copy = A[:]; copy[0] = 1; B[pick(A[:])] = copy", "B"),
        ("let v = A[:]; if N { let v = B[:] }; v[0] = 1", "A"),
        ("put(A[0 :+ 2])", "A"),
        ("put_in_b()", "B"),
        ("let B = A[:]; put_in_b()", "A"),
        ("put(part(B))", "B"),
        ("apply(put, B)", "B"),
        ("var t: tile<i32>[2, 2] = generate(count)", "B"),
        ("while atomic_cas(A, 0, 0, load_acquire(B, 0)) { }", "A"),
        ("for i in range(4) { store(B[0 :+ 2], A[0], A[1]) }", "B"),
        ("topk(A[:], B[:], A[:])", "AB"),
        ("forever(A)", ""),
        ("if OFF { A[0] = 1 } else if OFF == 0 { B[0] = 1 } else { A[0] = 1 }", "B"),
        ("for OFF in range(2) { if OFF { A[0] = 1 } }", "A"),
        ("var on = 0; on = 1; if on { A[0] = 1 }", "A"),
    ],
)
def test_a_tensor_is_followed_to_its_writes(body, written):
    source = FUNCTIONS + f"@const(OFF = 0) kernel k(A: tensor<i32>[N], B: tensor<i32>[N]) {{ {body} }}"
    assert phobos.parse(source).k.unit.possibly_written("k", {"OFF": 0}) == set(written)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_checker_finds_the_same_in_the_examples(path):
    kernels = phobos.load(path)
    for name in kernels:
        unit, header = kernels[name].unit, kernels[name].header
        constants = dict(header.constants)
        while isinstance(summary := build.summarize(unit, name, constants, None, False), str):
            constants[summary] = header.aligned.get(summary, 64)
        assert unit.possibly_written(name, header.constants) == set(summary.written)
