"""The fast path: a call on GPU arrays of PyTorch, CuPy or our own, whose layout has been seen before.

Every check was made when the layout was first met. What is left is to see that a call has that layout, and each
microsecond of it shows. So each layout gets a *shortcut*, a function without loops, such as this one:

    def shortcut(args, settings, grid, stream):
        try:
            a0, a1, a2 = args
            if not (settings == k0 and not a0.is_nested and not a1.is_nested and k1(a0, a1)):
                return False                                      # another type, shape, stride or device
        except (AttributeError, ValueError): return False
        v0 = a0.data_ptr()
        v1 = a1.data_ptr()
        v2 = k2(a2)                                               # a scalar, checked and converted
        if not ((v0 in k3 or k4(a0, v0)) and (v1 in k5 or k6(a1, v1)) and not k7 < v0 - v1 < k8):
            return False                                          # another alignment or overlap, or no memory
        stream = k9(k10) if stream is None else k11(stream)
        k12((v0, v1, v2), stream)                                 # or the launcher's own lines
        k13((a1,))                                                # tells autograd of the write
        return True
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

from phobos.dtypes import DTYPES
from phobos.runtime.arguments import interop, ordering
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.call import Call, fits_narrow_index, scalar_converter
from phobos.runtime.devices.cuda import CudaLauncher

if TYPE_CHECKING:
    from phobos.runtime.launch.ready import Ready

MOST_LAYOUTS = 4096
MOST_ALIKE = 16  # layouts with the same shapes
MOST_ADDRESSES = 256  # that a shortcut remembers for one of PyTorch's tensors

# Takes a call's arguments, settings, grid and stream. It launches and gives True, or does nothing and gives False.
Shortcut = Callable[[Sequence[Any], Any, Any, Any], bool]


def is_fixed(grid: Any) -> bool:
    """Whether the grid is a plain value. If so it is among a call's settings, and a shortcut serves it alone."""
    return grid is None or type(grid) is tuple or type(grid) is int


class Quick:
    def __init__(self, tensor_positions: Sequence[int]) -> None:
        self.latest: Shortcut = lambda args, settings, grid, stream: False
        self._positions = tensor_positions
        self._by_shapes: dict[tuple[Any, ...], list[Shortcut]] = {}

    def search(self, args: Sequence[Any], settings: Any, grid: Any, stream: Any) -> bool:
        """For when `latest` has declined. False if the general path must take the call."""
        try:
            found = self._by_shapes.get(tuple([args[position].shape for position in self._positions]), ())
        except (AttributeError, RuntimeError, TypeError):
            return False
        for shortcut in found:
            if shortcut(args, settings, grid, stream):
                self.latest = shortcut
                return True
        return False

    def remember(self, args: Sequence[Any], settings: Any, grid: Any, call: Call, ready: Ready) -> None:
        """`settings` is equal for calls with the same pins, the same device and the same grid, if that is fixed."""
        if shortcut := _Writer(args, call).shortcut(settings, grid, ready):
            if len(self._by_shapes) >= MOST_LAYOUTS:
                self._by_shapes.clear()
            shapes = tuple(args[position].shape for position in self._positions)
            self._by_shapes[shapes] = [shortcut, *self._by_shapes.get(shapes, ())][:MOST_ALIKE]
            self.latest = shortcut


class _Writer:
    """The text holds nothing but positions. Every value reaches it by name, so layouts share their compiled code."""

    def __init__(self, args: Sequence[Any], call: Call) -> None:
        self.args, self.call = args, call
        self.tensors = {at: call.tensors[name] for at, name in enumerate(call.order) if name in call.tensors}
        self.constants: list[Any] = []

    def name(self, value: Any) -> str:
        self.constants.append(value)
        return f"k{len(self.constants) - 1}"

    def shortcut(self, settings: Any, grid: Any, ready: Ready) -> Shortcut | None:
        if (stream := self.current_stream()) is None:
            return None
        name, positions = self.name, range(len(self.args))
        values = "".join(f"v{at}, " for at in positions)
        reads, tests = self.scalars(ready)
        lines = [
            "try:",
            f" {''.join(f'a{at}, ' for at in positions)}= args",
            f" if not ({' and '.join([f'settings == {name(settings)}', *self.layout_tests()])}): return False",
            "except (AttributeError, ValueError): return False",
            *(f"v{at} = a{at}{self.address(at)}" for at in self.tensors),
            *reads,
            f"if not ({' and '.join([*self.address_tests(ready.written), *tests])}): return False",
            *self.launch_on_stream(ready, grid, values, stream),
        ]
        if versioned := "".join(f"a{at}, " for at in ready.written if interop.is_torch(self.args[at])):
            lines.append(f"{name(_torch_version_bumper())}(({versioned}))")
        return _factory((*lines, "return True"), len(self.constants))(*self.constants)

    def launch_on_stream(self, ready: Ready, grid: Any, values: str, current: str) -> list[str]:
        name = self.name
        choice = f"stream = {current} if stream is None else {name(interop.stream_handle)}(stream)"
        ours = {at: at in ready.written for at in self.tensors if type(self.args[at]) is DeviceArray}
        if not ours:
            return [choice, *self.launch(ready, grid, values)]
        settled = " and ".join(f"a{at}.uses.default_may_{'write' if writes else 'read'}" for at, writes in ours.items())
        arrays = "".join(f"(a{at}.uses, {writes}), " for at, writes in ours.items())
        launch = (
            name(ready.launcher(grid)) if is_fixed(grid) else f"{name(functools.partial)}({name(ready.launch)}, grid)"
        )
        return [
            f"ordered = {'stream is None' if ready.variant.summary.signals else True}",
            choice,
            f"if ordered and (stream or not ({settled})):",
            f" {name(ordering.launch_in_order)}(({arrays}), {launch}, ({values}), stream)",
            "else:",
            *(f" {line}" for line in self.launch(ready, grid, values)),
        ]

    def launch(self, ready: Ready, grid: Any, values: str) -> list[str]:
        if not is_fixed(grid):
            return [f"{self.name(ready.launch)}(grid, ({values}), stream)"]
        launch = ready.launcher(grid)
        owner = getattr(launch, "__self__", None)
        inlined = owner.inlined(self.name, values) if isinstance(owner, CudaLauncher) else None
        return inlined or [f"{self.name(launch)}(({values}), stream)"]

    def current_stream(self) -> str | None:
        """None unless the arrays are of one library. A subclass may mean something else by the same names."""
        kinds, ordinal = {type(self.args[at]) for at in self.tensors} - {DeviceArray}, self.name(self.call.ordinal)
        if not kinds:
            return "0"
        if (torch := sys.modules.get("torch")) and kinds <= {torch.Tensor, torch.nn.Parameter}:
            return f"{self.name(interop.torch_stream_reader())}({ordinal})"
        if (cupy := sys.modules.get("cupy")) and kinds == {cupy.ndarray}:
            return f"{self.name(cupy.cuda.get_current_stream)}({ordinal}).ptr"
        return None

    def address(self, at: int) -> str:
        value = self.args[at]
        return ".address" if type(value) is DeviceArray else ".data_ptr()" if interop.is_torch(value) else ".data.ptr"

    def layout_tests(self) -> list[str]:
        tests, guarded = [], []
        first_of: dict[int, int] = {}
        for at in self.tensors:
            value = self.args[at]
            if (first := first_of.setdefault(id(value), at)) != at:
                tests.append(f"a{at} is a{first}")
            elif interop.is_torch(value):
                tests.append(f"not a{at}.is_nested")  # on one, the guard of PyTorch 2.13 aborts the process
                guarded.append(at)
            elif type(value) is DeviceArray:
                tests += self.same(at, "dtype", "shape", "ordinal")
            else:
                tests += self.same(at, "dtype", "shape", "strides", "data.device_id")
        if guarded and (guard := _torch_guard([self.args[at] for at in guarded])):
            # The guard compares the thread's dispatch keys, and so notices every tracer but a dispatch mode.
            modes = self.name(sys.modules["torch"]._C._len_torch_dispatch_stack)
            tests.append(f"not ({modes}() and {self.name(interop.torch_is_tracing)}())")
            return [*tests, f"{self.name(guard)}({', '.join(f'a{at}' for at in guarded)})"]
        facts = "layout", "dtype", "shape", "stride()", "device", "is_neg()"
        tests += [f"not {self.name(interop.torch_is_tracing)}()"] if guarded else []
        return tests + [test for at in guarded for test in self.same(at, *facts)]

    def same(self, at: int, *facts: str) -> list[str]:
        tests = [f"type(a{at}) is {self.name(type(self.args[at]))}"]
        for fact in facts:
            value = functools.reduce(getattr, fact.removesuffix("()").split("."), self.args[at])
            tests.append(f"a{at}.{fact} == {self.name(value() if fact.endswith('()') else value)}")
        return tests

    def scalars(self, ready: Ready) -> tuple[list[str], list[str]]:
        """The lines that read them, and the tests that they need the same width of index."""
        reads, tests = [], []
        for at, parameter in enumerate(ready.variant.summary.parameters):
            if at not in self.tensors:
                reads.append(
                    f"v{at} = {self.name(scalar_converter(parameter['name'], DTYPES[parameter['dtype']]))}(a{at})"
                )
                if parameter["dtype"] in ("i64", "u32"):
                    narrow = fits_narrow_index(self.call.scalars[parameter["name"]])
                    tests.append(f"{self.name(fits_narrow_index)}(v{at}) is {self.name(narrow)}")
        return reads, tests

    def address_test(self, at: int, address: int) -> str:
        if not interop.is_torch(self.args[at]):
            return f"v{at} and v{at} & 15 == {self.name(address & 15)}"
        known = {address}

        def admit(tensor: Any, found: int) -> bool:
            """Asking for a storage's size is slow. Resizing one moves it, so only a new address is asked about."""
            if not found or found & 15 != address & 15:
                return False
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * element_bytes + span_bytes:
                return False
            if len(known) >= MOST_ADDRESSES:
                known.clear()
            known.add(found)
            return True

        element_bytes, span_bytes = self.tensors[at].dtype.bytes, self.tensors[at].bounds[1] - address
        return f"(v{at} in {self.name(known)} or {self.name(admit)}(a{at}, v{at}))"

    def address_tests(self, written: Sequence[int]) -> list[str]:
        tensors, name = {at: tensor for at, tensor in self.tensors.items() if not tensor.empty}, self.name
        tests = [self.address_test(at, tensor.address) for at, tensor in tensors.items()]
        for (a, first), (b, second) in combinations(tensors.items(), 2):
            if a in written or b in written:
                # They can share bytes only if their addresses differ by more than `low` and less than `high`.
                distance = first.address - second.address
                low, high = distance + second.bounds[0] - first.bounds[1], distance + second.bounds[1] - first.bounds[0]
                apart = not low < distance < high
                tests.append(
                    f"not {name(low)} < v{a} - v{b} < {name(high)}" if apart else f"v{a} - v{b} == {name(distance)}"
                )
        return tests or ["True"]


@functools.lru_cache(maxsize=256)
def _factory(lines: tuple[str, ...], constants: int) -> Callable[..., Shortcut]:
    names = ", ".join(f"k{index}" for index in range(constants))
    head = f"def make({names}):\n def shortcut(args, settings, grid, stream):"
    made: dict[str, Any] = {"__name__": __name__}
    exec("\n  ".join([head, *lines]) + "\n return shortcut", made)
    return made["make"]


def _torch_guard(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """The test of tensors that `torch.compile` uses, ten times as fast as reading their attributes. It is private."""
    try:
        make = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check = make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return check if check(*tensors) is True else None
    except (AttributeError, RuntimeError, TypeError):
        return None


@functools.cache
def _torch_version_bumper() -> Callable[[Sequence[Any]], object]:
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (AttributeError, RuntimeError, TypeError):
        return lambda tensors: [torch.autograd.graph.increment_version(tensor) for tensor in tensors]
    return torch._C._increment_version
