"""Writes the function that recognizes a call with a known layout, and hands it to its bound launch.

Every check was made when the layout was first met. What is left is to see that a call has that layout, and each
microsecond of it shows. So the function has no loops. For `out = scale(x, y, 2.0)` on PyTorch's tensors it is:

    def guarded_launch(args, settings, grid, stream):
        try:
            a0, a1, a3, = args
            if settings != known_settings or a0.is_nested or a1.is_nested or not same_tensors(a0, a1):
                return MISS                                       # another type, shape, stride or device
        except (AttributeError, ValueError):
            return MISS
        v0 = a0.data_ptr()
        if v0 not in known0 and not admit0(a0, v0): return MISS   # another alignment, or too little memory
        ..
        v3 = convert3(a3)                                         # a scalar, checked and converted
        a2 = allocate2(stream)
        v2 = a2.data_ptr()
        handle = current_stream(ordinal) if stream is None else stream_handle(stream)
        launch((v0, v1, v2, v3), handle)
        return a2

The text depends only on a `Form`. Shapes and all other values reach it by name, so a new shape compiles no Python.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from phobos.dtypes import DTYPES, DType
from phobos.runtime.arguments import interop, ordering, pytorch
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import GridSpec, is_fixed
from phobos.runtime.arguments.outputs import Allocator
from phobos.runtime.arguments.scalars import fits_narrow_index, scalar_converter
from phobos.runtime.arguments.tensor import Tensor
from phobos.runtime.launch import recording
from phobos.runtime.launch.bound import BoundLaunch
from phobos.runtime.matching import Matched

MOST_ADDRESSES = 256  # that are remembered for one of PyTorch's tensors
MISS = object()

# Takes a call's arguments, settings, grid and stream. It launches and gives the results, or only gives `MISS`.
GuardedLaunch = Callable[[Sequence[Any], Any, Any, Any], Any]
_Pairs = tuple[tuple[int, int, bool], ...]  # tensors whose distance matters, and whether they lie apart

_ADDRESSES = {"torch": "data_ptr()", "cupy": "data.ptr", "ours": "address"}
_LAYOUT_FIELDS = {"cupy": ("dtype", "shape", "strides", "data.device_id"), "ours": ("dtype", "shape", "ordinal")}
_CURRENT_STREAMS = {"torch": "current_stream(ordinal)", "cupy": "current_stream(ordinal).ptr", "ours": "0"}


class Slot(NamedTuple):
    """One parameter."""

    kind: str  # "torch", "cupy" or "ours" for an array; "index" for a scalar that decides the index's width; "scalar"
    is_written: bool = False
    is_empty: bool = False
    twin: int | None = None  # an earlier parameter that got the same object


class Form(NamedTuple):
    """What the text of a guard depends on, beside which tensors overlap."""

    slots: tuple[Slot, ...]
    arguments: tuple[int | None, ...]  # the parameter of each, or None for an optional tensor that is None
    library: str
    has_fixed_grid: bool
    signals: bool
    needs_no_grad: bool  # with gradients on, the call would have to be recorded

    @property
    def given(self) -> list[int]:
        """The parameters that get an argument. The others are allocated."""
        return [at for at in self.arguments if at is not None]


def settings_of(grid: GridSpec, device: str | None, pins: Any, keywords: tuple[str, ...]) -> tuple[Any, ...]:
    """All but the arguments and the stream. Calls share a cached launch only if theirs are equal."""
    return grid if is_fixed(grid) else str(callable(grid)), device, pins, keywords


def frozen(settings: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    """Equal settings, with nothing in them that the caller can still change."""
    if settings is None:
        return None
    grid, device, pins, keywords = settings
    if type(grid) is tuple:
        grid = tuple(map(operator.index, grid))
    if pins is not None:
        pins = {name: _frozen_pin(value) for name, value in pins.items()}
    return grid, device, pins, keywords


def _frozen_pin(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    return operator.index(value) if hasattr(value, "__index__") else _SignedFloat(value)


class _SignedFloat(float):
    """Its -0.0 is not 0.0, since those constants are different variants."""

    def __eq__(self, other: Any) -> bool:
        return bool(float(self) == other) and math.copysign(1, self) == math.copysign(1, other)


def has_guards(matched: Matched, call: Call) -> bool:
    """Whether the arrays are all PyTorch's or all CuPy's, but for any `DeviceArray`s."""
    libraries = set(map(interop.library_of, {matched.values[name].__class__ for name in call.tensors}))
    names = {library.name if library.is_plain else None for library in libraries}
    return names <= {"torch", "ours"} or names <= {"cupy", "ours"}


def scalar_slot(dtype: DType) -> Slot:
    return Slot("index" if dtype.name in ("i64", "u32") else "scalar")


def scalar_types(bound: BoundLaunch) -> dict[str, DType]:
    scalars = bound.call.scalars
    return {p["name"]: DTYPES[p["dtype"]] for p in bound.variant.summary.parameters if p["name"] in scalars}


def form_of(matched: Matched, grid: GridSpec, bound: BoundLaunch) -> Form:
    """The form of a call for which `has_guards` holds."""
    call, summary = bound.call, bound.variant.summary
    slots, library = [], "ours"
    positions: dict[int, int] = {}
    for at, parameter in enumerate(summary.parameters):
        name = parameter["name"]
        if name in call.scalars:
            slots.append(scalar_slot(DTYPES[parameter["dtype"]]))
            continue
        value = matched.values[name]
        kind = interop.library_of(value.__class__).name
        assert kind
        first = positions.setdefault(id(value), at)
        slots.append(Slot(kind, parameter["written"], call.tensors[name].empty, None if first == at else first))
        if kind != "ours":
            library = kind
    given = tuple(call.order.index(name) if name in call.order else None for name in matched.names)
    needs_no_grad = bool(matched.outputs) and any(getattr(v, "requires_grad", False) for v in matched.values.values())
    return Form(tuple(slots), given, library, is_fixed(grid), summary.signals, needs_no_grad)


def guarded_launch(
    form: Form,
    arguments: Mapping[str, Any],
    allocators: Mapping[str, Allocator],
    settings: Any,
    grid: GridSpec,
    bound: BoundLaunch,
) -> GuardedLaunch:
    """For calls with the layout of these arguments. `allocators` are for those that are left out."""
    launch = bound.launcher(grid) if form.has_fixed_grid else bound.launch
    return guard_around(launch, form, arguments, allocators, settings, bound.call, scalar_types(bound))


def guard_around(
    launch: Callable[..., None],
    form: Form,
    arguments: Mapping[str, Any],
    allocators: Mapping[str, Allocator],
    settings: Any,
    call: Call,
    types: Mapping[str, DType],
) -> GuardedLaunch:
    """`launch` takes the values of a call with the layout of `call`. `types` are those of the scalars."""
    facts: list[tuple[Any, ...]] = []
    inputs, guarded = [], []
    for at, slot in enumerate(form.slots):
        name = call.order[at]
        if name in allocators:
            facts.append((allocators[name],))
        elif name in call.scalars:
            facts.append((scalar_converter(name, types[name]), fits_narrow_index(call.scalars[name])))
        else:
            facts.append(_array_facts(slot.kind, arguments[name], call.tensors[name]))
            if slot.kind == "torch" and slot.twin is None:
                guarded.append(arguments[name])
            if not slot.is_empty:
                inputs.append((at, call.tensors[name], slot.is_written))
    pairs, distances = _distances(inputs)
    same_tensors = pytorch.guard(guarded) if guarded else None
    make = _maker(form, pairs)
    return make(frozen(settings), facts, distances, same_tensors, call.ordinal, launch, *_library_calls(form.library))


def _array_facts(kind: str, value: Any, tensor: Tensor) -> tuple[Any, ...]:
    low_bits = tensor.address & 15
    if kind == "torch":
        known = {tensor.address}
        span_bytes = tensor.bounds[1] - tensor.address
        return known, functools.partial(_admit, known, low_bits, tensor.dtype.bytes, span_bytes)
    fields = [functools.reduce(getattr, field.split("."), value) for field in _LAYOUT_FIELDS[kind]]
    return type(value), low_bits, *fields


def _admit(known: set[int], low_bits: int, element_bytes: int, span_bytes: int, tensor: Any, address: int) -> bool:
    """Whether a tensor at a new address is aligned alike, and its storage is large enough. If so it is remembered.

    Asking for a storage's size is slow. Resizing one moves it, so a known address needs no second look.
    """
    if not address or address & 15 != low_bits:
        return False
    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * element_bytes + span_bytes:
        return False
    if len(known) >= MOST_ADDRESSES:
        known.clear()
    known.add(address)
    return True


def _distances(
    inputs: Sequence[tuple[int, Tensor, bool]],
) -> tuple[_Pairs, list[tuple[int, int, int]]]:
    """For each pair of which one is written: the distance of their addresses, and those at which they share bytes."""
    pairs, distances = [], []
    for (a, first, writes_a), (b, second, writes_b) in combinations(inputs, 2):
        if writes_a or writes_b:
            distance = first.address - second.address
            low = distance + second.bounds[0] - first.bounds[1]
            high = distance + second.bounds[1] - first.bounds[0]
            pairs.append((a, b, not low < distance < high))
            distances.append((distance, low, high))
    return tuple(pairs), distances


def _library_calls(library: str) -> tuple[Any, ...]:
    """`current_stream`, `dispatch_modes`, `grad_enabled` and `bump_versions`."""
    if library == "torch":
        torch = sys.modules["torch"]
        return (
            pytorch.stream_reader(),
            torch._C._len_torch_dispatch_stack,
            torch.is_grad_enabled,
            pytorch.version_bumper(),
        )
    return sys.modules["cupy"].cuda.get_current_stream if library == "cupy" else None, None, None, None


@functools.lru_cache(maxsize=256)
def _maker(form: Form, pairs: _Pairs) -> Callable[..., GuardedLaunch]:
    body = [*_layout_tests(form), *_value_tests(form, pairs), *_launch(form)]
    lines = [
        "def make(known_settings, facts, distances, same_tensors, ordinal, launch,",
        "         current_stream, dispatch_modes, grad_enabled, bump_versions):",
        *(f"    {line}" for line in _names(form, pairs)),
        "    def guarded_launch(args, settings, grid, stream):",
        *(f"        {line}" for line in body),
        "    return guarded_launch",
    ]
    scope: dict[str, Any] = {
        "__name__": __name__,
        "MISS": MISS,
        "recordings": recording.RECORDINGS,
        "is_recording": recording.current,
        "partial": functools.partial,
        "is_tracing": pytorch.is_tracing,
        "stream_handle": interop.stream_handle,
        "fits_narrow_index": fits_narrow_index,
        "launch_in_order": ordering.launch_in_order,
    }
    exec("\n".join(lines), scope)
    return scope["make"]


def _listed(items: Any) -> str:
    """As the inside of a tuple of any length."""
    return "".join(f"{item}, " for item in items)


def _names(form: Form, pairs: _Pairs) -> Iterator[str]:
    """Gives a name to each of `facts` and `distances`."""
    for at, slot in enumerate(form.slots):
        if at not in form.given:
            names = ["allocate"]
        elif slot.kind in _LAYOUT_FIELDS:
            names = ["type", "low_bits", *(field.rpartition(".")[2] for field in _LAYOUT_FIELDS[slot.kind])]
        else:
            names = ["known", "admit"] if slot.kind == "torch" else ["convert", "narrow"]
        yield f"{_listed(f'{name}{at}' for name in names)}= facts[{at}]"
    for number, (a, b, _) in enumerate(pairs):
        yield f"distance{a}_{b}, low{a}_{b}, high{a}_{b} = distances[{number}]"


def _layout_tests(form: Form) -> Iterator[str]:
    names = [f"none{place}" if at is None else f"a{at}" for place, at in enumerate(form.arguments)]
    differs, guarded = ["settings != known_settings", "(recordings and is_recording())"], []
    differs += [f"{name} is not None" for name in names if name.startswith("none")]
    for at in sorted(form.given):
        slot = form.slots[at]
        if slot.twin is not None:
            differs.append(f"a{at} is not a{slot.twin}")
        elif slot.kind == "torch":
            differs.append(f"a{at}.is_nested")  # on one, the guard of PyTorch 2.13 aborts the process
            guarded.append(f"a{at}")
        elif slot.kind in _LAYOUT_FIELDS:
            differs.append(f"type(a{at}) is not type{at}")
            differs += [f"a{at}.{field} != {field.rpartition('.')[2]}{at}" for field in _LAYOUT_FIELDS[slot.kind]]
    if guarded:
        # The guard compares the thread's dispatch keys, and so notices every tracer but a dispatch mode.
        differs += ["(dispatch_modes() and is_tracing())", f"not same_tensors({_listed(guarded)})"]
    if form.needs_no_grad:
        differs.append("grad_enabled()")
    yield "try:"
    yield f"    ({_listed(names)}) = args"
    yield f"    if {' or '.join(differs)}: return MISS"
    yield "except (AttributeError, ValueError): return MISS"


def _value_tests(form: Form, pairs: _Pairs) -> Iterator[str]:
    """Reads each address and scalar, and tests that they need the same variant."""
    for at in sorted(form.given):
        slot = form.slots[at]
        if slot.kind not in _ADDRESSES:
            yield f"v{at} = convert{at}(a{at})"
            if slot.kind == "index":
                yield f"if fits_narrow_index(v{at}) is not narrow{at}: return MISS"
            continue
        yield f"v{at} = a{at}.{_ADDRESSES[slot.kind]}"
        if slot.kind == "torch" and not slot.is_empty:
            yield f"if v{at} not in known{at} and not admit{at}(a{at}, v{at}): return MISS"
        elif not slot.is_empty:
            yield f"if not v{at} or v{at} & 15 != low_bits{at}: return MISS"
    for a, b, apart in pairs:
        if apart:
            yield f"if low{a}_{b} < v{a} - v{b} < high{a}_{b}: return MISS"
        else:
            yield f"if v{a} - v{b} != distance{a}_{b}: return MISS"


def _launch(form: Form) -> Iterator[str]:
    slots = dict(enumerate(form.slots))
    outputs = [at for at in slots if at not in form.given]
    for at in outputs:
        yield f"a{at} = allocate{at}(stream)"
        yield f"v{at} = a{at}.{_ADDRESSES[slots[at].kind]}"
    yield f"handle = {_CURRENT_STREAMS[form.library]} if stream is None else stream_handle(stream)"
    values = f"({_listed(f'v{at}' for at in slots)})"
    launch = f"launch({values}, handle)" if form.has_fixed_grid else f"launch(grid, {values}, handle)"
    if ours := {at: slot.is_written for at, slot in slots.items() if slot.kind == "ours"}:
        settled = [f"a{at}.uses.default_may_{'write' if writes else 'read'}" for at, writes in ours.items()]
        uses = _listed(f"(a{at}.uses, {writes})" for at, writes in ours.items())
        launcher = "launch" if form.has_fixed_grid else "partial(launch, grid)"
        yield f"if {'stream is None and ' if form.signals else ''}(handle or not ({' and '.join(settled)})):"
        yield f"    launch_in_order(({uses}), {launcher}, {values}, handle)"
        yield f"else: {launch}"
    else:
        yield launch
    if changed := [f"a{at}" for at in form.given if slots[at].kind == "torch" and slots[at].is_written]:
        yield f"bump_versions(({_listed(changed)}))"
    if outputs:
        yield f"return {', '.join(f'a{at}' for at in outputs)}"
