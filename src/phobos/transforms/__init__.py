"""Passes from tile IR to tile IR. They bring programs that mean the same to one form. `compiler.py` has their order.

Read `canonicalize` and `cleanup` first, since most others end by calling them. The rest, by subject:

    loops          loops, trip_counts, unrolling, flattening, versions, redundancies, carried_slices, rolling
    shapes         concats, promotion, offsets, steps, permutations, joins, halos, selections
    dots           legalize_dots, batches, narrow_operands, shared_operands, swap, factors, partial_sums,
                   load_masks, scaled_dots, scaled_loops
    rounding       contraction, division, roots, scores, masks
    integers       narrowing, narrow_shuffles
    large tiles    strip_mining, spreading, cluster_steps, held_rows
    prepasses      hoist_to_prepass, prepasses, split_reduction, merges, row_strips
    the launch     thread_count, coarsening, workspaces, assumptions
"""
