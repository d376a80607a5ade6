"""Which loads may run ahead, which tensors are constants, and whether CTAs may wait for each other."""

import pytest
from support.passes import job_of

from phobos.ir.editing import find
from phobos.ir.tile import ops

READ, WRITE = "Y[:] = X[:]", "X[:] = 1.0"
COUNT, ACQUIRE = "atomic_add(F, 0, 1)", "F[1] = atomic_add(F, 0, 1)"


def job_with(*lines, overlaps=()):
    body = "\n".join(lines).replace(" | ", "\n")
    parameters = "X: tensor<f32>[64], Y: tensor<f32>[64], Z: tensor<f32>[64], F: tensor<i32>[4], n: i32"
    return job_of(f"kernel test({parameters}) {{\n{body}\n}}", overlaps=frozenset(overlaps))


def facts(job):
    """Whether the first load of X may run ahead, and whether X is read-only."""
    tensor = job.kernel.body.args[0]
    load = next(load for load in find(job.kernel.func, ops.LoadOp) if load.memory is tensor)
    assert job.effects.read_only(tensor) == (tensor in job.effects.read_only_tensors())
    return job.effects.may_run_ahead(load), job.effects.read_only(tensor)


def loop(*lines):
    return f"for i in range(n) {{ | {' | '.join(lines)} | }}"


def either(then, otherwise):
    return f"if n > 0 {{ | {then} | }} else {{ | {otherwise} | }}"


@pytest.mark.parametrize(
    "lines",
    [
        [READ],
        [READ, ACQUIRE],
        [loop(READ), ACQUIRE],
        [loop(loop(READ), ACQUIRE)],  # the next iteration reads the same whatever the count is
        [either(ACQUIRE, READ)],
        [COUNT, READ],  # it shows only the writes of this kernel, which has none to X
        ["grid_barrier(F)", READ],
        ["atomic_add(Z, 0, 1.0)", "atomic_add(Z[:], Y[:])", READ],
        ["let total = rowsum(X[:])", ACQUIRE, "Y[:] = total"],
    ],
)
def test_a_constant_tensor(lines):
    assert facts(job_with(*lines)) == (True, True)


@pytest.mark.parametrize(
    "lines",
    [
        [READ, WRITE],
        [loop(READ), WRITE, COUNT],
        [either(WRITE, READ)],
        [READ, ACQUIRE, "Z[:] = X[:]"],
    ],
)
def test_a_load_before_all_that_may_change_its_tensor(lines):
    assert facts(job_with(*lines)) == (True, False)


@pytest.mark.parametrize(
    "lines",
    [
        [WRITE, READ],
        [ACQUIRE, READ],
        ["F[1] = load_acquire(F, 0)", READ],
        [either(ACQUIRE, "Z[0] = 1.0"), READ],
        [loop(READ, WRITE)],
        [loop(loop(READ), "F[1] = load_acquire(F, 0)")],
        [loop(READ, "F[1] = atomic_add(F, 0, 0)")],
        [loop(ACQUIRE, READ)],
        [loop(READ, loop(ACQUIRE))],
        [loop(f"if F[1] > 0 {{ {READ} }}", ACQUIRE)],
        ["var at = 0", loop("Y[:] = X[at :+ 64]", "at = atomic_add(F, 0, 1)")],
        [loop(READ, "while atomic_add(F, 0, 1) < n { }")],
        [loop(either(WRITE, READ))],
        ["grid_barrier(F)", READ, WRITE],  # another CTA's write
        ["var x = X[:]", WRITE, "Y[:] = x"],  # a pass may move the load down to its use
        ["var x = X[:] * 2.0", ACQUIRE, "Y[:] = x"],
    ],
)
def test_a_load_that_must_stay(lines):
    assert facts(job_with(*lines)) == (False, False)


def test_a_write_counts_for_every_tensor_that_it_overlaps():
    assert facts(job_with("Z[:] = 1.0", READ)) == (True, True)
    assert facts(job_with("Z[:] = 1.0", READ, overlaps=[("Z", "X")])) == (False, False)
    assert facts(job_with(READ, "Z[:] = 1.0", overlaps=[("X", "Z")])) == (True, False)


@pytest.mark.parametrize(
    ("lines", "waits"),
    [
        ([ACQUIRE], False),
        (["store_release(F, 0, 1)"], False),
        ([loop(COUNT)], False),
        ([loop(ACQUIRE)], False),
        ([loop("F[1] = atomic_add(F, 0, 0)")], True),
        ([loop("F[1] = load_acquire(F, 0)")], True),
        (["grid_barrier(F)"], True),
        (["while load_acquire(F, 0) < n { }"], True),
        (["while atomic_cas(F, 0, 0, 1) != 0 { }"], True),
        (["while fetch_add(F, 0, 0) < n { }"], True),
    ],
)
def test_whether_ctas_may_wait(lines, waits):
    assert job_with(*lines).effects.ctas_may_wait == waits
