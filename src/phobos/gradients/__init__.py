"""Derives a kernel's backward kernels, as source. docs/gradients.md has the rules.

Start with `derivation`, which lists the steps. The files, in the order of those:

    the graph          nodes, build, shapes, rewriting
    proofs about it    integers, ranges, masks, overlaps, equal_sizes
    from tile IR       tracing, lifting, lifted, accesses, picked_tiles, breaks, columns, library
    one loss           grids, coordinates, losses, carries, habits
    softmax            shifts, shifted_sums, hidden_rows
    reverse mode       reverse, rules, scans
    who computes what  tilings, retiling, owners, partial_sums, sharing, scheduling, temporaries, saving
    back to source     orientation, sizes, source, statements, spelling, plan
"""
