"""gpu IR to LLVM IR to PTX. Each family of ops has a file, which registers itself with `emitter.emits`.

Read these first:

    translation, entry, abi   a module, one function of it, and its parameters
    emitter                   the state of one function, and what each SSA value stands for
    llvm, assembly, ptx       LLVM IR as text, and inline PTX within it
    module, back_end          from that text to PTX, which `ptxas_faults` then patches up

The ops, by subject:

    control flow     control, counters, roles, tile_scheduler, stream_k, launches
    arithmetic       elementwise, numbers, elementary/, quotients, halves, fp8, to_integers, positions, votes, inline
    bits to floats   words, widening, whole_numbers, provenance
    global memory    memories, accesses, staging, updates, atomics
    shared memory    shared, matrices, pipelines, tma, cp_async, clusters
    dots             mma_atoms, wgmma, mma, tcgen05, dmma, fma
    quantized        decoding, weights, dequant; for a scaled dot: lines, streamed, staged
    across threads   shuffles, flips, reductions, scans, threads
    sorting          sorting, sort_keys, teams, networks, selection
    debugging        debug
"""

from phobos.codegen import (  # noqa: F401
    accesses,
    atomics,
    clusters,
    control,
    cp_async,
    debug,
    dequant,
    elementwise,
    flips,
    launches,
    mma_atoms,
    pipelines,
    reductions,
    roles,
    scans,
    sorting,
    streamed,
    tcgen05,
    threads,
)
from phobos.codegen.emitter import Untranslatable
from phobos.codegen.translation import Translation, translate

__all__ = ["Translation", "Untranslatable", "translate"]
