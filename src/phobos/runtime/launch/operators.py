"""Registers kernels as PyTorch operators, for `phobos.torch.op` and for a call that PyTorch must record."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from phobos.diagnostics import LaunchError
from phobos.dtypes import DType
from phobos.runtime import forks
from phobos.runtime.arguments import interop, pytorch
from phobos.runtime.arguments.call import Binder
from phobos.runtime.arguments.grid import GridSpec, GridTable, checked_grid, padded
from phobos.runtime.arguments.outputs import torch_dtype
from phobos.runtime.arguments.tensor import Tensor
from phobos.runtime.compile import build, cache
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import Variants
from phobos.runtime.gradients import autograd
from phobos.runtime.launch.guards import MISS, settings_of
from phobos.runtime.matching import Matched, checked_sizes, match

_SCALAR_TYPES = {"float": "float", "int": "SymInt", "uint": "SymInt", "bool": "bool"}

_operators: dict[str, list[Operator]] = {}  # by their names' stem
_registering = forks.lock()
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch._C._autograd._profiler_enabled


class OperatorSpec(NamedTuple):
    """All that an operator fixes. It takes the kernel's other arguments, and then what is symbolic in a trace."""

    grid: GridSpec
    constants: Constants
    sizes: Mapping[str, int]  # the pinned extents
    device: str | None = None
    returns: tuple[str, ...] = ()
    symbolic_sizes: tuple[str, ...] = ()
    symbolic_axes: int = 0  # of the grid
    symbolic_scalars: tuple[str, ...] = ()  # a `float` in a schema would fix their values


def operator_of(launchable: Any, spec: OperatorSpec) -> Operator:
    variants = launchable._variants
    # The name follows all that shapes the results, so that PyTorch's caches never mistake one operator for another.
    digest = cache.digest(variants.unit.meaning, *spec._replace(grid=None, device=None))
    stem = f"{variants.name}_{digest[:8]}"
    with _registering:
        known = _operators.setdefault(stem, [])
        for operator in known:
            if operator.spec == spec and operator.returning._rule is launchable._kernel_for_gradients()._rule:
                return operator
        name = f"{stem}_{len(known)}" if known else stem
        known.append(_register(name, launchable._snapshot(), spec))
        return known[-1]


def call_as_operator(
    launchable: Any,
    given: Sequence[Any],
    keywords: Sequence[str],
    grid: GridSpec,
    constants: Constants,
    sizes: Mapping[str, Any],
    device: str | None,
    stream: Any,
) -> Any:
    """Tracers and autograd see only operators, so a launch of any other kind would be missing from their graphs."""
    variants = launchable._variants

    def refusal(what: str, cure: str) -> LaunchError:
        return LaunchError(
            f"PyTorch is tracing this call of `{variants.name}`, and its graph cannot hold {what}\nhelp: {cure}"
        )

    def describe(name: str, value: Any, dtypes: Sequence[DType], stream: int) -> Tensor:
        if not isinstance(value, torch.Tensor):
            what = f"`{name}`, which is of type {type(value).__name__}"
            raise refusal(what, "make it a tensor first, with `torch.from_dlpack`")
        return interop.describe_traced(name, value, dtypes)

    if stream is not None:
        cure = "leave it out, and the kernel runs on the stream that is current when the graph does"
        raise refusal("`stream=`", cure)
    symbolic = {name: size for name, size in sizes.items() if isinstance(size, torch.SymInt)}
    fixed = checked_sizes({name: size for name, size in sizes.items() if name not in symbolic})
    matched = match(variants, given, keywords, constants, fixed | symbolic, None, describe)
    matched.binder.read_tensors(matched.values)

    parameters = variants.signature(constants).parameters
    scalars = {p.name: matched.values[p.name] for p in parameters if p.shape is None and p.name in matched.values}
    if torch.jit.is_tracing():  # it gives each size as a tensor, and records a number for it
        numbers = [("a grid", size) for size in (grid if isinstance(grid, tuple | list) else [grid])]
        numbers += [(f"a value of `{name}`", value) for name, value in (*scalars.items(), *sizes.items())]
        for what, value in numbers:
            if isinstance(value, torch.Tensor):
                cure = "read the size in the kernel, and leave the grid out or give a function; or fix it with `int(n)`"
                raise refusal(f"{what} that comes from a tensor or its size", cure)
    grid, axes = _symbolic_part(grid, matched, variants, constants)
    varying = tuple(name for name, value in scalars.items() if isinstance(value, torch.SymInt | torch.SymFloat))
    spec = OperatorSpec(grid, constants, fixed, device, tuple(matched.outputs), tuple(symbolic), len(axes), varying)
    values = [matched.values[name] for name in variants.parameters if name in matched.values]
    plain = [value.item() if isinstance(value, np.generic | np.ndarray) else value for value in values]
    return operator_of(launchable, spec)._opoverload(*plain, *symbolic.values(), *axes)


def _symbolic_part(
    grid: GridSpec, matched: Matched, variants: Variants, constants: Constants
) -> tuple[GridSpec, Sequence[Any]]:
    """The grid as what an operator can fix, and the sizes that it must take as arguments."""
    if isinstance(grid, GridTable):
        return GridTable(grid.combinations), grid.sizes
    if callable(grid):
        captured = inspect.getclosurevars(grid).nonlocals.values() if inspect.isfunction(grid) else ()
        if not any(isinstance(value, torch.SymInt | torch._subclasses.FakeTensor) for value in captured):
            return grid, ()
        meta = {**matched.extents(), **variants.signature(constants).constants}
        combinations = list(variants.combinations(constants))
        sizes = [size for pins in combinations for size in padded(grid(meta | pins))]
        return GridTable(tuple(tuple(pins.items()) for pins in combinations)), sizes
    if grid is not None and any(isinstance(size, torch.SymInt) for size in padded(grid)):
        return None, padded(grid)
    return None if grid is None else checked_grid(grid), ()


class Operator(torch.library.CustomOpDef):
    """The dispatcher costs more than a launch. So a call that nothing in PyTorch would notice goes around it."""

    def attach(self, kernel: Any, spec: OperatorSpec) -> None:
        self.kernel, self.spec = kernel, spec
        self.returning = kernel._snapshot()  # takes the calls that leave out more outputs
        kernel._is_in_operator = True
        self.inputs = tuple(name for name in kernel._variants.parameters if name not in spec.returns)
        self.pins = {**spec.constants, **spec.sizes} or None
        self.settings = settings_of(spec.grid, spec.device, self.pins, self.inputs)
        header = kernel._variants.signature(spec.constants)
        self.tensor_positions = [
            self.inputs.index(p.name) for p in header.parameters if p.shape is not None and p.name in self.inputs
        ]

    def __call__(self, *args: Any, **named: Any) -> Any:
        if len(args) + len(named) < len(self.inputs):
            return self.returning[self.spec.grid](*args, **named, pins=self.pins)
        if named or is_dynamo_compiling() or _dispatch_modes() or has_torch_function(args) or _is_profiling():
            return self._opoverload(*args, **named)
        if self.spec.returns and len(args) == len(self.inputs) and interop.needs_gradient(args):
            named = dict(zip(self.inputs, args, strict=True))
            return self.returning[self.spec.grid](**named, pins=self.pins, device=self.spec.device)
        results = self.kernel._cache.latest(args, self.settings, self.spec.grid, None)
        if results is not MISS:
            return results
        return self.run(args) if self._is_plain(args) else self._opoverload(*args)

    def _is_plain(self, args: Sequence[Any]) -> bool:
        if len(args) != len(self.inputs) or pytorch.is_tracing() or torch._C._are_functorch_transforms_active():
            return False
        tensors = [args[position] for position in self.tensor_positions if args[position] is not None]
        return all(type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda for tensor in tensors)

    def _split(self, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any], tuple[Any, ...]]:
        """The kernel's arguments, the symbolic extents and the symbolic grid."""
        count, names = len(self.inputs), self.spec.symbolic_sizes
        sizes = dict(zip(names, args[count:], strict=False))
        return args[:count], sizes, tuple(args[count + len(names) :])

    def settings_in(self, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any], GridSpec]:
        """The kernel's arguments, all pinned extents and the grid."""
        args, sizes, axes = self._split(args)
        grid = self.spec.grid
        grid = GridTable(grid.combinations, axes) if isinstance(grid, GridTable) else axes or grid
        return args, {**self.spec.sizes, **sizes}, grid

    def run(self, args: Sequence[Any]) -> Any:
        grid, pins, device, settings = self.spec.grid, self.pins, self.spec.device, self.settings
        if len(args) > len(self.inputs):
            args, sizes, grid = self.settings_in(args)
            pins = {**(pins or {}), **sizes}
            settings = settings_of(grid, device, pins, self.inputs)
        results = self.kernel._cache.latest(args, settings, grid, None)
        if results is MISS:
            results = self.kernel._launch(args, self.inputs, settings, grid, pins, device, None)
        return results

    def run_fake(self, args: Sequence[Any]) -> Any:
        spec = self.spec
        if not spec.returns:
            return None
        args, sizes, _ = self._split(args)
        binder = Binder(self.kernel._variants.signature(spec.constants), None, interop.describe_traced)
        matched = Matched(binder, self.inputs, args, {**spec.sizes, **sizes})
        matched.plan_outputs(spec.returns, matched.read_inputs(), spec.constants)
        first = matched.values[matched.first or ""]
        results = [first.new_empty(shape, dtype=torch_dtype(dtype)) for shape, dtype in matched.outputs.values()]
        return results[0] if len(results) == 1 else tuple(results)


def _register(name: str, kernel: Any, spec: OperatorSpec) -> Operator:
    variants = kernel._variants
    written = _written(variants, spec.constants)
    declarations, mutated = [], []
    for position, parameter in enumerate(variants.signature(spec.constants).parameters):
        if parameter.name in spec.returns:
            continue
        word = parameter.name if _is_legal(parameter.name) else f"argument{position}"
        kind = _SCALAR_TYPES[parameter.dtype.kind] if parameter.shape is None else "Tensor"
        if kind == "float" and parameter.name in spec.symbolic_scalars:
            kind = "Scalar"
        if parameter.name in written:
            kind = f"Tensor(a{position}!)"
            mutated.append(word)
        declarations.append(f"{kind}{'?' * parameter.is_optional} {word}")
    if spec.returns and not any(declaration.startswith("Tensor") for declaration in declarations):
        raise LaunchError(f"an operator needs a tensor to say where it runs, and `{variants.name}` has only outputs")
    for extra in range(len(spec.symbolic_sizes) + spec.symbolic_axes):
        declarations.append(f"SymInt argument{len(variants.parameters) + extra}")
    results = "Tensor" if len(spec.returns) == 1 else f"({', '.join(['Tensor'] * len(spec.returns))})"

    def run(*args: Any) -> Any:
        return operator.run(args)

    schema = f"({', '.join(declarations)}) -> {results}"
    operator: Any = torch.library.custom_op(f"phobos::{name}", run, mutates_args=mutated, schema=schema)
    operator.__class__ = Operator  # PyTorch has no public way to make one of a subclass
    operator.attach(kernel, spec)
    operator.register_fake(lambda *args: operator.run_fake(args))
    if spec.returns and not mutated:
        autograd.register(operator)
    return operator


def _written(variants: Variants, constants: Constants) -> set[str]:
    """What any variant may write. Which one runs depends on the arguments, and none are at hand."""
    header = variants.signature(constants)
    if header.tuned.keys() | header.types.keys() <= constants.keys() and not variants.optional:
        summary = build.summarize(variants.unit, variants.name, constants, None, False)
        if isinstance(summary, build.Summary):
            return set(summary.written)
    return variants.possibly_written(constants)


def _is_legal(name: str) -> bool:
    """A schema reserves the words of TorchScript, and PyTorch treats some other names specially."""
    try:
        torch._C.parse_schema(f"phobos::test(Tensor {name}) -> ()")
    except (RuntimeError, UnicodeError):
        return False
    return name.isascii() and not name.startswith(("_", "argument")) and name != "self"
