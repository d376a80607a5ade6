"""What can be known about a kernel without changing it. The files, in reading order:

    job          one kernel on its way through the passes, and the remarks that they leave
    bounds       each integer's affine form, divisor and range
    access       from those, the masks that a slice needs and the width of its vectors
    regions      what may run before and after an op
    effects      from that, which loads may run ahead
    precision    where a float's last bits matter. `magnitudes` knows signs and sizes.
    resources    the registers and the shared memory that a kernel may take
    pressure     the registers that its tiles do take. `buffers` does the same for shared memory.
    grid         the grid that follows from the tensors, and in `outputs` the tensors that it covers

The others each serve one or two passes: `reductions`, `followers` and `workload` split-K, `demand` vectors of offsets,
`partitions` clusters, `chains` tensor memory, `steps` slices with a step, `constants` permutations, `row_passes` held
rows, `id_runs` picks, and `iterations` the order of a loop's accesses.
"""
