"""The passes of a kernel that has a rule from `@kernel.backward`."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.runtime.gradients.calls import Itself, Runner, run_now


class Named(tuple[Any, ...]):
    """Values in the parameters' order, which also go by their names: `inputs[0]`, `inputs["X"]` or `inputs.X`."""

    names: Sequence[str]

    def __new__(cls, names: Sequence[str], values: Sequence[Any]) -> Named:
        made = super().__new__(cls, values)
        made.names = names
        return made

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(key)
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)

    def __getattr__(self, name: str) -> Any:
        if name == "names" or name not in self.names:
            raise AttributeError(name)
        return self[name]


class OwnRule:
    """Stands for `Passes` where the kernel has a rule from `@kernel.backward`."""

    def __init__(self, itself: Itself, wrt: Collection[str] | None) -> None:
        self.itself, self.rule, self.name = itself, itself.kernel._rule, itself.variants.name
        self.inputs, self.outputs = itself.inputs, list(itself.outputs)
        self.tensors = [name for name in self.inputs if name in itself.dtypes]
        self.floats = [name for name in self.tensors if itself.dtypes[name].is_float]
        self.wanted = self.floats if wrt is None else list(wrt)
        for name in self.wanted:
            if name not in self.floats:
                cure = f"its inputs of floats are: {', '.join(self.floats) or 'none'}"
                raise LaunchError(f"`{self.name}` has no gradient by `{name}`\nhelp: {cure}")

    def forward(self, inputs: Sequence[Any], runner: Runner = run_now) -> tuple[tuple[Any, ...], list[Any]]:
        outputs = self.itself.run(inputs, {}, runner)
        return outputs, [*inputs, *outputs]

    def backward(self, kept: Sequence[Any], cotangents: Sequence[Any], runner: Runner = run_now) -> dict[str, Any]:
        count = len(self.inputs)
        inputs, outputs = Named(self.inputs, kept[:count]), Named(self.outputs, kept[count:])
        found = self.rule(inputs, outputs, Named(self.outputs, cotangents))
        if not isinstance(found, Mapping):
            values = found if isinstance(found, tuple | list) else [found]
            readings = self.inputs, self.tensors, self.floats
            names = next((names for names in readings if len(names) == len(values)), None)
            if names is None:
                raise LaunchError(
                    f"the backward rule of `{self.name}` gave {len(values)} gradients\n"
                    f"help: give one, or None, for each of {', '.join(self.inputs)}; or a dict by name"
                )
            found = dict(zip(names, values, strict=True))
        for name in self.wanted:
            gradient = found.get(name)
            if gradient is None or isinstance(gradient, numbers.Number):
                raise LaunchError(f"the backward rule of `{self.name}` gave no gradient for `{name}`, which needs one")
            if tuple(gradient.shape) != tuple(inputs[name].shape):
                shapes = f"{list(gradient.shape)}, and `{name}` has {list(inputs[name].shape)}"
                raise LaunchError(f"the backward rule of `{self.name}` gave a gradient of shape {shapes}")
        return {name: found[name] for name in self.wanted}
