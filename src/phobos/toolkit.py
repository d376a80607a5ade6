"""NVIDIA's assembler, disassembler and profiler, which are optional: what they say about PTX."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from phobos.diagnostics import Error
from phobos.frozen import frozen

PROVIDERS = {
    "ptxas": "`pip install nvidia-cuda-nvcc`",
    "nvdisasm": "`pip install nvidia-cuda-nvdisasm`",
    "ncu": "Nsight Compute, a part of the CUDA toolkit,",
}


class ToolError(Error):
    """A tool is missing, or has failed."""


@frozen
class Resources:
    """What one thread of an entry uses."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    losses: tuple[str, ...]  # what ptxas calls a potential loss of performance


@frozen
class Assembled:
    entries: dict[str, Resources]
    cubin: bytes


@functools.cache
def find(tool: str) -> str | None:
    """On the PATH, in a pip package, or where the CUDA toolkit usually is."""
    packaged = [str(path) for folder in sys.path for path in Path(folder).glob("nvidia/*/bin")]
    return shutil.which(tool) or shutil.which(tool, path=os.pathsep.join([*packaged, "/usr/local/cuda/bin"]))


def require(tool: str) -> str:
    path = find(tool)
    if path is None:
        raise ToolError(f"{tool} is not installed; {PROVIDERS[tool]} brings it")
    return path


def _run(tool: str, folder: str, *arguments: str) -> str:
    path = require(tool)
    try:
        done = subprocess.run([os.path.abspath(path), *arguments], cwd=folder, capture_output=True, errors="replace")
    except OSError as error:
        raise ToolError(f"cannot run {path}: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.splitlines()
        if tool == "ncu":  # the last line of a traceback, or else its own message, which goes to stdout
            said = said[-1:] or re.findall(r"==ERROR== (.*)", done.stdout)
        raise ToolError(f"{path} failed: {next(iter(said), f'status {done.returncode}')}")
    return done.stdout + done.stderr


def assemble(ptx: str, chip: str) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, "utf-8")
        log = _run("ptxas", folder, "-v", "-lineinfo", f"-arch={chip}", "kernel.ptx", "-o", "kernel.cubin")
        cubin = Path(folder, "kernel.cubin").read_bytes()
    entries = {}
    usage = r"properties for (\S+)\n.*? (\d+) bytes spill stores, (\d+) bytes spill loads\n.*?Used (\d+) registers"
    for name, stores, loads, registers in re.findall(usage, log):
        losses = re.findall(rf"Performance Loss: (.*?)(?: in the)? function '{re.escape(name)}'", log)
        entries[name] = Resources(int(registers), int(stores), int(loads), tuple(dict.fromkeys(losses)))
    return Assembled(entries, cubin)


def disassemble(cubin: bytes) -> str:
    """The SASS, with a comment wherever its source line changes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        return _run("nvdisasm", folder, "--print-code", "--print-line-info", "kernel.cubin")


def sample_warps(command: Sequence[str]) -> str:
    """Runs the command under `ncu`, and gives the source page of its launches: CSV with a row for each instruction."""
    with tempfile.TemporaryDirectory() as folder:
        report = os.path.join(folder, "launches.ncu-rep")
        _run("ncu", os.curdir, "--section", "SourceCounters", "--clock-control", "none", "--export", report, *command)
        return _run("ncu", folder, "--import", report, "--page", "source", "--print-source", "sass", "--csv")
