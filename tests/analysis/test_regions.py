"""What may run before an op, and what after it."""

import pytest
from support.passes import job_of

from phobos.analysis.regions import may_run_after, may_run_after_in_iteration, may_run_before
from phobos.ir.builder import constant_of
from phobos.ir.editing import find
from phobos.ir.tile import ops

BRANCH = "Y[0] = 0; if n > 0 { Y[1] = 0 } else { Y[2] = 0 }; Y[3] = 0"
LOOP = f"Y[4] = 0; for i in range(n) {{ {BRANCH} }}; Y[5] = 0"


def stores_in(region_of, body):
    """Each store goes by its subscript, and the region is that of store 1."""
    func = job_of(f"kernel test(Y: tensor<i32>[8], n: i32) {{ {body} }}").kernel.func
    stores = {constant_of(op.offsets[0]): op for op in find(func, ops.SetOp)}
    region = region_of(stores[1])
    return {number for number, op in stores.items() if op in region}


@pytest.mark.parametrize(("body", "before", "later"), [(BRANCH, {0}, {3}), (LOOP, {0, 1, 2, 3, 4}, {0, 1, 2, 3, 5})])
def test_the_other_side_of_a_branch_counts_only_in_a_loop(body, before, later):
    assert stores_in(lambda op: may_run_before([op]), body) == before
    assert stores_in(lambda op: may_run_after([op]), body) == later


def test_within_an_iteration_the_loops_earlier_ops_do_not_follow():
    assert stores_in(may_run_after_in_iteration, LOOP) == {3, 5}
