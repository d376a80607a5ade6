"""The copies on the GPU of arrays that are on the host."""

import numpy as np
import pytest

import phobos
from phobos.runtime.devices import staging


@pytest.mark.parametrize("start", [0, 1, 37])
def test_a_copy_keeps_its_alignment_and_has_no_spare_bytes_after_it(gpu, monkeypatch, start):
    def noted(*args):
        rooms.append(room_for(*args))
        return rooms[-1]

    rooms, room_for = [], staging.room_for
    monkeypatch.setattr(staging, "room_for", noted)
    x = np.zeros(100, np.float32)[start:]
    phobos.parse("kernel bump(X: tensor<f32>[N]) { X[ctx.block.x * 128 :+ 128] += 1.0 }").bump(x, device="cuda")
    ((buffer, base, _),) = rooms
    assert base % 256 == x.ctypes.data % 256 and buffer.address + buffer.size_bytes == base + x.nbytes
    assert (x == 1).all()
