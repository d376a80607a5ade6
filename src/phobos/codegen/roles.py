"""Which threads run what: the roles of warp specialization, and an elected thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from phobos.codegen import ptx
from phobos.codegen.assembly import Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.roles import ElectOp, RoleOp, SetRegistersOp, WarpSpecializeOp


@emits(WarpSpecializeOp)
def _warp_specialize(e: Emitter, op: WarpSpecializeOp) -> None:
    def run_roles(roles: Sequence[RoleOp], first_warp: int) -> list[Value]:
        if isinstance(trade := roles[0].prev_op, SetRegistersOp):
            e.emit(trade)
        return divide(roles, first_warp)

    def divide(roles: Sequence[RoleOp], first_warp: int) -> list[Value]:
        if len(roles) == 1:
            replace(e, first_warp=first_warp).emit_block(roles[0].body.block)
            return []
        end = first_warp + roles[0].warps.value.data
        return e.f.branch(e.warp >= end, lambda: run_roles(roles[1:], end), lambda: divide(roles[:1], first_warp))

    run_roles(op.roles, 0)


@contextmanager
def one_thread(e: Emitter) -> Iterator[None]:
    """What is written meanwhile is run by one thread of the role."""
    if e.is_elected:
        yield
    else:
        with e.f.when(e.warp.equals(e.first_warp)), e.f.when(ptx.elect(e.f)):
            yield


@emits(ElectOp)
def _elect(e: Emitter, op: ElectOp) -> None:
    with one_thread(e):
        replace(e, is_elected=True).emit_block(op.body.block)


@emits(SetRegistersOp)
def _set_registers(e: Emitter, op: SetRegistersOp) -> None:
    run(e.f, f"setmaxnreg.{op.direction.data}.sync.aligned.u32", op.count.value.data)


@emits(gpu.ReloadThreadIdOp)
def _reload_thread_id(e: Emitter, op: gpu.ReloadThreadIdOp) -> None:
    e.thread = reloaded_thread(e)


def reloaded_thread(e: Emitter) -> Value:
    """The thread's number, such that what is computed from it is computed again here, and not held from before."""
    return run(e.f, "mov.u32", Out("i32"), "%tid.x")[0] % 2 ** (e.entry.threads - 1).bit_length()
