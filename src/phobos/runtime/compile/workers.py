"""Processes that compile for the tuner.

They are plain subprocesses. `multiprocessing` would either fork a process that has started CUDA or run the
user's script again, and in its pools one worker's death, which LLVM can cause, would fail every job.
"""

from __future__ import annotations

import os
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress

from phobos.diagnostics import CompileError, DoesNotFit
from phobos.runtime.compile.build import Compiled, Job, compile_job

MOST_WORKERS = 16
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN);"  # the parent handles Ctrl-C, and ends us
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    "import phobos.runtime.compile.workers as w; w.serve()"
)


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_WORKERS)


def compile_or_explain(job: Job) -> Compiled:
    """Raises nothing but errors that pickle, and that the tuner takes as the failure of this one variant."""
    try:
        return compile_job(job)
    except CompileError as error:
        found = error.diagnostic
        kind = DoesNotFit if isinstance(error, DoesNotFit) else CompileError
        raise kind(found.span, found.message, found.help, found.notes) from None
    except Exception as error:
        raise CompileError(None, f"internal error: {type(error).__name__}: {error}") from error


class Workers:
    """Each thread that calls `compile` borrows a process, and starts one if none is idle."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._started: list[subprocess.Popen[bytes]] = []
        self._lock, self._closed = threading.Lock(), False

    def compile(self, job: Job) -> Compiled:
        try:
            process, greeting = self._idle.get_nowait(), b""
        except queue.Empty:
            try:
                process = self._start()
            except (OSError, TypeError):  # an embedded Python may have no executable
                return compile_or_explain(job)
            greeting = pickle.dumps(sys.path)
        assert process.stdin and process.stdout
        try:
            process.stdin.write(greeting + pickle.dumps(job))
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise CompileError(None, f"the compiler's process ended with status {process.wait()}") from None
        self._idle.put(process)
        if isinstance(result, Exception):
            raise result
        assert isinstance(result, Compiled)
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        settings = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # or NumPy starts a thread for each core
        command = [sys.executable, "-P", "-c", _START]
        with self._lock:
            if self._closed:  # an interrupted search does not wait for its threads
                raise CompileError(None, "the search has ended")
            self._started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=settings))
            return self._started[-1]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._started:
            process.kill()
        for process in self._started:
            with suppress(OSError), process:
                pass


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = pickle.dumps(compile_or_explain(job))
        except CompileError as error:
            reply = pickle.dumps(error)
        try:
            replies.write(reply)
            replies.flush()
        except BrokenPipeError:  # the parent has gone, and closing the pipe in order would only complain again
            os._exit(0)
