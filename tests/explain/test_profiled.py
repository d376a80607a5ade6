"""The process that Nsight Compute watches must launch the very code that is explained."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import phobos
from phobos import toolkit
from phobos.runtime.kernel import Kernel
from phobos.tools import profiled

SOURCE = "kernel bump(X: tensor<f32>[N]) { X[ctx.block.x * 512 :+ 512] += 1.0 }"


class Seen(Exception):
    pass


def test_the_watched_process_gets_the_tuned_launch_bounds(tmp_path, monkeypatch):
    if not toolkit.find("ptxas"):
        pytest.skip("needs ptxas")
    (path := tmp_path / "k.ph").write_text(SOURCE)
    plan = phobos.load(path).bump.prepare(np.zeros(512, np.float32), device="sim:sm_80", launch_bounds=(128, 3))
    assert plan.contract["threads"] == 128 and ".minnctapersm 3" in plan.ptx

    def prepare_and_stop(*args, device, **settings):
        raise Seen(prepare(*args, device="sim:sm_80", **settings).ptx)

    prepare = Kernel.prepare
    monkeypatch.setattr(Kernel, "prepare", prepare_and_stop)
    monkeypatch.setattr(type(plan), "device", "cuda:0")
    monkeypatch.setattr(profiled.driver, "gpu", lambda _: mock.Mock())
    monkeypatch.setattr(toolkit, "sample_warps", lambda command: profiled.launch(Path(command[-1])))
    with pytest.raises(Seen) as seen:
        profiled.profile(plan, str(path), ["N=512"], None)
    assert seen.value.args == (plan.ptx,)


@pytest.mark.parametrize("bounds", [128, (100, None), (None, 0), ("128", 2)], ids=str)
def test_other_launch_bounds_are_refused(bounds):
    with pytest.raises(phobos.LaunchError, match="takes the `launch_bounds` of a plan"):
        phobos.parse(SOURCE).bump.prepare(np.zeros(512, np.float32), launch_bounds=bounds)
