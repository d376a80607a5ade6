"""While a thread is inside `with phobos.Graph()`, its calls are bound as always, and then noted and not launched."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from phobos.diagnostics import LaunchError
from phobos.frozen import frozen
from phobos.limits import MAX_GRAPH_CALLS
from phobos.runtime.arguments.call import Call
from phobos.runtime.arguments.grid import Grid
from phobos.runtime.arguments.tensor import Tensor
from phobos.runtime.compile.variants import Variant
from phobos.runtime.devices.device import Device


@frozen
class Recorded:
    """One call, with every choice made."""

    device: Device
    variant: Variant
    call: Call
    grid: Grid
    arrays: Mapping[str, Any]  # the caller's objects for the call's tensors
    cleared: tuple[str, ...]  # the allocated outputs that must hold zeros when it starts

    @property
    def place(self) -> str:
        is_copied = self.call.ordinal is None and self.call.tensors and str(self.device).startswith("cuda")
        return f"`{self.device}`{', with arrays on the host' if is_copied else ''}"

    @property
    def read(self) -> list[str]:
        return [parameter["name"] for parameter in self.variant.summary.parameters if parameter.get("read")]

    @property
    def written(self) -> list[Tensor]:
        return [self.call.tensors[name] for name in self.variant.summary.written]


class Recording:
    def __init__(self) -> None:
        self.calls: list[Recorded] = []

    def add(self, recorded: Recorded) -> None:
        if len(self.calls) == MAX_GRAPH_CALLS:
            raise LaunchError(
                f"this graph has more than the limit of {MAX_GRAPH_CALLS:,} calls\n"
                "help: record one step, and run it many times"
            )
        first = next((other for other in self.calls if other.call.tensors), None)
        if first and recorded.call.tensors and first.place != recorded.place:
            raise LaunchError(
                f"`{recorded.variant.job.name}` would run on {recorded.place}, "
                f"but this graph's `{first.variant.job.name}` runs on {first.place}\n"
                "help: record a graph for each device"
            )
        self.calls.append(recorded)


# By thread. It is almost always empty, which is all that a launch from the cache has to ask.
RECORDINGS: dict[int, Recording] = {}


def current() -> Recording | None:
    return RECORDINGS.get(threading.get_ident())


def set_current(recording: Recording | None) -> None:
    if recording:
        RECORDINGS[threading.get_ident()] = recording
    else:
        RECORDINGS.pop(threading.get_ident(), None)


@contextmanager
def paused() -> Iterator[None]:
    """Calls are launched meanwhile. The tuner's reference may call kernels of its own."""
    before = current()
    set_current(None)
    try:
        yield
    finally:
        set_current(before)
