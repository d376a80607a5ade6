"""Passes from tile IR to gpu IR. They decide where each tile lives, and when it moves. `compiler.py` has their order.

To follow a GEMM, read these. Each of the first six leaves a plan, as types and marks, and the others write it out.

    mma                    each dot's instruction and tiling, and where its operands lie
    pipeliner/             loads that run ahead, and MMAs that stay in flight
    tile_scheduler         the order of the CTAs, persistence and multicast
    layouts                layout inference, with `layout_graph` and `anchors`
    scratch, allocation    the shared memory that each op needs, and its place
    barriers               the barriers between its accesses
    proofs, legalize       masks and widths as marks, and the planned ops as ops
    warp_specialization    the producer and the consumers, with `role_slices`
    finish, chosen         the function's entry, and the schedule that it has got

The rest, by subject:

    quantized operands     quantized, dequant, thin_products, runs
    other dots             left_operands, promoted, tensor_memory/, stream_k
    tiles in registers     sums, merged_reductions, rematerialization, gather_indices, takes, threads, thread_work
    loads and caches       early_loads, later_ctas, later_threads, splices, eviction
    waits for other work   dependent_launch, grid_barriers, hoisting
    integers               narrow_scalars
    remarks                costs
"""
