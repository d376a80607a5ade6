"""Which tensors a kernel reads and writes, and which memories may be one."""

from __future__ import annotations

from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.contract import Parameter
from phobos.ir.kernel import Kernel
from phobos.ir.walking import accesses_in, root_of
from phobos.options import Options


def tensor_uses(kernel: Kernel) -> tuple[set[str], set[str]]:
    """The names of the tensors that are read, and of those that are written."""
    read: set[str] = set()
    written: set[str] = set()
    for access in accesses_in(kernel.func):
        if isinstance(access.root, BlockArgument):
            name = kernel.parameters[access.root.index].name
            read |= {name} if access.reads else set()
            written |= {name} if access.writes else set()
    return read, written


def describe_parameters(kernel: Kernel) -> list[Parameter]:
    """As the contract lists them."""
    read, written = tensor_uses(kernel)
    described: list[Parameter] = []
    for p in kernel.parameters:
        described.append({"name": p.name, "kind": "scalar" if p.shape is None else "tensor", "dtype": p.dtype.name})
        if p.shape is not None:
            described[-1].update({"shape": list(p.shape), "read": p.name in read, "written": p.name in written})
    return described


class Effects:
    def __init__(self, kernel: Kernel, options: Options) -> None:
        self._kernel = kernel
        self._overlaps = options.overlaps

    def name(self, root: SSAValue) -> str | None:
        return self._kernel.parameters[root.index].name if isinstance(root, BlockArgument) else None

    def overlap(self, a: SSAValue, b: SSAValue) -> bool:
        """Whether different positions of these roots may be one address."""
        pair = self.name(a), self.name(b)
        return pair in self._overlaps or pair[::-1] in self._overlaps

    def may_alias(self, a: SSAValue, b: SSAValue) -> bool:
        return a is b or self.overlap(a, b)

    def written_in(self, op: Operation, memory: SSAValue) -> bool:
        """Whether anything in `op` may change what `memory` holds, or makes another CTA's change visible."""
        root = root_of(memory)
        meetings = [inner for inner in op.walk() if "synchronizes" in inner.attributes]
        # A value that is read may signal the writes of anyone. A grid barrier only shows those of this kernel.
        if any(meeting.results for meeting in meetings):
            return True
        scope = self._kernel.func if meetings else op
        return any(access.writes and self.may_alias(access.root, root) for access in accesses_in(scope))

    def read_only_tensors(self) -> set[SSAValue]:
        """All for which `read_only` holds, in one walk."""
        func = self._kernel.func
        if any(op.results and "synchronizes" in op.attributes for op in func.walk()):
            return set()
        written = {access.root for access in accesses_in(func) if access.writes}
        return {tensor for tensor in self._kernel.body.args if not any(self.may_alias(w, tensor) for w in written)}

    def read_only(self, memory: SSAValue) -> bool:
        return not self.written_in(self._kernel.func, memory)
