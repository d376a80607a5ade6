"""Orders the uses of a `DeviceArray` on different streams.

Each array remembers the streams that have written and read it. A launch first makes its stream wait for those that it
conflicts with, and then adds its own:

    launch             waits for            writers, readers afterwards
    write on A                              {A}, {}
    read on B          A                    {A}, {B}
    read on C          A                    {A}, {B, C}
    write on B         A, C                 {B}, {}

A stream may be destroyed before the array's next use, so an event is recorded on it after each launch. The default
stream lives for good. It gets its event only when another stream needs one, so launches there cost nothing extra.

A graph cannot wait for an event from outside its capture, so the host waits for those. Replays are not seen here.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from phobos.runtime import driver

_LEGACY_STREAM = 1  # another handle of the default stream


class Queue(NamedTuple):
    """Work that runs in the order in which it was submitted."""

    stream: int
    capture: int = 0  # the id of the graph capture that the stream is in
    stream_id: int = 0  # outside a capture. Handles are reused, and all per-thread default streams share one.


DEFAULT = Queue(0)
Marks = dict[Queue, driver.Event | None]  # the event follows the use; None stands for all that is on the default stream

# Arrays share one event for each queue, and each launch records it again.
_events: weakref.WeakValueDictionary[tuple[driver.Gpu, Queue], driver.Event] = weakref.WeakValueDictionary()


class Uses:
    """The queues that have written and read one array."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu = gpu
        self.writers: Marks = {}
        self.readers: Marks = {}
        # Whether a launch on the default stream may do this with no wait, and with nothing to note.
        self.default_may_read = self.default_may_write = False
        self.note(DEFAULT, None, writes=True)

    def order(self, queue: Queue, writes: bool) -> None:
        """Makes what is submitted to the queue from now on follow the uses that it conflicts with."""
        if not writes and not queue.capture and queue in self.readers:
            return  # it waited at its first read since the last write
        for marks in (self.writers, self.readers) if writes else (self.writers,):
            for other, event in list(marks.items()):
                if other.capture not in (0, queue.capture):
                    marks.pop(other, None)  # captured work has not run
                elif other != queue and not (queue.capture and other.stream == queue.stream):
                    self._wait(queue, other, event or self._mark_default(marks))

    def _wait(self, queue: Queue, other: Queue, event: driver.Event | None) -> None:
        if event and other.capture == queue.capture:
            with self.gpu:
                driver.call("cuStreamWaitEvent", queue.stream, event.handle, 0)
        elif event:
            event.synchronize()

    def _mark_default(self, marks: Marks) -> driver.Event | None:
        if self.gpu.is_capturing(0):
            return None  # a stream that waits for the default one anyway is being captured, and an event would end that
        self.default_may_write = False
        self.default_may_read &= marks is self.writers
        event = marks[DEFAULT] = driver.Event(self.gpu, timed=False).record(0)
        return event

    def note(self, queue: Queue, event: driver.Event | None, writes: bool) -> None:
        """A use that `order` has ordered. A write then stands for all uses before it, unless it is only captured."""
        if writes and not queue.capture:
            self.writers, self.readers, self.default_may_read = {}, {}, False
        if writes:
            self.writers[queue] = event
        if not writes or queue == DEFAULT:
            self.readers[queue] = event
        self.default_may_read |= queue == DEFAULT
        self.default_may_write = self.writers == self.readers == {DEFAULT: None}

    def export(self, stream: int) -> None:
        """Another library is about to read or write the array on this stream."""
        queue = _queue_of(self.gpu, stream)
        if queue == DEFAULT and (self.default_may_write or self.gpu.is_capturing(0)):
            return
        self.order(queue, writes=True)
        if queue == DEFAULT:
            self.note(DEFAULT, None, writes=True)

    def finish(self) -> None:
        """The host waits for the uses on streams other than the default one."""
        for queue, event in [*self.writers.items(), *self.readers.items()]:
            if event and not queue.capture:
                event.synchronize()


def _queue_of(gpu: driver.Gpu, stream: int) -> Queue:
    if stream in (0, _LEGACY_STREAM):
        return DEFAULT
    if capture := gpu.capture_id(stream):
        return Queue(stream, capture)
    stream_id = ctypes.c_uint64()
    gpu.call_bare("cuStreamGetId", ctypes.c_void_p(stream), ctypes.byref(stream_id))
    return Queue(stream, 0, stream_id.value)


def launch_in_order(
    arrays: Sequence[tuple[Uses, bool]], launch: Callable[[Any, int], None], values: Any, stream: int
) -> None:
    """Calls `launch(values, stream)`. Each of the arrays comes with whether the launch writes it."""
    gpu = arrays[0][0].gpu
    queue = _queue_of(gpu, stream)
    for uses, writes in arrays:
        uses.order(queue, writes)
    launch(values, stream)
    event = None
    if queue != DEFAULT:
        if (event := _events.get((gpu, queue))) is None:
            event = _events[gpu, queue] = driver.Event(gpu, timed=False)
        gpu.call_bare("cuEventRecord", ctypes.c_void_p(int(event.handle)), ctypes.c_void_p(stream))
    for uses, writes in arrays:
        uses.note(queue, event, writes)
