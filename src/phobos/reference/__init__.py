"""The `cpu` device: runs a checked kernel in NumPy, before any optimization. It defines what is right.

`reference.transformed` runs the tile IR after any transform in the same way.
"""

from phobos.reference.grid import run_kernel

__all__ = ["run_kernel"]
