"""Reads a kernel's attributes and parameters, which is all that a launcher needs before it compiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from phobos.contract import Formula
from phobos.diagnostics import CompileError, DoesNotFit, Remark, Source, Span
from phobos.dtypes import DTYPES, DType
from phobos.frozen import frozen
from phobos.limits import MAX_RANK, MAX_VARIANTS
from phobos.syntax import habits, sizes, tree
from phobos.syntax.attributes import AttributeReader

# Integers for tuned names, `@const` names and fixed extents. An element type, or its name, for `@types`.
# A float constant is given as its text, which tells -0.0 from 0.0 in a key.
# `ABSENT` for an optional tensor that is None.
Constants = Mapping[str, int | str | DType]
ABSENT = "None"

# With those that start with `__`, these names make ptxas refuse an entry, or LLVM abort.
_RESERVED = frozenset({"_", "WARP_SZ", "A7", "function_name", "inlined_at", "vprintf"})
DECLARING = ("autotune", "const", "types")  # the attributes that introduce names
_REPEATABLE = (*DECLARING, "aligned", "registers", "cluster", "shared", "global")


@frozen
class Parameter:
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for a scalar; a name is an extent read at launch
    type_name: str | None = None  # the name of `@types` that stands for `dtype`
    is_optional: bool = False


@dataclass
class Header:
    name: str
    span: Span
    parameters: tuple[Parameter, ...] = ()  # without those that are absent
    absent: tuple[str, ...] = ()  # the optional tensors that are None in this variant
    tuned: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the values to search, in order
    consts: dict[str, int] = field(default_factory=dict)  # the defaults of `@const`
    floats: dict[str, float] = field(default_factory=dict)  # this variant's float constants
    types: dict[str, tuple[DType, ...]] = field(default_factory=dict)  # the choices of `@types`
    constants: dict[str, int] = field(default_factory=dict)  # this variant's tuned and `@const` names, and extents
    bound_types: dict[str, DType] = field(default_factory=dict)  # this variant's types
    extents: list[str] = field(default_factory=list)  # those left to the launch
    formulas: dict[str, Formula] = field(default_factory=dict)  # the sizes that follow from them, by their text
    unbound: dict[str, Span] = field(default_factory=dict)  # extents that only formulas have, and that must be given
    aligned: dict[str, int] = field(default_factory=dict)
    tune_by: tuple[str, ...] | None = None  # the only extents that start a new search
    index_bits: int | None = None
    threads: int = 256
    min_blocks: int | None = None
    max_registers: int | None = None
    precise: bool = False
    tensorcore: str | None = None  # what `f32` operands are rounded to: `f16`, `bf16` or `tf32`
    pipeline: Literal["default", "required", "off"] = "default"
    pipeline_depth: int | None = None
    dynamic_shared: bool = False
    persistent: bool = False
    blocks: int | None = None  # the constant grid of `@persistent(n)`
    placements: dict[str, tuple[str, Span]] = field(default_factory=dict)  # of workspaces: `shared` or `global`
    grid_barriers: tuple[int, Span] | None = None  # the count that is insisted on
    warnings: list[Remark] = field(default_factory=list)


def header(kernel: tree.KernelDef, constants: Constants | None = None) -> Header:
    """Names that `constants` leaves out take their first value. Names that the kernel lacks are ignored."""
    return _Reader(kernel, constants or {}).read()


def attribute_names() -> list[str]:
    nowhere = Span(Source("", ""), 1, 1)
    return list(_Reader(tree.KernelDef(nowhere, "", (), (), ()), {}).readers)


def size_names(kernel: tree.KernelDef) -> list[str]:
    """The extents and constants that the types of its parameters mention."""
    written = [size for parameter in kernel.parameters for size in parameter.type.sizes]
    return list(dict.fromkeys(name for size in written for name in sizes.names_in(size)))


def element_type(name: tree.Name, bound: Mapping[str, DType]) -> DType:
    if dtype := bound.get(name.name) or DTYPES.get(name.name):
        return dtype
    ours = habits.TYPES.get(name.name)
    help = f"write `{ours}`" if ours else f"the types are {', '.join([*bound, *DTYPES])}"
    help = habits.PACKED_TYPES.get(name.name, help)
    if name.name == "constexpr":
        help = "declare constants before the kernel, with `@const(NAME = value)` or `@autotune(NAME in [..])`"
    raise CompileError(name.span, f"unknown type `{name.name}`", help)


def _walk_by_doubling(values: list[int]) -> tuple[int, ...]:
    if len(values) == 2 and 0 < values[0] < values[1]:
        low, high = values
        values = [*(low << step for step in range(high.bit_length()) if low << step < high), high]
    return tuple(dict.fromkeys(values))


class _Reader(AttributeReader):
    def __init__(self, kernel: tree.KernelDef, given: Constants) -> None:
        self.kernel = kernel
        self.given = given
        self.header = Header(kernel.name, kernel.span)
        super().__init__(self.header.constants)
        self.readers: dict[str, Callable[[tree.Attribute], object]] = {
            "autotune": self.autotune,
            "const": self.const,
            "types": self.types,
            "tune_by": self.tune_by,
            "launch": self.launch,
            "aligned": self.aligned,
            "tensorcore": self.tensorcore,
            "precise": self.precise,
            "pipeline": self.pipeline,
            "index_bits": self.index_bits,
            "dynshared": self.dynshared,
            "persistent": self.persistent,
            "shared": self.placement,
            "global": self.placement,
            "grid_barriers": self.grid_barriers,
            "padstage": lambda attribute: self.positional(attribute, 0, 0),
            "swizzle": lambda attribute: self.word(attribute, ("on", "off")),
            "registers": lambda attribute: self.positional(attribute, 0, len(attribute.args)),
            "cluster": self.lists,
        }

    def read(self) -> Header:
        self.check_name()
        seen = set()
        for attribute in self.kernel.attributes:
            name = attribute.name
            if name not in self.readers:
                help = tree.suggestion(name, self.readers, "@")
                help = help or "the attributes are " + ", ".join(f"@{known}" for known in self.readers)
                raise CompileError(attribute.span, f"unknown attribute `@{name}`", help)
            if name in seen and name not in _REPEATABLE:
                raise CompileError(attribute.span, f"`@{name}` is given twice")
            seen.add(name)
            if name in DECLARING:
                self.readers[name](attribute)
        self.read_parameters()
        for attribute in self.kernel.attributes:
            if attribute.name not in DECLARING:
                self.readers[attribute.name](attribute)
        return self.header

    def check_name(self) -> None:
        """It becomes the name of a PTX entry."""
        name, span = self.kernel.name, self.kernel.span
        if not name.isascii():
            raise CompileError(span, f"a kernel's name is made of ASCII letters, digits and `_`, and `{name}` is not")
        if name in _RESERVED or name.startswith("__"):
            message = f"a kernel cannot be called `{name}`, since PTX reserves that name"
            raise CompileError(span, message, f"call it `{name.strip('_') or 'my'}_kernel`")

    def read_parameters(self) -> None:
        found, written = self.header, self.kernel.parameters
        found.absent = tuple(p.name for p in written if p.is_optional and self.is_absent(p))
        found.parameters = tuple(self.parameter(p) for p in written if p.name not in found.absent)
        found.unbound = {name: span for name, span in found.unbound.items() if name not in found.extents}

    def is_absent(self, parameter: tree.ParameterDef) -> bool:
        name = parameter.name
        if parameter.type.kind != "tensor":
            raise CompileError(parameter.span, f"`{name}` is no tensor, so it cannot be optional", "always pass it")
        others = [found for p in self.kernel.parameters for size in p.type.sizes for found in sizes.names_in(size)]
        if name in (*others, *self.header.constants, *self.header.floats, *self.header.types):
            raise CompileError(parameter.span, f"`{name}` names both an optional tensor and a constant or an extent")
        if self.given.get(name, ABSENT) != ABSENT:
            raise CompileError(parameter.span, f"the optional tensor `{name}` can only be set to None")
        return name in self.given

    def parameter(self, parameter: tree.ParameterDef) -> Parameter:
        declared = parameter.type
        if declared.kind == "tile":
            raise CompileError(declared.span, "a kernel's parameter cannot be a tile", "device memory is a `tensor`")
        if len(declared.sizes) > MAX_RANK:
            raise CompileError(declared.span, f"a tensor has {len(declared.sizes)} axes, and the limit is {MAX_RANK}")
        dtype = element_type(declared.element, self.header.bound_types)
        shape = tuple(map(self.size, declared.sizes)) if declared.kind == "tensor" else None
        type_name = declared.element.name if declared.element.name in self.header.types else None
        return Parameter(parameter.name, dtype, shape, type_name, parameter.is_optional)

    def size(self, size: tree.Expr) -> int | str:
        found = self.header
        for name in sizes.names_in(size):
            if name in self.given and name not in found.constants:
                found.constants[name] = self.given_integer(tree.Name(size.span, name), 0)
        if self.constant(size) is not None:
            return self.ranged(size, "a tensor's size", 0, 2**63 - 1)
        if isinstance(size, tree.Name):
            if size.name not in found.extents:
                found.extents.append(size.name)
            return size.name
        formula, text = sizes.formula_of(size, self.constant), sizes.text_of(size)
        found.formulas[text] = formula
        found.unbound |= dict.fromkeys(sizes.extents_in(formula), size.span)
        return text

    def constant(self, size: tree.Expr) -> int | None:
        """The value of a size that has no extent in it."""
        return self.integer(size) if self.header.constants.keys() >= set(sizes.names_in(size)) else None

    def given_integer(self, name: tree.Name, default: int) -> int:
        value = self.given.get(name.name, default)
        if isinstance(value, str | DType) or not -(2**63) <= value < 2**63:
            raise CompileError(name.span, f"`{name.name}` must be a 64-bit integer, not {value}")
        return int(value)

    def given_float(self, name: tree.Name, default: float) -> float:
        text = str(self.given.get(name.name, default))
        with suppress(ValueError):
            if not math.isnan(number := float(text)):
                return number
        raise CompileError(name.span, f"`{name.name}` must be a number, not {text}")

    def declare(self, name: tree.Name) -> str:
        if name.name in {*self.header.constants, *self.header.floats, *self.header.types}:
            raise CompileError(name.span, f"`{name.name}` is declared twice")
        return name.name

    def autotune(self, attribute: tree.Attribute) -> None:
        for argument, (name, choices) in zip(attribute.args, self.lists(attribute), strict=True):
            given = [self.integer(choice) for choice in choices]
            values = tuple(dict.fromkeys(given)) if isinstance(argument, tree.Listed) else _walk_by_doubling(given)
            self.header.tuned[self.declare(name)] = values
            self.header.constants[name.name] = self.given_integer(name, values[0])
            if (count := math.prod(map(len, self.header.tuned.values()))) > MAX_VARIANTS:
                message = f"with `{name.name}` there are {count:,} variants to tune, and the limit is {MAX_VARIANTS:,}"
                raise CompileError(name.span, message, "list fewer values, or fix some names with `@const`")

    def const(self, attribute: tree.Attribute) -> None:
        for argument, (name, value) in zip(attribute.args, self.pairs(attribute), strict=True):
            if isinstance(argument, tree.FloatDefault) and isinstance(value, tree.Constant):
                self.header.floats[self.declare(name)] = self.given_float(name, value.value)
                continue
            self.header.consts[self.declare(name)] = default = self.integer(value)
            self.header.constants[name.name] = self.given_integer(name, default)

    def types(self, attribute: tree.Attribute) -> None:
        for name, choices in self.lists(attribute):
            words = [c if isinstance(c, tree.Name) else tree.Name(c.span, c.span.text) for c in choices]
            dtypes = [element_type(word, {}) for word in words]
            self.header.types[self.declare(name)] = tuple(dtypes)
            chosen = str(self.given.get(name.name, dtypes[0]))
            if DTYPES.get(chosen) not in dtypes:
                raise CompileError(name.span, f"`{name.name}` is one of {', '.join(map(str, dtypes))}, not {chosen}")
            self.header.bound_types[name.name] = DTYPES[chosen]

    def tune_by(self, attribute: tree.Attribute) -> None:
        declared = {*self.header.tuned, *self.header.consts}
        extents = [name for name in size_names(self.kernel) if name not in declared]
        names = []
        for value in self.positional(attribute, 0, len(attribute.args)):
            name = value.name if isinstance(value, tree.Name) else value.span.text
            if name not in extents:
                known = ", ".join(dict.fromkeys(extents)) or "none"
                help = tree.suggestion(name, extents) or f"the extents are: {known}"
                raise CompileError(value.span, f"tuning goes by extents, and no tensor has one called `{name}`", help)
            names.append(name)
        self.header.tune_by = tuple(names)

    def launch(self, attribute: tree.Attribute) -> None:
        threads, *rest = self.positional(attribute, 1, 3)
        self.header.threads = count = self.integer(threads)
        if count % 32 or not 32 <= count <= 1024:
            raise CompileError(threads.span, f"a CTA has a multiple of 32 threads, up to 1024, not {count}")
        if rest:
            self.header.min_blocks = self.ranged(rest[0], "the count of resident CTAs", 0, 32) or None
        if rest[1:]:
            self.header.max_registers = self.ranged(rest[1], "the register cap", 16, 255)

    def aligned(self, attribute: tree.Attribute) -> None:
        for name, value in self.pairs(attribute):
            multiple = self.ranged(value, "an alignment", 1, 2**31 - 1)
            if name.name in self.header.extents:
                self.header.aligned[name.name] = math.lcm(multiple, self.header.aligned.get(name.name, 1))
            elif name.name not in self.header.constants:
                if name.name in size_names(self.kernel):  # of an absent tensor, or not yet given
                    continue
                message = f"no tensor has an extent called `{name.name}`, so this promise has no effect"
                help = tree.suggestion(name.name, self.header.extents) or "take it out of `@aligned`"
                self.header.warnings.append(Remark(name.span, "aligned", message, help, "warning"))
            elif (size := self.header.constants[name.name]) % multiple:
                raise DoesNotFit(name.span, f"`{name.name}` is {size}, which is not a multiple of {multiple}")

    def tensorcore(self, attribute: tree.Attribute) -> None:
        word = self.word(attribute, ("f16", "bf16", "tf32", "wmma", "sync"))
        self.header.tensorcore = word if word in ("bf16", "tf32") else "f16"
        self.refuse_both_precisions(attribute)

    def precise(self, attribute: tree.Attribute) -> None:
        self.positional(attribute, 0, 0)
        self.header.precise = True
        self.refuse_both_precisions(attribute)

    def refuse_both_precisions(self, attribute: tree.Attribute) -> None:
        if self.header.precise and self.header.tensorcore:
            help = "keep `@precise`, and convert the operands that may be rounded, as in `dot(f16(a), f16(b))`"
            raise CompileError(attribute.span, "`@tensorcore` allows roundings that `@precise` forbids", help)

    def pipeline(self, attribute: tree.Attribute) -> None:
        self.header.pipeline = "required"
        for value in self.positional(attribute, 0, 1):
            if not isinstance(value, tree.Name) or value.name in self.header.constants:
                self.header.pipeline = "default"
                self.header.pipeline_depth = self.ranged(value, "a pipeline's count of stages", 1, 64)
            elif value.name == "off":
                self.header.pipeline = "off"
            elif value.name != "on":
                raise CompileError(value.span, "`@pipeline` takes `on`, `off` or a count of stages")

    def index_bits(self, attribute: tree.Attribute) -> None:
        (value,) = self.positional(attribute, 1, 1)
        self.header.index_bits = bits = self.integer(value)
        if bits not in (32, 64):
            raise CompileError(value.span, f"an index has 32 or 64 bits, not {bits}")

    def dynshared(self, attribute: tree.Attribute) -> None:
        self.positional(attribute, 0, 0)
        self.header.dynamic_shared = True

    def persistent(self, attribute: tree.Attribute) -> None:
        self.header.persistent = True
        for value in self.positional(attribute, 0, 1):
            self.header.blocks = self.ranged(value, "the count of CTAs", 1, 2**31 - 1)

    def placement(self, attribute: tree.Attribute) -> None:
        for name in self.positional(attribute, 1, 64):
            if not isinstance(name, tree.Name):
                raise CompileError(name.span, f"`@{attribute.name}` takes the names of workspaces")
            if self.header.placements.setdefault(name.name, (attribute.name, name.span))[0] != attribute.name:
                raise CompileError(name.span, f"`{name.name}` cannot be both `@shared` and `@global`")

    def grid_barriers(self, attribute: tree.Attribute) -> None:
        (value,) = self.positional(attribute, 1, 1)
        self.header.grid_barriers = self.ranged(value, "the count of grid barriers", 0, 2**31 - 1), attribute.span
