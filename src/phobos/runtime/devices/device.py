"""Chooses the device on which a call runs."""

from __future__ import annotations

import functools
from typing import Any

from phobos import environment
from phobos.diagnostics import LaunchError
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.host import Cpu, Sim
from phobos.target import Target, find_target

# Each gives the `grid` of a variant's launch on a call, and for that grid its `split` form and a `launcher`.
Device = Cpu | Sim | Cuda


@functools.cache
def parse_device(name: str) -> tuple[str, int | None, Target | None]:
    """The kind, the GPU's ordinal and the chip."""
    kind, *parts = name.strip().lower().split(":")
    ordinal = int(parts.pop(0)) if kind == "cuda" and parts and parts[0].isdecimal() and len(parts[0]) < 6 else None
    most_chips = 0 if kind == "cpu" else 1
    if kind not in ("cpu", "sim", "cuda") or len(parts) > most_chips:
        raise LaunchError(f"unknown device `{name}`; the devices are cpu, sim:CHIP, cuda, cuda:N and cuda:CHIP")
    try:
        return kind, ordinal, find_target(parts[0]) if parts else None
    except ValueError as error:
        raise LaunchError(f"in the device `{name}`: {error}") from None


def default_device() -> str | None:
    """What PHOBOS_DEVICE names."""
    if name := environment.device():
        try:
            parse_device(name)
        except LaunchError as error:
            raise _UnknownDefault(f"PHOBOS_DEVICE: {error}") from None
    return name


class _UnknownDefault(LaunchError, environment.SettingError):
    pass


def choose_device(name: Any, holder: int | None) -> Device:
    """Where a call runs, given its `device=` and the GPU that holds its tensors."""
    kind, ordinal, target = parse_device(str(name if name is not None else default_device() or "cpu"))
    if holder is not None:
        if name is not None and (kind != "cuda" or ordinal not in (None, holder)):
            raise LaunchError(f"the tensors are on cuda:{holder}, so they cannot run on `{name}`")
        return Cuda.open(holder, target if kind == "cuda" else None)
    if kind == "cuda":
        return Cuda.open(ordinal or 0, target)
    return Cpu() if kind == "cpu" else Sim(target or find_target(environment.chip()))
