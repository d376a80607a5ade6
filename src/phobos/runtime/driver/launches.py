"""The structures that `cuLaunchKernelEx` takes, for a bare call of it."""

from __future__ import annotations

import ctypes
import struct

COOPERATIVE_LAUNCH_TOO_LARGE = 720  # the status with which it refuses CTAs that cannot all be resident


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


_CONFIG_START = struct.Struct("<7I")


def launch_config(grid: tuple[int, ...], threads: int, shared_bytes: int) -> LaunchConfig:
    """Packing its first fields takes a fifth of the time that ctypes would."""
    config = LaunchConfig()
    _CONFIG_START.pack_into(config, 0, *grid, threads, 1, 1, shared_bytes)
    return config


class LaunchAttribute(ctypes.Structure):
    """`CUlaunchAttribute`, with a value that starts with an `int`."""

    _fields_ = (("id", ctypes.c_int), ("gap", ctypes.c_int), ("value", ctypes.c_int), ("rest", ctypes.c_char * 60))


COOPERATIVE = LaunchAttribute(id=2, value=1)  # the CTAs start together or the launch is refused
PROGRAMMATIC = LaunchAttribute(id=6, value=1)  # it may start before the launch before it has ended
