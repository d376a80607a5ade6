"""Translates a module of the gpu IR: to PTX, and to a launch contract for each kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from phobos.codegen.entry import emit_entry, launched_threads
from phobos.codegen.module import MOST_INTEGER_STEPS, Module, to_ptx
from phobos.codegen.tile_scheduler import launch_grid
from phobos.contract import Argument, Contract, Parameter, least_version
from phobos.diagnostics import Remark
from phobos.frozen import frozen
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu.launches import DependencyWaitOp
from phobos.ir.gpu.modules import functions_of, target_of
from phobos.ir.kernel import span_of
from phobos.ir.types import MemoryType, dtype_of


@frozen
class Translation:
    ptx: str
    contracts: list[Contract]  # one for each function that is no prepass
    remarks: dict[str, Remark]  # by function


def translate(gpu_module: ModuleOp, show: Callable[[str, str], None] | None = None) -> Translation:
    """`show(phase, text)` sees the LLVM IR."""
    functions, target = functions_of(gpu_module), target_of(gpu_module)
    first = span_of(next(iter(functions.values())))
    assert first
    module = Module(first)
    arguments = {name: emit_entry(module, function, target) for name, function in functions.items()}

    def contract_of(name: str) -> Contract:
        contract = _contract(functions[name], arguments[name], target.name)
        contract["prepare"] = [contract_of(prepass) for prepass in marks.ENTRY.of(functions[name]).prepasses]
        return contract

    prepasses = {name for function in functions.values() for name in marks.ENTRY.of(function).prepasses}
    contracts = [contract_of(name) for name in functions if name not in prepasses]
    long = {name: steps for name, steps in module.integer_steps.items() if steps > MOST_INTEGER_STEPS}
    remarks = {name: _length_remark(functions[name], steps) for name, steps in long.items()}
    return Translation(to_ptx(module, target, show), contracts, remarks)


def _length_remark(function: FuncOp, steps: int) -> Remark:
    message = f"`{function.sym_name.data}` has {steps:,} steps of integer arithmetic, and past {MOST_INTEGER_STEPS:,} "
    message += "LLVM leaves out its strength reduction, which would be slow to compile"
    return Remark(span_of(function), "length", message, "write repeated steps as a loop, or unroll less", "note")


def _parameters(function: FuncOp) -> list[Parameter]:
    """The parameters that a caller passes. The workspaces come after them."""
    entry, parameters = marks.ENTRY.of(function), list[Parameter]()
    for name, value in zip(entry.names[: len(entry.names) - len(entry.workspaces)], function.args, strict=False):
        parameter: Parameter = {"name": name, "kind": "scalar", "dtype": dtype_of(value).name}
        if isinstance(value.type, MemoryType):
            parameter["kind"], parameter["shape"] = "tensor", list(value.type.data.shape)
            parameter["read"], parameter["written"] = name in entry.reads, name in entry.writes
        parameters.append(parameter)
    return parameters


def _contract(function: FuncOp, arguments: list[Argument], chip: str) -> Contract:
    entry, parameters = marks.ENTRY.of(function), _parameters(function)
    names = [parameter["name"] for parameter in parameters]
    contract: Contract = {
        "version": 1,
        "entry": function.sym_name.data,
        "chip": chip,
        "index_bits": entry.index_bits,
        "threads": launched_threads(function),
        "static_shared_bytes": 0 if entry.dynamic_shared else entry.shared_bytes,
        "dynamic_shared_bytes": entry.shared_bytes if entry.dynamic_shared else 0,
        "parameters": parameters,
        "arguments": arguments,
        "assumptions": {
            "tensors": {name: asdict(facts) for name, facts in entry.tensors.items() if name in names},
            "overlaps": sorted(map(list, entry.overlaps)),
            "aligned": dict(entry.aligned),
            "sizes": list(entry.requirements),
        },
        "constants": dict(entry.constants),
        "grid": None if entry.grid is None else list(entry.grid),
        "launch_grid": launch_grid(entry),
        "co_resident": entry.co_resident,
        "cluster": entry.cluster,
        "scratch": list(entry.workspaces),
        "prepare": [],
        "optional": list(entry.optional),
    }
    if find(function, DependencyWaitOp):
        contract["programmatic"] = True
    if entry.absent:
        contract["absent"] = list(entry.absent)
    contract["version"] = 2 if entry.folded_axes else least_version(contract)
    return contract
