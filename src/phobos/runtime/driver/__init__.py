"""A thin layer over the CUDA driver. Addresses and streams are plain integers.

Nothing here starts CUDA until a GPU is asked for. Work on a GPU happens inside `with gpu:`,
which makes its primary context current, the one that PyTorch, CuPy and JAX use too.
"""

from phobos.runtime.driver.calls import NoGpu, OutOfMemory, api, bare, call, failure, outside_capture
from phobos.runtime.driver.gpus import Gpu, forget, gpu, gpu_count, ordinal_of
from phobos.runtime.driver.handles import Buffer, Event, Graph, Stream
from phobos.runtime.driver.launches import (
    COOPERATIVE,
    COOPERATIVE_LAUNCH_TOO_LARGE,
    PROGRAMMATIC,
    LaunchAttribute,
    LaunchConfig,
    launch_config,
)

__all__ = [
    "COOPERATIVE",
    "COOPERATIVE_LAUNCH_TOO_LARGE",
    "PROGRAMMATIC",
    "Buffer",
    "Event",
    "Gpu",
    "Graph",
    "LaunchAttribute",
    "LaunchConfig",
    "NoGpu",
    "OutOfMemory",
    "Stream",
    "api",
    "bare",
    "call",
    "failure",
    "forget",
    "gpu",
    "gpu_count",
    "launch_config",
    "ordinal_of",
    "outside_capture",
]
