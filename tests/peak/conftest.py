import numpy as np
import pytest
from runtime import mock_gpu
from runtime.conftest import gpu  # noqa: F401

from phobos.peak import probes, stopwatch

CLOCK_HZ = 1.5e9


@pytest.fixture
def card(gpu, monkeypatch):  # noqa: F811
    """The mock GPU with short probes. Its SMs count 1.5 cycles a nanosecond, and each launch takes 1 ms."""
    probes.kernels.cache_clear()  # they remember the last test's GPU
    run = gpu.run

    def run_or_stamp(launch):
        if launch.function.entry != "stamp":
            return run(launch)
        slots = gpu.bytes_at(int.from_bytes(launch.arguments[0], "little"), 16 * stopwatch.SLOTS).view(np.int64)
        slots.reshape(-1, 2)[:4] = round((1 + gpu.clock) * CLOCK_HZ), round((1 + gpu.clock) * 1e9)

    monkeypatch.setattr(gpu, "run", run_or_stamp)
    monkeypatch.setitem(mock_gpu.ATTRIBUTES, 38, 50 << 20)  # the L2 cache
    for name, value in {"FMA_ITERATIONS": 4, "TENSOR_ITERATIONS": 2}.items():
        monkeypatch.setattr(probes, name, value)
    return gpu
