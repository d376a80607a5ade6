"""`phobos emit`: a program as verified MLIR, at the `tile` or the `gpu` stage."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from phobos import environment
from phobos.tools.common import UsageError, add_decline_option, add_source_options, spare_sources, write_whole

MATMUL = """\
@autotune(TILE_M in [64], TILE_N in [64], TILE_K in [16])
kernel matmul(A: tensor<f32>[M, K], B: tensor<f32>[K, N], C: tensor<f32>[M, N]) {
  let m = ctx.block.x * TILE_M
  let n = ctx.block.y * TILE_N
  var total: tile<f32>[TILE_M, TILE_N] = 0.0
  for k in range(0, K, TILE_K) {
    total += dot(A[m :+ TILE_M, k :+ TILE_K], B[k :+ TILE_K, n :+ TILE_N])
  }
  C[m :+ TILE_M, n :+ TILE_N] = total
}
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="?", help="a .ph or .py file (default: a built-in matmul)")
    stages = "`tile` says what is computed, and `gpu` how (default: gpu if a chip is named, and else tile)"
    parser.add_argument("--stage", choices=("tile", "gpu"), help=stages)
    layouts = "at the gpu stage, assume nothing about the tensors' strides, alignment or overlap"
    parser.add_argument("--any-layout", action="store_true", help=layouts)
    parser.add_argument("-o", "--output", metavar="OUT.mlir", help="write it here (default: to standard output)")
    generic = "print the form that `mlir-opt --allow-unregistered-dialect` reads"
    parser.add_argument("--generic", action="store_true", help=generic)
    add_decline_option(parser)
    add_source_options(parser)


def run(options: argparse.Namespace) -> int:
    from phobos.compiler import lower_kernels
    from phobos.ir.gpu.verify import verify_module
    from phobos.ir.text import module_text, tile_text
    from phobos.runtime.compile.assumed import ahead_of_time
    from phobos.runtime.module import parse
    from phobos.tools.checking import check_all, load_reporting_all, report_remarks, target_of

    target = target_of(options)
    module = parse(MATMUL, "matmul.ph") if options.file is None else load_reporting_all(options.file, options)
    kernels = check_all(module, options.file or "the built-in matmul", options)
    if kernels is None or not report_remarks([remark for kernel in kernels for remark in kernel.remarks], options):
        return 1
    is_named = options.chip or environment.names_chip()
    if (options.stage or ("gpu" if is_named else "tile")) == "tile":
        if options.decline:
            raise UsageError("--decline is for the gpu stage; name a chip, or pass `--stage gpu`")
        text = tile_text(kernels, target.name, options.generic)
    else:
        jobs = [(k, ahead_of_time(k.parameters, target, options.any_layout, options.decline)) for k in kernels]
        gpu_module, _ = lower_kernels(jobs, target)
        verify_module(gpu_module)
        text = module_text(gpu_module, options.generic, places=True)
    if options.output in (None, "-"):
        sys.stdout.write(text)
    else:
        spare_sources(Path(options.output), options)
        write_whole({Path(options.output): text.encode()})
    return 0
