"""What a GPU can do: in theory, and as measured by kernels written in Phobos.

    phobos.peak.theoretical().tensor["f16"]      # operations a second
    phobos.peak.tensor(dtype="f16").share        # of theory, at the clock that the GPU ran at

`device` is `cuda`, `cuda:N` or `cuda:CHIP`, or a GPU's number.
"""

from phobos.peak.probes import Measurement, bandwidth, fma, matmul, scaling, tensor
from phobos.peak.theory import Theory, theoretical

__all__ = ["Measurement", "Theory", "bandwidth", "fma", "matmul", "scaling", "tensor", "theoretical"]
