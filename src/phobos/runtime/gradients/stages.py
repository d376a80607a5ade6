"""One direction of a differentiated call, as a list of launches over named arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from phobos.runtime.gradients.calls import Runner, Stage


def selector(wanted: Sequence[str], names: Sequence[str]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function from a value for each of `names` to one for each of `wanted`. It is quicker than a dict."""
    positions = [names.index(name) for name in wanted]
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Pass:
    """Takes a value for each of `takes`, and gives one for each of `gives`: the `wanted` arrays that it writes."""

    def __init__(self, stages: Sequence[Stage], wanted: Collection[str]) -> None:
        self.stages = stages
        written = [name for stage in stages for name in stage.new]
        last_uses = {name: at for at, stage in enumerate(stages) for name in stage.names}
        self.takes = [name for name in last_uses if name not in written]
        self.gives = [name for name in written if name in wanted]
        self.temporaries = {name: last_uses[name] for name in written if name not in wanted}  # with their last stages

    def __call__(self, values: Sequence[Any], runner: Runner) -> Sequence[Any]:
        return self.run(values, runner)

    def run(
        self, values: Sequence[Any], runner: Runner, watch: Callable[[Stage, Mapping[str, Any]], None] | None = None
    ) -> Sequence[Any]:
        """Each launch is an ordinary call of its kernel. `watch` sees each stage, and its arrays, after it has run."""
        arrays = dict(zip(self.takes, values, strict=True))

        def named(names: Sequence[str]) -> dict[str, Any]:
            return {name: arrays[name] for name in names}

        for at, stage in enumerate(self.stages):
            arrays.update(runner(stage.launch, named(stage.inputs), named(stage.existing), stage.new))
            if watch:
                watch(stage, arrays)
            for name, last_use in self.temporaries.items():
                if last_use == at:
                    del arrays[name]
        return [arrays[name] for name in self.gives]
