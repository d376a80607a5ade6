"""An entry's parameters, and the tests of what it assumes about them."""

from __future__ import annotations

from phobos.codegen.assembly import run
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import BITS, Guard, Number, Value, all_of
from phobos.codegen.memories import Memory
from phobos.codegen.words import type_of
from phobos.contract import Argument, Formula
from phobos.diagnostics import CompileError
from phobos.dtypes import BOOL, DType
from phobos.intmath import round_up
from phobos.ir.types import MemoryType, dtype_of
from phobos.limits import MAX_EXTENT, MAX_PARAMETER_BYTES
from phobos.options import TensorClass
from phobos.target import MAX_NARROW_EXTENT


class Signature:
    def __init__(self, e: Emitter) -> None:
        self.e = e
        self.arguments: list[Argument] = []
        self._types: list[str] = []
        self._promises: list[Guard] = []

    def add(self, name: str, type: str, formula: Formula) -> Value:
        """A parameter that the contract calls `name`, and LLVM `type`."""
        self.arguments.append({"type": name, "value": formula})
        self._types.append(type)
        return Value(self.e.f, type, f"%p{len(self._types) - 1}")

    def parameters(self) -> list[str]:
        """The parameters as LLVM declares them. Tensor maps come last, as they are known only after the body."""
        self._check_size()
        maps = [f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{i}' for i in range(len(self.e.tensor_maps))]
        return [f"{type} %p{i}" for i, type in enumerate(self._types)] + maps

    def _check_size(self) -> None:
        total = 0
        for size in [BITS[type] // 8 for type in self._types] + [128] * len(self.e.tensor_maps):
            total = round_up(total, min(size, 64)) + size
        if total > MAX_PARAMETER_BYTES:
            message = f"the arguments of `{self.e.name}` take {total:,} bytes, and the limit is {MAX_PARAMETER_BYTES:,}"
            raise CompileError(self.e.span, message, "stack tensors of one shape along a new axis")

    def bind_parameters(self) -> None:
        e = self.e
        for name, value in zip(e.entry.names, e.function.args, strict=True):
            dtype = dtype_of(value)
            if isinstance(value.type, MemoryType):
                e.values[value] = self._tensor(name, dtype, value.type.data.shape)
            else:
                scalar = self.add(dtype.name, "i8" if dtype == BOOL else type_of(dtype), ["scalar", name])
                e.values[value] = scalar.compare("ne", 0) if dtype == BOOL else scalar
        self._promises += [(e.extents[name] % n).equals(0) for name, n in e.entry.aligned.items() if name in e.extents]
        if e.entry.traps_on_entry and isinstance(kept := all_of(self._promises), Value):
            run(e.f, "trap", guard=~kept)

    def _tensor(self, name: str, dtype: DType, shape: tuple[int | str, ...]) -> Memory:
        e, index = self.e, self.e.entry.index.name
        _, address = (self.add("u64", "i64", ["address", name]) for _ in range(2))
        self.add(index, index, 0)
        given = [self.add(index, index, ["size", name, axis]) for axis in range(len(shape))]
        strides = [self.add(index, index, ["stride", name, axis]) for axis in range(len(shape))]
        sizes = [
            e.extents.setdefault(size, given[i]) if isinstance(size, str) else size for i, size in enumerate(shape)
        ]

        facts, element_bytes = e.entry.tensors.get(name, TensorClass()), dtype.bytes
        strides_bytes: list[Number] = [stride.resized("i64") * element_bytes for stride in strides]
        self._promises.append((address % facts.address_multiple).equals(0))
        longest = MAX_NARROW_EXTENT if facts.mappable else MAX_EXTENT
        if facts.mappable or index == "i64":
            self._promises += [size.compare("ule", longest) for size in sizes if isinstance(size, Value)]
        for axis, (size, stride) in enumerate(zip(given, strides, strict=True)):
            if axis == facts.unit_axis:
                strides_bytes[axis] = element_bytes
                self._promises += [stride.equals(1) | (size <= 1), (size % facts.extent_multiple).equals(0)]
            else:
                self._promises.append((stride * element_bytes % facts.stride_multiple).equals(0) | (size <= 1))
        return Memory(address, sizes, strides_bytes)
