"""One CTA as it runs, and the table of what each op does.

A scalar is a NumPy scalar, or an array with an element for each thread if it differs among them.
All threads move in step, and `active` says which of them the current op is for.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from xdsl.ir import Operation, SSAValue

from phobos.diagnostics import Diagnostic, KernelError
from phobos.ir.kernel import Kernel, span_of
from phobos.reference.numbers import Array

if TYPE_CHECKING:
    from phobos.reference.fill import Watch

OpT = TypeVar("OpT", bound=Operation)


@dataclass
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    extents: dict[str, int]
    watch: Watch
    tensors: dict[str, Array] = field(default_factory=dict)  # parameters and workspaces
    changes: int = 0  # counts the writes that another CTA could be waiting for


@dataclass
class Cta:
    launch: Launch
    block: tuple[int, ...]
    rank: int  # in its cluster
    sent: list[list[tuple[Array, ...]]]  # the cluster's: for each rank, what it has given to each gather so far
    values: dict[SSAValue, Any] = field(default_factory=dict)
    active: Array | None = None  # None for all threads
    buffer_marks: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # by `id`: a buffer, and its fill

    @property
    def threads(self) -> int:
        return self.launch.kernel.threads

    @property
    def running(self) -> Array:
        """The numbers of the active threads."""
        return np.arange(self.threads) if self.active is None else np.flatnonzero(self.active)

    def each(self, scalar: Array) -> Array:
        """The scalar's value in each active thread."""
        return np.broadcast_to(scalar, self.threads)[self.running]

    def spread(self, values: Array) -> Array:
        """The inverse of `each`. Other threads hold 0."""
        result = np.zeros(self.threads, values.dtype)
        result[self.running] = values
        return result

    def fault(self, op: Operation, message: str, help: str | None = None, thread: int | None = None) -> KernelError:
        who = f"block {self.block}" + ("" if thread is None else f", thread {thread}")
        return KernelError(str(Diagnostic("error", span_of(op), f"{message}, in {who}", help)))


# Takes the CTA and the values of the op's operands, and gives its result, a list of several, or None.
Action = Callable[..., Any]
ACTIONS: dict[type[Operation], Callable[[Any], Action]] = {}


def action(kind: type[OpT]) -> Callable[[Callable[[OpT], Action]], Callable[[OpT], Action]]:
    """Registers the function that turns an op of this kind into its action, once for each launch."""

    def register(prepare: Callable[[OpT], Action]) -> Callable[[OpT], Action]:
        ACTIONS[kind] = prepare
        return prepare

    return register
