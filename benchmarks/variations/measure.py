"""Tunes, checks and times one variation. This runs in a worker, which shares a GPU lock with the others."""

import functools
import importlib
import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from case import arguments, check, kernels_of

from phobos.runtime import driver
from phobos.runtime.timer import Burst, Form, fastest, interleaved, unrecorded
from phobos.tools.kbench.peers import Peers

SIZE = 4096


@functools.cache
def _peers():
    torch.set_default_device("cuda")
    warnings.simplefilter("ignore")
    peers = Peers(driver.gpu())
    assert peers.torch  # which puts PyTorch on the peers' stream
    return peers


def _copies(peers, args, contract):
    """Forms that read and write, together, as many bytes as the kernel does."""
    passes = [parameter.get("read", 0) + parameter.get("written", 0) for parameter in contract["parameters"]]
    size = sum(x.nbytes * count for x, count in zip(args, passes, strict=True) if count) // 2
    source, target = torch.randint(256, (2, size), dtype=torch.uint8)

    def copy():
        target.copy_(source)

    return [Form("in a graph", copy, peers.torch_graph), Form("on the stream", copy, unrecorded)]


def measure(family, name, gpu_lock):
    """The ratio to the peer, the seconds of a call, and the words for what the tuner chose."""
    peers = _peers()
    with gpu_lock("making the inputs"):
        case = getattr(importlib.import_module(family), name)(SIZE)
        kernel = kernels_of(family)[case.kernel or name]
        args, wanted = arguments(kernel, case)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    plan = kernel.prepare(
        *args, grid=case.grid, pins=case.pins, retune=True, executor=ThreadPoolExecutor(1), gpu_lock=gpu_lock
    )
    with gpu_lock("checking"):
        plan(*args)
        check(args, wanted)
    forms = [Form("", lambda: case.peer(*case.inputs), peers.torch_graph)]
    if case.peer:
        forms[0].work()
    with gpu_lock("timing"):
        peer = fastest(peers.timer, forms if case.peer else _copies(peers, args, plan.contract))
        ours, theirs = interleaved([Burst(peers.timer, Form("", lambda: plan(*args), peers.torch_graph)), peer])
    words = [f"{key}={plan.pins[key]}" for key in kernel.header.tuned] + [f"without {x}" for x in sorted(plan.declined)]
    ratio = statistics.median(peer / own for own, peer in zip(ours, theirs, strict=True))
    return ratio, statistics.median(ours), " ".join(words)
