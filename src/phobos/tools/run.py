"""`phobos run`: one launch, on random or given inputs."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import phobos
from phobos.diagnostics import CompileError, Error, LaunchError, PerformanceWarning
from phobos.runtime.tune.comparing import compare, is_float, tolerance_of
from phobos.tools.common import UsageError, write_whole

if TYPE_CHECKING:
    from phobos.runtime.kernel import Kernel
    from phobos.runtime.module import Module
    from phobos.runtime.plan import Plan
    from phobos.tools.inputs import Inputs


def grid_argument(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", " ").replace("x", " ").split()
    if not 1 <= len(sizes) <= 6 or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected one to six sizes, as in 8,4, but got `{text}`")
    return tuple(map(int, sizes))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .ph file, or a .py file that defines kernels")
    values = "a number for an extent, a scalar or a tuned name, or a .npy file or None for a tensor"
    parser.add_argument("values", metavar="NAME=VALUE", nargs="*", default=[], help=values)
    parser.add_argument("--kernel", metavar="NAME", help="which kernel, if the file has several")
    devices = "cpu, sim:CHIP, cuda, cuda:N or cuda:CHIP (default: PHOBOS_DEVICE, else the GPU if there is one)"
    parser.add_argument("--device", help=devices)
    parser.add_argument("--grid", type=grid_argument, metavar="X[,Y..]", help="the grid, if it cannot be inferred")
    parser.add_argument("--check", action="store_true", help="compare the outputs with those of the cpu device")
    timed = "time it, count its operations and bytes, and say which of the GPU's limits bounds it"
    parser.add_argument("--time", action="store_true", help=timed)
    parser.add_argument("-Werror", dest="werror", action="store_true", help="treat warnings as errors")
    parser.add_argument("--out", metavar="DIR", type=Path, help="save each output as DIR/NAME.npy")
    parser.add_argument("--seed", type=int, default=0, help="for the random inputs (default: 0)")


def run(options: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        if options.werror:
            warnings.simplefilter("error", PerformanceWarning)
        try:
            return _run(options)
        except PerformanceWarning as warning:
            raise Error(str(warning).replace(": warning: ", ": error: ", 1)) from None


def _run(options: argparse.Namespace) -> int:
    from phobos.runtime.devices.device import default_device, parse_device
    from phobos.runtime.plan import job_of
    from phobos.tools.inputs import make_inputs

    if options.seed < 0:
        raise UsageError("--seed cannot be negative")
    device = options.device or default_device() or ("cuda" if phobos.gpu_count() else "cpu")
    try:
        parse_device(device)
    except LaunchError as error:
        raise UsageError(str(error)) from None
    kernel = pick_kernel(phobos.load(options.file), options.kernel, options.file)
    inputs = make_inputs(kernel, options.values, options.seed)
    arguments = inputs.arguments
    plan = prepare(kernel, inputs, options.grid, device)
    outputs = [parameter["name"] for parameter in plan.parameters if parameter.get("written")]
    for parameter in plan.parameters:
        if parameter.get("written") and not parameter["read"] and parameter["name"] not in inputs.given:
            arguments[parameter["name"]][...] = 0
    expected = {name: value.copy() if name in outputs and options.check else value for name, value in arguments.items()}

    scalars = {name: value for name, value in arguments.items() if not isinstance(value, np.ndarray)}
    settings = " ".join(f"{name}={value}" for name, value in {**inputs.extents, **scalars, **plan.pins}.items())
    print(f"{kernel.name} on {plan.device}{' with ' * bool(settings)}{settings}", file=sys.stderr)
    timing = []
    if options.time:
        from phobos.peak.roofline import place
        from phobos.tools.timed import describe

        timing = [*_costs(plan), *describe(place(plan, list(arguments.values())))]
    plan(*arguments.values())
    for line in [*(f"{name}: {_summary(arguments[name])}" for name in outputs), *timing]:
        print(line)
    if options.out:
        _save(options.out, {name: arguments[name] for name in outputs})
    if not options.check:
        return 0
    if plan.device == "cpu":
        print("note: cpu is the reference; `--device sim:sm_80` checks compiled code without a GPU", file=sys.stderr)
    kernel[options.grid](*expected.values(), pins={**inputs.pins, **plan.pins}, device="cpu")
    held = [value.dtype for value in arguments.values() if isinstance(value, np.ndarray)]
    tolerance = tolerance_of(job_of(plan), held)
    verdicts = {name: compare(arguments[name], expected[name], tolerance) for name in outputs}
    for name, (same, detail) in verdicts.items():
        print(f"{name}: {'matches' if same else 'DIFFERS from'} cpu ({detail})")
    return 0 if all(same for same, _ in verdicts.values()) else 1


def _costs(plan: Plan) -> list[str]:
    from phobos.explain import Terminal
    from phobos.runtime.plan import report_on_plan

    return list(Terminal().costs(report_on_plan(plan))) if plan.ptx else []


def prepare(kernel: Kernel, inputs: Inputs, grid: tuple[int, ...] | None, device: str) -> Plan:
    from phobos.runtime.compile.variants import NeedsGrid

    try:
        return kernel.prepare(*inputs.arguments.values(), grid=grid, pins=inputs.pins, device=device)
    except NeedsGrid as error:
        raise LaunchError(str(error).partition("\n")[0] + "\nhelp: give one, as in `--grid 8,4`") from None


def pick_kernel(module: Module, name: str | None, path: str) -> Kernel:
    names = list(module)
    if not names:
        raise CompileError(None, f"{path} has no kernel")
    if name is None and len(names) > 1:
        raise UsageError(f"{path} has several kernels; choose with --kernel: {', '.join(names)}")
    try:
        return module[names[0] if name is None else name]
    except LookupError as error:
        raise UsageError(str(error)) from None


def _summary(array: np.ndarray) -> str:
    text = f"{array.dtype}{list(array.shape)}"
    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    if finite.size:
        text += f" min {finite.min():.6g} max {finite.max():.6g} mean {finite.mean():.6g}"
    if finite.size < values.size:
        text += f" ({values.size - finite.size} not finite)"
    first = [f"{float(value):.6g}" if is_float(array) else str(value) for value in array.flat[:6]]
    return f"{text}\n  [{', '.join(first + ['...'] * (array.size > 6))}]"


def _save(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    files = {}
    for name, array in arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array.astype(np.float32) if array.dtype.isbuiltin == 2 else array)  # .npy has no bf16 or fp8
        files[folder / f"{name}.npy"] = buffer.getvalue()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
    write_whole(files)
