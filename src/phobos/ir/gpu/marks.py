"""What the lowering records on ops that have no attribute of their own for it."""

from __future__ import annotations

from xdsl.dialects import func, scf

from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu import pipelines
from phobos.ir.gpu.attributes import Buffer, Exchange, SliceAccess, Staging
from phobos.ir.gpu.entry import Entry
from phobos.ir.gpu.quantized import LineAccess, QuantizedStage, Streaming
from phobos.ir.gpu.tensor_memory import MmaCommitOp
from phobos.ir.marks import Flag, Mark
from phobos.ir.syntax import Op
from phobos.ir.tile import ops, quantized, threads
from phobos.layout.mma import Tiling
from phobos.layout.registers import Layout

ENTRY = Mark("pgpu.entry", Entry, on=func.FuncOp)

# Shared memory, and how an op uses its own.
BUFFER = Mark("pgpu.buffer", Buffer, on=Op)
EXCHANGE = Mark("pgpu.exchange", Exchange, on=gpu.ConvertLayoutOp)
STAGING = Mark("pgpu.staging", Staging, on=ops.StoreOp)
QUANTIZED_STAGE = Mark("pgpu.stage", QuantizedStage, on=quantized.ScaledDotOp)
STREAMING = Mark("pgpu.streaming", Streaming, on=quantized.ScaledDotOp)

# What has been proved. Code is right without these, but slower.
ACCESS = Mark("pgpu.access", SliceAccess, on=ops.SliceOp)
LINE_ACCESS = Mark("pgpu.line_access", LineAccess, on=quantized.LinesOp)
RUN_WIDTH = Mark("pgpu.run_width", int, on=threads.GetRunOp | threads.SetRunOp)  # elements in one access
READ_ONLY = Flag("pgpu.read_only", on=ops.LoadOp | ops.GetOp | ops.GatherOp | threads.GetRunOp)  # nothing writes it
NO_WRAP = Flag("pgpu.no_wrap", on=scf.ForOp | ops.ElementwiseOp)  # stepping this counter, or subtracting these
STAGE_HELD = Flag("pgpu.stage_held", on=gpu.LocalLoadOp)  # to the end of the block, so it may be read again
UNROLLED_NO_WRAP = Flag("pgpu.unrolled_no_wrap", on=scf.ForOp)  # stepping it by all the unrolled copies at once
ALIKE_RUN = Mark("pgpu.alike_run", int, on=ops.ElementwiseOp)  # so many neighbours in a row have one result
ONE_BY_ONE = Flag("pgpu.one_by_one", on=ops.LoadOp)  # it has so many masks that it first tests the whole slice
SHARED_DIVISOR = Flag("pgpu.shared_divisor", on=ops.ElementwiseOp)  # this `div` or `rem` takes one reciprocal
WHOLE_DIVIDEND = Flag("pgpu.whole_dividend", on=ops.ElementwiseOp)  # and it divides integers of at most 64 bits

# Hints to the caches.
EVICT_FIRST = Flag("pgpu.evict_first", on=ops.LoadOp | ops.StoreOp)  # the kernel will not come back to these lines

# Plans. Each is an op, a type or an attribute of its own in the end, and the finished gpu IR has none of them.
TILING = Mark("pgpu.tiling", Tiling, on=ops.DotOp)
PROMOTE = Flag("pgpu.promote", on=ops.DotOp)
IN_FLIGHT = Flag("pgpu.in_flight", on=ops.DotOp)  # a `pgpu.mma_wait` stands before the first use of its result
RESULT_LAYOUT = Mark("pgpu.result_layout", Layout, on=gpu.DecodeOp | quantized.ScaledDotOp)
UNJOINED = Flag("pgpu.unjoined", on=ops.ReduceOp)  # it becomes a `pgpu.thread_reduce`
MERGED = Flag("pgpu.merged", on=gpu.JoinOp)  # by the optional step `merging`
PEELED = Flag("pgpu.peeled", on=scf.ForOp)  # its first iteration stands before it, so it starts at the second
UNPACKED = Flag("pgpu.unpacked", on=ops.DotOp)  # what an operand is unpacked from travels in a pipeline
ADVANCES = Flag("pgpu.advances", on=ops.StoreOp)  # it leaves by TMA, for a new place in each iteration
READ_BY_THREADS = Flag("pgpu.read_by_threads", on=pipelines.ConsumerReleaseOp)  # and not by `wgmma` alone
ACCUMULATOR = Mark("pgpu.accumulator", int, on=ops.DotOp)  # which of the pipelines in tensor memory it adds to
UNCHAINED = Flag("pgpu.unchained", on=ops.DotOp)  # its accumulator is in registers before it and after it
ISSUED_AHEAD = Flag("pgpu.issued_ahead", on=ops.DotOp | MmaCommitOp)  # with all before it, by one iteration
CTAS_AHEAD = Mark(
    "pgpu.ctas_ahead", int, on=ops.LoadOp | ops.GetOp
)  # a `pgpu.prefetch` is made for the CTA so many later
PLANS = (
    CTAS_AHEAD,
    ACCUMULATOR,
    UNCHAINED,
    ISSUED_AHEAD,
    TILING,
    PROMOTE,
    IN_FLIGHT,
    RESULT_LAYOUT,
    UNJOINED,
    MERGED,
    PEELED,
    UNPACKED,
    ADVANCES,
    READ_BY_THREADS,
)
