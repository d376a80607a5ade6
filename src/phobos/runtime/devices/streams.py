"""Orders a launch with the work of libraries whose streams are not the launch's."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from phobos.runtime import driver, forks
from phobos.runtime.arguments import interop
from phobos.runtime.arguments.call import Call

_in_use: deque[tuple[driver.Event, list[Any]]] = deque()
_in_use_lock = forks.lock()


def wait_for_other_streams(gpu: driver.Gpu, call: Call) -> list[int]:
    """Orders the launch's stream after those of the other libraries among the arguments, and returns them."""
    others = {tensor.stream for tensor in call.tensors.values()} - {None, call.stream}
    if not others or gpu.is_capturing(call.stream):
        return []
    streams = [int(stream or 0) for stream in others]
    for stream in streams:
        gpu.order(stream, call.stream)
    return streams


def protect_arrays(gpu: driver.Gpu, call: Call, arguments: Mapping[str, Any]) -> None:
    """After a launch, for arrays whose library knows nothing of our stream, and would reuse their memory at once."""
    owners = [
        tensor.owner
        for name, tensor in call.tensors.items()
        if interop.library_of(arguments[name].__class__).needs_stream
    ]
    if not owners or gpu.is_capturing(call.stream):
        return
    if any(map(interop.is_jax, owners)):
        # JAX may write a donated buffer at any time, and there is no way to make it wait for our stream.
        gpu.synchronize(call.stream)
        return
    with _in_use_lock, gpu, driver.outside_capture():
        while _in_use and not driver.api().cuEventQuery(_in_use[0][0].handle)[0]:
            _in_use.popleft()
        _in_use.append((driver.Event(gpu).record(call.stream), owners))
