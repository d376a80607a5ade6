"""Kernels spelled in Python.

from typing import Annotated
import phobos.lang as ph

@ph.kernel
def double(X: Annotated[ph.Tensor, ph.f32, "N"], *, TILE: int = ph.tuned(256, 4096)) -> None:
    at = ph.ctx.block.x * TILE
    X[at : at + TILE] *= 2.0
"""

from phobos.lang.builtins import *  # noqa: F403
from phobos.lang.decorators import *  # noqa: F403
from phobos.lang.library import *  # noqa: F403
from phobos.lang.tiles import *  # noqa: F403
from phobos.lang.values import *  # noqa: F403
