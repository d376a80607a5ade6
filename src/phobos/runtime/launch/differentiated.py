"""A call that PyTorch's autograd must record. Its passes are planned once for each set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from phobos.runtime.arguments import interop, pytorch
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.compile.build import Constants
from phobos.runtime.gradients.autograd import AnyPasses, KernelCall, passes_for
from phobos.runtime.gradients.passes import Passes
from phobos.runtime.launch import recording
from phobos.runtime.launch.guards import MISS, GuardedLaunch, frozen
from phobos.runtime.matching import match

MOST_REMEMBERED = 256  # sizes of calls, for each kernel
_GUARDED_TYPES = {torch.Tensor, torch.nn.Parameter, float, int, bool, type(None)}


def record(
    launchable: Any,
    given: Sequence[Any],
    keywords: Sequence[str],
    settings: Any,
    grid: GridSpec,
    constants: Constants,
    sizes: Any,
    device: str | None,
) -> Any:
    """Calls the kernel, on inputs of which some require gradients."""
    variants, key = launchable._variants, None
    if not interop.is_traced(given):
        rule, grid_key = launchable._kernel_for_gradients()._rule, callable(grid) or repr(grid)
        key = (*map(_like, given), keywords, grid_key, repr([constants, sizes]), device, rule)
    passes, order = variants.recorded.get(key, (None, ()))
    if passes and callable(grid):
        passes = _on_grid(passes, grid)
    if passes is None:
        matched = match(variants, given, keywords, constants, sizes, None, interop.describe_traced)
        matched.read_inputs()
        wanted = [name for name, value in matched.values.items() if getattr(value, "requires_grad", False)]
        passes = passes_for(launchable, matched, constants, grid, device, wanted)
        order = [matched.names.index(name) for name in passes.itself.inputs]
        if key is not None:
            if len(variants.recorded) >= MOST_REMEMBERED:
                variants.recorded.clear()
            variants.recorded[key] = passes, order
    results = KernelCall.apply(passes, *[given[position] for position in order])
    if key is not None and all(type(value) in _GUARDED_TYPES for value in given):
        launchable._cache.add(given, _guarded(passes, order, given, settings))
    return results


def _like(value: Any) -> Any:
    """What the passes depend on. No float decides a size."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    return None if isinstance(value, float) else repr(value)


def _on_grid(passes: AnyPasses, function: Callable[..., Any]) -> AnyPasses | None:
    return passes.on_grid(function) if isinstance(passes, Passes) else None


def _guarded(passes: AnyPasses, order: Sequence[int], given: Sequence[Any], settings: Any) -> GuardedLaunch:
    """The entry in the launch cache that records a call like this one, with no more questions."""
    known_settings, types = frozen(settings), [*map(type, given)]
    places = [at for at, value in enumerate(given) if isinstance(value, torch.Tensor)]
    integers = [(at, value) for at, value in enumerate(given) if isinstance(value, int)]
    same_tensors, dispatch_modes = pytorch.guard([given[at] for at in places]), torch._C._len_torch_dispatch_stack

    def guarded_record(args: Sequence[Any], settings: Any, grid: GridSpec, stream: Any) -> Any:
        if settings != known_settings or stream is not None or [*map(type, args)] != types:
            return MISS
        tensors = [args[at] for at in places if not args[at].is_nested]  # on one, PyTorch's guard may abort
        if len(tensors) < len(places) or not same_tensors(*tensors) or not torch.is_grad_enabled():
            return MISS
        if (recording.RECORDINGS and recording.current()) or (dispatch_modes() and pytorch.is_tracing()):
            return MISS
        for at, value in integers:
            if args[at] != value:
                return MISS
        own = _on_grid(passes, grid) if callable(grid) else passes
        return MISS if own is None else KernelCall.apply(own, *[args[at] for at in order])

    return guarded_record
