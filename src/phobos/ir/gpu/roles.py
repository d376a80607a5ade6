"""The ops that say who runs what: the roles of warp specialization, one elected thread, and the persistent loop."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    region_def,
)

from phobos.ir.syntax import Op, YieldOp
from phobos.ir.tile.ops import require, require_one_of


@irdl_op_definition
class WarpSpecializeOp(Op):
    """Deals the CTA's warps out to the `pgpu.role`s in it, in order. The first has the kernel's own threads.

    A `pgpu.set_registers` between two roles is run by the warps of all later ones, which may share a warpgroup.
    """

    name = "pgpu.warp_specialize"
    body = region_def("single_block")

    @property
    def roles(self) -> list[RoleOp]:
        return [op for op in self.body.ops if isinstance(op, RoleOp)]

    def verify_(self) -> None:
        require(
            all(isinstance(op, RoleOp | SetRegistersOp | YieldOp) for op in self.body.ops), "it holds nothing but roles"
        )
        require(len(self.roles) > 1, "it has at least two roles")


@irdl_op_definition
class RoleOp(Op):
    """What `warps` warps run, while the other roles run beside them."""

    name = "pgpu.role"
    warps = attr_def(IntegerAttr)
    body = region_def("single_block")

    def verify_(self) -> None:
        require(isinstance(self.parent_op(), WarpSpecializeOp), "a role stands in a `pgpu.warp_specialize`")
        require(self.warps.value.data > 0, "a role has at least one warp")


@irdl_op_definition
class ElectOp(Op):
    """What one thread of the role runs."""

    name = "pgpu.elect"
    body = region_def("single_block")


@irdl_op_definition
class SetRegistersOp(Op):
    """`setmaxnreg`: a warpgroup gives up (`dec`) or takes (`inc`) registers, until each thread has `count`."""

    name = "pgpu.set_registers"
    LEADING: ClassVar = "direction"
    direction = attr_def(StringAttr)
    count = attr_def(IntegerAttr)

    def verify_(self) -> None:
        require_one_of(self.direction, "inc", "dec")
        require(self.count.value.data in range(24, 257, 8), "the count is a multiple of 8, from 24 to 256")


@irdl_op_definition
class ForEachTileOp(Op):
    """Runs its body for each tile that the entry's `order` gives this CTA. There `ctx.block` is that tile."""

    name = "pgpu.for_each_tile"
    body = region_def("single_block")
