"""Finds global accesses that are not coalesced, from each thread's address in the PTX.

Device memory moves in sectors of 32 bytes, however few of them a warp wants. Addresses are those of a
launch on dense tensors whose open extents are large. A byte counts as used if any access of the same
warp, on any line, takes it in the same direction.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np

from phobos.contract import Contract, Parameter
from phobos.explain.addresses import accesses
from phobos.explain.facts import Fact, Scheduled
from phobos.explain.listings import Place
from phobos.target import SECTOR_BYTES

FEWEST_SECTORS = 8  # below this, a warp's waste is too small to mention
OPEN_EXTENT = 256
_TENSOR_SHIFT = 56  # the top byte of an address is its tensor's number
_CURE = "give neighbouring lanes neighbouring elements, or slice at least 32 bytes of the contiguous axis"


def _dense_tensors(contract: Contract) -> dict[int, Parameter]:
    """The tensors that have a contiguous axis, numbered from 1."""
    classes = contract["assumptions"]["tensors"]
    tensors = [one for one in contract["parameters"] if classes.get(one["name"], {}).get("unit_axis") is not None]
    return dict(enumerate(tensors[:127], 1))


def _arguments(contract: Contract) -> dict[str, int]:
    """The addresses, sizes and strides of those tensors, by the names of their `.param`s."""
    known: dict[tuple[object, ...], int] = {}
    for number, tensor in _dense_tensors(contract).items():
        name, unit = tensor["name"], contract["assumptions"]["tensors"][tensor["name"]]["unit_axis"]
        sizes = [size if isinstance(size, int) else OPEN_EXTENT for size in tensor["shape"]]
        inner_first = sorted(range(len(sizes)), key=lambda axis: (axis != unit, -axis))
        known["address", name] = (number << _TENSOR_SHIFT) | (1 << (_TENSOR_SHIFT - 1))
        for depth, axis in enumerate(inner_first):
            known["size", name, axis] = sizes[axis]
            known["stride", name, axis] = min(prod(sizes[inner] for inner in inner_first[:depth]), 2**30)
    formulas = {f"{contract['entry']}_param_{i}": one.get("value") for i, one in enumerate(contract["arguments"])}
    return {
        name: value
        for name, formula in formulas.items()
        for leaf, value in known.items()
        if isinstance(formula, list) and tuple(formula) == leaf
    }


def sector_facts(kernel: Scheduled) -> Iterator[Fact]:
    """A fact for each line on which the first warp uses at most half of what it moves of a tensor."""
    tensors = _dense_tensors(kernel.contract)
    used: dict[tuple[int, bool], set[int]] = defaultdict(set)
    sectors: dict[tuple[Place, int, bool], set[int]] = defaultdict(set)
    for code, size, addresses, active in accesses(kernel.ptx, "global", 32, _arguments(kernel.contract)):
        if addresses is None or not (starts := addresses[active]).size:
            continue
        number, is_load = int(starts[0] >> _TENSOR_SHIFT), code.opcode.startswith(("ld", "cp"))
        if number in tensors:
            used[number, is_load].update((starts[:, None] + np.arange(size)).ravel().tolist())
            sectors[Place(*(code.place or kernel.start)[:2]), number, is_load].update((starts // SECTOR_BYTES).tolist())
    for (place, number, is_load), touched in sectors.items():
        moved_bytes, name = SECTOR_BYTES * len(touched), tensors[number]["name"]
        used_bytes = sum(byte // SECTOR_BYTES in touched for byte in used[number, is_load])
        if len(touched) >= FEWEST_SECTORS and 2 * used_bytes <= moved_bytes:
            verb = "reads" if is_load else "writes"
            waste = f"a warp uses {used_bytes} of the {moved_bytes} bytes in the {len(touched)} sectors that it {verb}"
            details = {"memory": name, "sectors": len(touched), "used_bytes": used_bytes}
            yield Fact(place, "sectors", f"`{name}`: not coalesced: {waste}", "declined", _CURE, details)
