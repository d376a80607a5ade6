"""Keeps Python's cycle collector out of imports and compiles, where it would take a fifth of the time."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

MANY_MODULES = 50


@contextmanager
def paused() -> Iterator[None]:
    was_on, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            # What an import makes lives for good. Freezing and thawing makes it old without a walk through it,
            # but would also thaw what the program itself has frozen.
            if len(sys.modules) - modules > MANY_MODULES and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
