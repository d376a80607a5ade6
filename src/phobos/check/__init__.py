"""Checks a kernel's names, types, shapes and uniformity, inlines its calls, and builds its tile IR.

It does all of that in one walk over the syntax tree. To follow the walk, read these:

    kernels, context                   one kernel from start to end, and the state of that walk
    values                             what a name or an expression stands for
    statements, control, expressions   the walk itself, with `functions` for calls
    places, views                      subscripts and slices
    arithmetic, tiles                  operators, and the ops that a tile's expression becomes
    calls, builtins, methods           how a built-in is declared, and the declarations
    uniformity                         which scalars differ among threads, once the body is built

The rest, by subject:

    built-ins on tiles     elementwise, dots, folds, combiners, axes, sorting, shapes, rearranging, whole_tiles,
                           composites, packing, quantized
    built-ins of threads   collectives, runs, generated, synchronization, assembly, debugging
    other syntax           conditionals, static_loops, tuples, steps, picks
    integers and sizes     constants, forms, positions, widths, index_width, signatures, requirements
    how a name is held     promotion, maxima, idle_conversions
    persistent kernels     persistent, ownership, workspaces, dataflow
    for tools              recovery, survey, writes
"""

from phobos.check.context import NeedsExtent
from phobos.check.index_width import module_index_bits
from phobos.check.kernels import check_kernel, standard_library

__all__ = ["NeedsExtent", "check_kernel", "module_index_bits", "standard_library"]
