"""Other people's code for the same jobs, on the same arrays and the same stream."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from phobos.diagnostics import Error
from phobos.dtypes import F16, I8
from phobos.runtime import driver
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.timer import Form, Timer, Work, unrecorded
from phobos.tools.kbench import model_peers
from phobos.tools.kbench.catalog import CHECKOUT
from phobos.tools.kbench.cublas import Compute, Cublas
from phobos.tools.kbench.jobs import TOLERANCES, Attention, Job, Product, Saxpy
from phobos.tools.kbench.models import ModelJob, PagedDecode
from phobos.tools.kbench.quantized import QuantizedProduct
from phobos.tools.kbench.training import Training

TRITON_KERNELS = CHECKOUT / "benchmarks" / "triton_kernels.py"


def peer_name(job: Job) -> str:
    match job:
        case ModelJob() | QuantizedProduct() | Training():
            return job.peer
        case Product(epilogue="bias_relu"):
            return "PyTorch"
        case Attention():
            return "cuDNN" if job.dtype.is_half else "PyTorch"
        case Product() | Saxpy():
            return "cuBLAS"
    return "copy"


def has_triton_version(job: Job) -> bool:
    if isinstance(job, Product):
        plain = set(job.sizes) == {"M", "N", "K"} and job.epilogue != "bias_relu"
        return plain and job.dtype.is_half
    return isinstance(job, Attention) and job.dtype.is_half


def triton_is_installed() -> bool:
    return TRITON_KERNELS.is_file() and all(importlib.util.find_spec(name) for name in ("triton", "torch"))


def computes_the_result(job: Job) -> bool:
    """A copy only moves as many bytes, and the saxpy of BLAS works in place."""
    return isinstance(job, Product | Attention) or (isinstance(job, ModelJob) and job.peer != "copy")


def on_host(tensor: Any, like: DeviceArray) -> np.ndarray:
    """A result of PyTorch's. It travels as bytes, since NumPy itself has no bf16."""
    import torch

    return tensor.detach().contiguous().view(torch.uint8).cpu().numpy().view(like.dtype).reshape(like.shape)


class Peers:
    """Loads each library when it is first needed. One that is not installed raises ImportError."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._stream = driver.Stream(gpu)
        self.timer = Timer(gpu, self._stream.handle)

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.timer.gpu, self.timer.stream)

    @cached_property
    def torch(self) -> Any:
        try:
            import torch
        except ModuleNotFoundError as error:
            raise ImportError("PyTorch is not installed; `pip install torch` brings it") from error
        if not torch.cuda.is_available():
            raise ImportError("this PyTorch was built without CUDA")
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.timer.stream))
        return torch

    @cached_property
    def triton_kernels(self) -> Any:
        spec = importlib.util.spec_from_file_location("triton_kernels", TRITON_KERNELS)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def vendor(self, job: Job, args: Mapping[str, Any]) -> list[Form]:
        """The forms that a peer offers. The fastest counts."""
        match job:
            case Saxpy():  # the same two reads and one write as ours
                saxpy = partial(self.cublas.saxpy, job.alpha, args["x"], args["out"])
                return [Form("saxpy", saxpy, self.timer.graph)]
            case Product(epilogue="bias_relu"):
                return self._linear_relu(args)
            case Product():
                return self._product(job, args)
            case Attention():
                return self._attention(job, args)
            case PagedDecode():  # reading and writing the keys moves as many bytes as reading keys and values
                return self._copy(DeviceArray(args["k"].shape, job.dtype), args["k"], job.traffic_bytes // 2)
            case ModelJob():
                return self._model(job, args)
            case QuantizedProduct():
                return self._unquantized(job, args)
        return self._copy(args["out"], args["x"], args["out"].nbytes)

    def _model(self, job: ModelJob, args: Mapping[str, Any]) -> list[Form]:
        tensors = {role: self.torch.from_dlpack(x) if isinstance(x, DeviceArray) else x for role, x in args.items()}
        offers = model_peers.offers(self.torch, job, tensors)
        return [Form(name, work, self.torch_graph if graphed else unrecorded) for name, work, graphed in offers]

    def _unquantized(self, job: QuantizedProduct, args: Mapping[str, Any]) -> list[Form]:
        if job.peer == "copy" and job.traffic_bytes:  # reading and writing half of the weights moves as many bytes
            return self._copy(DeviceArray(args["w"].shape, I8), args["w"], job.traffic_bytes // 2)
        arrays = [tensor.on_gpu(self.timer.gpu) for tensor in job.in_halves]
        gemm = partial(self.cublas.gemm, *arrays, alpha=1.0, beta=0.0, transposed="b", compute=Compute.F32)
        gemm()
        self.timer.gpu.synchronize()
        if not (error := job.error(arrays[-1].numpy())) <= TOLERANCES[F16]:
            raise Error(f"a wrong result, with an error of {error:.1e}")
        return [Form("32F", gemm, self.timer.graph)]

    def _copy(self, target: DeviceArray, source: DeviceArray, size_bytes: int) -> list[Form]:
        def copy() -> None:
            self.timer.gpu.copy(target.address, source.address, size_bytes, self.timer.stream)

        # In a graph the driver may give the copy to another engine.
        return [Form("in a graph", copy, self.timer.graph), Form("on the stream", copy, unrecorded)]

    def triton(self, job: Job, args: Mapping[str, Any]) -> list[Form]:
        if isinstance(job, Attention):
            tensors, kernels = self._as_torch(args, "q", "k", "v", "out"), self.triton_kernels
            work, configs = partial(kernels.attention, *tensors, job.scale, job.causal), kernels.ATTENTION_CONFIGS
        else:
            assert isinstance(job, Product)
            (a, b, out), kernels = self._as_torch(args, "a", "b", "out"), self.triton_kernels
            a, b = a.T if job.transposed == "a" else a, b.T if job.transposed == "b" else b
            work, configs = partial(kernels.matmul, a, b, out, job.alpha, job.beta), kernels.MATMUL_CONFIGS
        names = [" ".join(f"{name}={value}" for name, value in config.items()) for config in configs]
        return [Form(name, partial(work, **c), self.torch_graph) for name, c in zip(names, configs, strict=True)]

    def _as_torch(self, args: Mapping[str, Any], *roles: str) -> list[Any]:
        return [self.torch.from_dlpack(args[role]) for role in roles]

    def torch_graph(self, work: Work) -> Work:
        """PyTorch's allocator must know that its calls are being captured."""
        graph = self.torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    def _product(self, job: Product, args: Mapping[str, Any]) -> list[Form]:
        computes = {"32F_FAST_16F": Compute.F32_FAST_F16} if job.rounded else {"32F": Compute.F32}
        if job.dtype == I8:
            computes = {"32I": Compute.I32}
        if job.half_sum and job.result == F16:
            computes["16F"] = Compute.F16
        operands = args["a"], args["b"], args["out"]
        gemm = partial(self.cublas.gemm, *operands, alpha=job.alpha, beta=job.beta, transposed=job.transposed)
        return [Form(name, partial(gemm, compute=compute), self.timer.graph) for name, compute in computes.items()]

    def _linear_relu(self, args: Mapping[str, Any]) -> list[Form]:
        torch = self.torch
        x, weight, bias = self._as_torch(args, "a", "b", "bias")
        return [
            Form("linear, relu", lambda: torch.nn.functional.linear(x, weight, bias[0]).relu_(), self.torch_graph),
            Form("fused", lambda: torch._addmm_activation(bias[0], x, weight.T), self.torch_graph),
        ]

    def _attention(self, job: Attention, args: Mapping[str, Any]) -> list[Form]:
        q, k, v = (tensor[None] for tensor in self._as_torch(args, "q", "k", "v"))
        from torch.nn.attention import SDPBackend, sdpa_kernel

        attend = self.torch.nn.functional.scaled_dot_product_attention
        default = partial(attend, q, k, v, is_causal=job.causal, scale=job.scale)

        def cudnn() -> Any:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return default()

        return [Form("attention", cudnn if job.dtype.is_half else default, self.torch_graph)]
