"""`@ph.kernel`, `@ph.fn`, and a decorator for each attribute."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, Protocol, TypeVar, cast, overload

from phobos.diagnostics import CompileError
from phobos.lang.values import DType
from phobos.runtime.compile.build import Unit
from phobos.runtime.kernel import Kernel
from phobos.runtime.tune.request import Reference
from phobos.syntax.python import translate
from phobos.syntax.python_values import Captured, Decorated, Decoration, Definition, Helper, Tuned

__all__ = ["aligned", "autotune", "cluster", "const", "dynshared", "fn", "global_", "grid_barriers", "index_bits"]
__all__ += ["kernel", "launch", "padstage", "persistent", "pipeline", "registers", "shared", "swizzle", "tensorcore"]
__all__ += ["precise"]
__all__ += ["tune_by", "tuned", "types"]

F = TypeVar("F", bound=Callable[..., Any])
Setting = int | str  # a number, or the name of a constant


class Decorator(Protocol):
    """An attribute. To type checkers, it leaves the function as it is."""

    def __call__(self, function: F, /) -> F: ...


class _BracketsOptional(Protocol):
    @overload
    def __call__(self, *settings: Setting | DType[Any]) -> Decorator: ...
    @overload
    def __call__(self, function: F, /) -> F: ...


def _brackets_optional(attribute: Callable[..., Any]) -> _BracketsOptional:
    """Tells type checkers that `@ph.persistent` and `@ph.persistent(4)` both serve."""
    return attribute


class PythonKernel(Kernel):
    """It is read at its first use, when the functions below it exist too, and again if what it captured changes."""

    def __init__(self, function: Any, attributes: tuple[Decoration, ...], reference: Reference | None) -> None:
        self._reference = reference
        self._definition, self._attributes = Definition(function, "kernel"), attributes
        self._captured: Captured | None = None
        self.name = self.__name__ = function.__code__.co_name
        self.__doc__, self.__module__, self.__qualname__ = function.__doc__, function.__module__, function.__qualname__
        self._refresh = self._translate

    def _translate(self) -> None:
        if self._captured is None or self._captured.stale():
            found = translate(self._definition, self._attributes)
            self._adopt(Unit(found.program, sizes=found.sizes))
            self._captured = found.captured

    def __repr__(self) -> str:
        code = self._definition.function.__code__
        names = ", ".join(code.co_varnames[: code.co_argcount])
        return f"<kernel {self.name}({names}) at {code.co_filename}:{code.co_firstlineno}>"


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *, key: Iterable[str] | None = None, reference: Reference | None = None
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = None, *, key: Iterable[str] | None = None, reference: Reference | None = None) -> Any:
    """Makes a kernel of a function whose parameters have types. Attributes go below this decorator.

    Only the extents that `key` names start a new search of the tuner. `reference` takes the kernel's arguments and
    gives `{name: array}`, and the tuner drops the variants that disagree with it.
    """
    if reference is not None and not callable(reference):
        raise CompileError(None, f"`reference` must be a function, not {reference!r}")
    if not (key is None or isinstance(key, Iterable)):
        raise CompileError(None, f'`key` must list extents, as in `key=("N", "K")`, not {key!r}')
    names = None if key is None else (key,) if isinstance(key, str) else tuple(key)

    def decorate(function: Any) -> Kernel:
        if names is not None:
            function = tune_by(*names)(function)
        found = function if isinstance(function, Decorated) else Decorated(function, ())
        return PythonKernel(found.function, found.attributes, reference)

    return decorate if function is None else decorate(function)


@overload
def fn(function: F, /) -> F: ...
@overload
def fn(*, uses: Iterable[str] = ()) -> Callable[[F], F]: ...
def fn(function: Any = None, /, *, uses: Iterable[str] = ()) -> Any:
    """Makes a function that kernels inline. `uses` lists the names that it takes from its caller."""
    if function is None:
        return lambda function: fn(function, uses=uses)  # type: ignore[call-overload]
    if isinstance(function, Decorated):
        raise CompileError(None, f"`@ph.{function.attributes[0].name}` belongs to a kernel, not to a `@ph.fn`")
    return Helper(function, (uses,) if isinstance(uses, str) else tuple(uses))


def _attribute(name: str, args: tuple[Any, ...], named: dict[str, Any] | None = None) -> Any:
    """The decorator or, where it was written without brackets, its result."""
    if len(args) == 1 and isinstance(args[0], FunctionType | Decorated | Kernel | Helper):
        return _attribute(name, ())(args[0])
    listed = {key: list(value) if isinstance(value, Iterator) else value for key, value in (named or {}).items()}

    def decorate(function: Any) -> Decorated:
        if isinstance(function, Kernel | Helper):
            raise CompileError(None, f"`@ph.{name}` must stand below a `@ph.kernel`")
        below = function if isinstance(function, Decorated) else Decorated(function, ())
        return Decorated(below.function, (Decoration(name, args, listed), *below.attributes))

    return decorate


def _switched(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(("off", "on")[value] if isinstance(value, bool) else value for value in values)


def autotune(**choices: Iterable[int]) -> Decorator:
    """Constants to search. Two rising values are a range walked by doubling; any other list is literal."""
    return _attribute("autotune", (), choices)


def tune_by(*extents: str) -> Decorator:
    """Only these extents start a new search. It is the same as `@ph.kernel(key=..)`."""
    return cast(Decorator, _attribute("tune_by", extents))


def tuned(first: int, /, *others: int) -> int:
    """As the default of a keyword-only parameter, the values to search. Untuned, it takes the first."""
    return cast(int, Tuned((first, *others)))


def const(**defaults: Setting) -> Decorator:
    """Constants that `pins` may change, and that are never searched."""
    return _attribute("const", (), defaults)


def types(**choices: Iterable[Any]) -> Decorator:
    """Names for element types, which the arguments bind: `@ph.types(T=[ph.f16, ph.bf16])`."""
    return _attribute("types", (), choices)


def launch(threads: Setting, min_blocks: Setting | None = None, max_regs: Setting | None = None) -> Decorator:
    """The CTA's size, how many CTAs should fit on an SM, and a cap on a thread's registers."""
    rest = (min_blocks or 0, max_regs) if max_regs is not None else () if min_blocks is None else (min_blocks,)
    return _attribute("launch", (threads, *rest))


def aligned(**multiples: Setting) -> Decorator:
    """Promises that extents are multiples: `@ph.aligned(M="BM")`."""
    return _attribute("aligned", (), multiples)


@_brackets_optional
def precise(*nothing: Any) -> Any:
    """Nothing is fused, reordered or approximated beyond 2 ulp, and subnormals are kept."""
    return _attribute("precise", nothing)


@_brackets_optional
def tensorcore(*rounding: Any) -> Any:
    """Lets `f32` operands be rounded for tensor cores: to `f16`, or to `"bf16"` or `"tf32"`."""
    return _attribute("tensorcore", rounding)


@_brackets_optional
def pipeline(*setting: Any) -> Any:
    """Insists that a loop prefetches. `"off"` forbids it, and a number sets the stages."""
    return _attribute("pipeline", _switched(setting))


@_brackets_optional
def persistent(*count: Any) -> Any:
    """All CTAs are resident at once. The launcher sizes the grid, unless a count is given."""
    return _attribute("persistent", count)


def index_bits(bits: int) -> Decorator:
    """32 or 64, in place of the compiler's choice."""
    return _attribute("index_bits", (bits,))


@_brackets_optional
def dynshared(*function: Any) -> Any:
    """Shared memory is dynamic, up to the chip's limit."""
    return _attribute("dynshared", function)


def shared(*names: str) -> Decorator:
    """Insists that these workspaces of a persistent kernel are held in shared memory."""
    return _attribute("shared", names)


def global_(*names: str) -> Decorator:
    """Keeps these workspaces of a persistent kernel in device memory."""
    return _attribute("global", names)


def grid_barriers(count: Setting) -> Decorator:
    """Insists on the count of grid barriers."""
    return _attribute("grid_barriers", (count,))


def registers(*names: str) -> Decorator:
    """A hint that never changes a result."""
    return _attribute("registers", names)


@_brackets_optional
def padstage(*function: Any) -> Any:
    """A hint that never changes a result."""
    return _attribute("padstage", function)


@_brackets_optional
def swizzle(*setting: Any) -> Any:
    """A hint that never changes a result."""
    return _attribute("swizzle", _switched(setting))


def cluster(**choices: Iterable[int]) -> Decorator:
    """A hint that never changes a result."""
    return _attribute("cluster", (), choices)
