"""For the tests of what is the same on every chip, which need only one of the simulated ones."""

import functools

import pytest


def on_one_chip(test):
    @functools.wraps(test)
    def unless_older(*args, **kwargs):
        if kwargs["device"] in ("sim:sm_75", "sim:sm_80"):
            pytest.skip("sm_90a stands for the older chips")
        test(*args, **kwargs)

    return pytest.mark.on("sim", "cuda")(unless_older)
