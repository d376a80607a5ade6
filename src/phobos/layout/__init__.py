"""Layouts: which thread holds which element of a tile, and where an element lies in shared memory.

These are values, and know nothing of the IR. The files, in reading order:

    registers        `Layout`: from (CTA, warp, lane, register) to an element
    algebra          composing, inverting, reshaping and slicing those
    blocked          the layouts that suit global memory, with `transposing` and `ordered` for two special cases
    mma              the layouts that MMAs dictate, and the tiling of a dot over warps
    shared           swizzled layouts in shared memory, and in `boxes` how TMA cuts them
    shuffles         a change of layout within each warp, and in `butterflies` several reductions at once
    tensor_memory    the layouts of `tcgen05`
    sorting          how a sort uses any layout
"""
