"""Scheduled tile IR to LLVM IR to PTX. Each family of ops has a file, which registers itself with `emitter.emits`."""

from phobos.codegen import accesses, atomics, control, debug, dots, elementwise, reductions, streamed, threads  # noqa: F401
from phobos.codegen.entry import emit_entry
from phobos.codegen.module import Module, to_ptx

__all__ = ["Module", "emit_entry", "to_ptx"]
