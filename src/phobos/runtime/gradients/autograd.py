"""Records a call for PyTorch's autograd.

Both passes are ordinary calls of kernels, so a tracer sees each as an operator. What cannot be derived fails when the
backward pass runs, and not when it is recorded or traced, since a model may never run it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from phobos.check.values import Site
from phobos.diagnostics import CompileError, LaunchError
from phobos.gradients.nodes import SECOND_DERIVATIVE, refusal
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.compile.build import Constants
from phobos.runtime.gradients.calls import Itself
from phobos.runtime.gradients.own_rules import OwnRule
from phobos.runtime.gradients.passes import Passes, passes_of
from phobos.runtime.matching import Matched, match

_SAVED = object()  # in place of a tensor that autograd holds
_failures: dict[str, CompileError] = {}  # by their text, which is all that an operator can take


@torch.library.custom_op("phobos::no_gradient", mutates_args=())
def _no_gradient(cotangent: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, reason: str) -> torch.Tensor:
    raise _failures[reason].with_traceback(None) if reason in _failures else LaunchError(reason)


@_no_gradient.register_fake
def _(cotangent: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, reason: str) -> torch.Tensor:
    return cotangent.new_empty(shape, dtype=dtype)


class _Refused:
    """Stands for the passes of a kernel that has no gradient."""

    def __init__(self, itself: Itself, matched: Matched, wanted: Sequence[str], error: Exception) -> None:
        self.itself, self.reason = itself, str(error)
        self.likes = {name: (matched.values[name].shape, matched.values[name].dtype) for name in wanted}
        if isinstance(error, CompileError):
            _failures[self.reason] = error

    def forward(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        return self.itself.run(inputs, {}), []

    def backward(self, kept: Sequence[Any], cotangents: Sequence[Any]) -> dict[str, Any]:
        cotangent = next(found for found in cotangents if found is not None and found.is_floating_point())
        return {name: _no_gradient(cotangent, *like, self.reason) for name, like in self.likes.items()}


AnyPasses = Passes | OwnRule | _Refused


class KernelCall(torch.autograd.Function):
    """Takes the passes of a call, and then its inputs."""

    @staticmethod
    def forward(ctx: Any, passes: AnyPasses, *inputs: Any) -> Any:
        outputs, kept = passes.forward(inputs)
        ctx.passes, ctx.scalars = passes, [_SAVED if isinstance(value, torch.Tensor) else value for value in kept]
        ctx.save_for_backward(*[value for value in kept if isinstance(value, torch.Tensor)])
        if integers := [output for output in outputs if not output.is_floating_point()]:
            ctx.mark_non_differentiable(*integers)
        return outputs[0] if len(outputs) == 1 else outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        kept = [next(saved) if value is _SAVED else value for value in ctx.scalars]
        gradients = backward(ctx.passes, kept, cotangents)
        return None, *map(gradients.get, ctx.passes.itself.inputs)


def backward(passes: AnyPasses, kept: Sequence[Any], cotangents: Sequence[Any]) -> dict[str, Any]:
    cotangents = [None if cotangent is None else cotangent.contiguous() for cotangent in cotangents]
    if not torch.is_grad_enabled() or not isinstance(passes, Passes):
        return passes.backward(kept, cotangents)
    with torch.no_grad():
        gradients = passes.backward(kept, cotangents)
    # Under `create_graph`, gradients with no history would count as constants. Theirs fails if it is ever followed.
    sources = [value for value in (*kept, *cotangents) if isinstance(value, torch.Tensor) and value.requires_grad]
    anchor, span = torch.empty(0, requires_grad=True), passes.itself.variants.definition.span
    return {name: _FirstDerivative.apply(span, found, anchor, *sources) for name, found in gradients.items()}


class _FirstDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, span: Any, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.span = span
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise refusal(Site(ctx.span), SECOND_DERIVATIVE)


def passes_for(
    launchable: Any, matched: Matched, constants: Constants, grid: GridSpec, device: str | None, wanted: Sequence[str]
) -> AnyPasses:
    itself = Itself(launchable, matched, constants, grid, device)
    try:
        return passes_of(itself, wanted)
    except LaunchError as error:
        return _Refused(itself, matched, wanted, error)


def register(operator: Any) -> None:
    """For an operator that a tracer has recorded as it is. It has saved nothing, so its forward pass runs again."""

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.scalars = [_SAVED if isinstance(value, torch.Tensor) else value for value in inputs]
        ctx.save_for_backward(*(value for value in inputs if isinstance(value, torch.Tensor)))

    def operator_backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        saved, spec, kernel = iter(ctx.saved_tensors), operator.spec, operator.returning
        every = [next(saved) if value is _SAVED else value for value in ctx.scalars]
        args, sizes, grid = operator.settings_in(every)
        matched = match(kernel._variants, args, operator.inputs, spec.constants, sizes, None, interop.describe_traced)
        matched.read_inputs()
        wanted = [name for name, needs in zip(operator.inputs, ctx.needs_input_grad, strict=False) if needs]
        passes = passes_for(kernel, matched, spec.constants, grid, spec.device, wanted)
        with torch.no_grad():
            _, kept = passes.forward(args)
        gradients = backward(passes, kept, cotangents)
        return *map(gradients.get, operator.inputs), *[None] * (len(every) - len(args))

    operator.register_autograd(operator_backward, setup_context=setup_context)
