"""The two cuBLAS calls that the benchmarks compare with, through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_uint16, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np

from phobos.diagnostics import Error
from phobos.runtime import driver
from phobos.runtime.arguments.array import DeviceArray

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper; less rules out some of its kernels
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "int8": 3, "int32": 10}
_DEFAULT_ALGORITHM = -1


class Compute(IntEnum):
    """`cublasComputeType_t`."""

    F16 = 64
    F32 = 68
    I32 = 72
    F32_FAST_F16 = 74


class Cublas:
    """A handle bound to one stream. Making one raises ImportError if the library is not installed."""

    def __init__(self, gpu: driver.Gpu, stream: int) -> None:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            self.library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (DynamicLibNotFoundError, OSError) as error:
            raise ImportError("cuBLAS is not installed; `pip install nvidia-cublas` brings it") from error
        self.gpu, self.handle = gpu, c_void_p()
        self.workspace = driver.Buffer(gpu, WORKSPACE_BYTES)
        self._call("cublasCreate_v2", byref(self.handle))
        self._call("cublasSetStream_v2", self.handle, c_void_p(stream))  # first, since it resets the workspace
        self._call("cublasSetWorkspace_v2", self.handle, c_void_p(self.workspace.address), c_size_t(WORKSPACE_BYTES))

    def _call(self, name: str, *args: Any) -> None:
        with self.gpu:
            if status := getattr(self.library, name)(*args):
                raise Error(f"{name} failed with status {status}")

    def saxpy(self, alpha: float, x: DeviceArray, y: DeviceArray) -> None:
        """y += alpha * x"""
        if x.size >= 2**31:
            raise Error("cublasSaxpy counts elements in 32 bits")
        self._call(
            "cublasSaxpy_v2", self.handle, x.size, byref(c_float(alpha)), c_void_p(x.address), 1, c_void_p(y.address), 1
        )

    def gemm(
        self,
        a: DeviceArray,
        b: DeviceArray,
        c: DeviceArray,
        *,
        alpha: float,
        beta: float,
        transposed: str | None,
        compute: Compute,
    ) -> None:
        """c = alpha * a @ b + beta * c, for row-major matrices or batches of them.

        cuBLAS is column-major, and so sees each matrix transposed. It is asked for c^T = b^T @ a^T.
        """
        batched = c.ndim == 3

        def matrix(array: DeviceArray) -> list[Any]:
            rows, columns = array.shape[-2:]
            described = [c_void_p(array.address), _DATA_TYPES[array.dtype.name], columns]
            return [*described, c_longlong(rows * columns)] if batched else described

        def scalar(value: float) -> Any:
            if compute == Compute.I32:
                return byref(c_int(int(value)))
            half_bits = int(np.float16(value).view(np.uint16))
            return byref(c_uint16(half_bits) if compute == Compute.F16 else c_float(value))

        m, n = c.shape[-2:]
        k = a.shape[-2 if transposed == "a" else -1]
        self._call(
            "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx",
            *(self.handle, c_int(transposed == "b"), c_int(transposed == "a"), n, m, k),
            *(scalar(alpha), *matrix(b), *matrix(a), scalar(beta), *matrix(c)),
            *c.shape[:-2],
            *(int(compute), _DEFAULT_ALGORITHM),
        )
