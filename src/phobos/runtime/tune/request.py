"""What the tuner is asked, and what it answers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from phobos.diagnostics import Error, LaunchError
from phobos.frozen import frozen
from phobos.options import LaunchBounds
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import GridSpec
from phobos.runtime.compile.build import Constants
from phobos.runtime.compile.variants import Variant, Variants
from phobos.runtime.devices.cuda import Cuda

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Entered around each use of the GPU, with a description of it, by processes that tune on the same GPU.
GpuLock = Callable[[str], AbstractContextManager[object]]
# Takes a kernel's arguments, and gives what the tensors that it writes should hold afterwards.
Reference = Callable[..., Mapping[str, Any]]


@frozen
class Request:
    variants: Variants
    device: Cuda
    call: Call
    fixed: Constants  # the pins, and what the arguments settle
    grid: GridSpec
    arguments: Mapping[str, Any]  # as the caller gave them, by parameter
    allocated: Collection[str] = ()  # the outputs that the call left out
    reference: Reference | None = None
    may_search: bool = True  # if not, the result for the nearest sizes stands in
    declined: frozenset[str] | None = None  # None lets the search choose the optional steps
    retune: bool = False
    overwrite: frozenset[str] = frozenset()
    executor: Executor | None = None
    gpu_lock: GpuLock = nullcontext

    def consult_reference(self, outputs: Collection[str]) -> Mapping[str, Any]:
        """Like a call of the kernel, the reference may do without the outputs. It gets the constants that it names."""
        assert self.reference
        variants, signature = self.variants, inspect.signature(self.reference)
        header, wanted = variants.signature(self.fixed), signature.parameters.keys() - variants.free(self.fixed).keys()
        constants = {name: value for name, value in (header.constants | header.floats).items() if name in wanted}
        for names in variants.parameters, [name for name in variants.parameters if name not in outputs]:
            try:
                signature.bind(*names, **constants)
            except TypeError:
                continue
            return self.reference(*(self.arguments[name] for name in names), **constants)
        raise LaunchError(
            f"`reference` takes {signature}, but `{variants.name}` takes ({', '.join(variants.parameters)})\n"
            "help: give it the same parameters, with or without the outputs, and any constants that are not tuned"
        )


@dataclass(eq=False)
class Trial:
    """One combination, with its time or the reason that it has none."""

    pins: dict[str, int]
    declined: frozenset[str] = frozenset()
    seconds: float = math.inf
    error: Error | None = None
    variant: Variant | None = field(default=None, repr=False)
    launch_bounds: LaunchBounds = field(default_factory=LaunchBounds)

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in self.pins.items()]
        words += [f"without {step}" for step in sorted(self.declined)]
        words += self.launch_bounds.words
        return " ".join(words) or "the pinned constants"

    @property
    def keeps_its_threads(self) -> bool:
        """The compiler ignores a count that the kernel could see."""
        assert self.variant and self.variant.compiled
        threads = self.launch_bounds.threads
        return not threads or self.variant.compiled.contract["threads"] in (threads, threads + 32)  # with a producer

    @property
    def optional(self) -> set[str]:
        assert self.variant and self.variant.compiled
        return set(self.variant.compiled.contract["optional"]) - self.declined


@frozen
class Choice:
    constants: Constants  # names that are left out take their first values
    declined: frozenset[str] = frozenset()
    provisional: bool = False  # tuning could not be done now, and should be at a later call
    trials: Sequence[Trial] = ()
    launch_bounds: LaunchBounds = field(default_factory=LaunchBounds)
