"""Keeps a forked child usable. It has only the thread that forked, so a lock that another one held would never open."""

from __future__ import annotations

import functools
import logging  # noqa: F401  Its hook must be older than ours, and so run later: a compile that we wait for may log.
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_postponing = threading.RLock()
_held_over_fork = ExitStack()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def postponed() -> Iterator[None]:
    """For work that a child could not take up halfway, such as an import or a run of LLVM. One thread at a time."""
    with _postponing:
        yield


def lock() -> threading.Lock:
    """A lock that is open in a child."""
    made = threading.Lock()
    _locks.add(made)
    return made


def _before() -> None:
    _postponing.acquire()
    # Any thread may be in llvmlite outside a compile of ours: for Numba, or to free an object.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        _held_over_fork.enter_context(library._lock)


def _after() -> None:
    _held_over_fork.close()
    _postponing.release()


def _in_child() -> None:
    _after()
    for made in _locks:
        made._at_fork_reinit()
    if sys.version_info < (3, 12):  # where each `cached_property` has one lock for all instances
        modules = [module for name, module in sys.modules.items() if name.startswith("phobos.")]
        classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
        for member in (member for found in classes for member in vars(found).values()):
            if type(member) is functools.cached_property:
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
