"""Kernels spelled in Python.

from __future__ import annotations
import phobos.lang as ph

@ph.kernel
@ph.autotune(TILE=[256, 4096])
def double(X: ph.tensor[ph.f32][N]):
    X[ph.ctx.block.x * TILE :+ TILE] *= 2.0
"""

from phobos.lang.builtins import *  # noqa: F403
from phobos.lang.decorators import *  # noqa: F403
from phobos.lang.library import *  # noqa: F403
from phobos.lang.tiles import *  # noqa: F403
from phobos.lang.values import *  # noqa: F403
