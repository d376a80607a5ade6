"""The software pipeliner: has one pass through a loop's body work on several of the author's iterations at once.

As written, an iteration loads, then multiplies, then does arithmetic, and each unit of the SM waits for the others.
So each op gets a *stage*: how many iterations ahead of the loop's counter (+) or behind it (-) the op works.
Here the load has stage +1, and the wait for the MMA has stage -1:

    as written       load 0   mma 0    wait 0   load 1   mma 1    wait 1   load 2   mma 2    wait 2

                     prologue          | steady loop       | epilogue
    stage +1         load 0   load 1   | load 2   load 3   |
    stage  0                  mma 0    | mma 1    mma 2    |
    stage -1                           | wait 0   wait 1   | wait 2

A planner chooses the stages and the order of the ops within the body, as a `Plan`. `expander.expand` writes the loop
out from that, and is the only code that knows of prologues, epilogues and values that pass between stages.

    What overlaps                 Ops that move                  Stage           Planned in
    a load into registers         the load and its position      +1              ahead.prefetch
    `cp.async` of an operand      the copy and its position      + buffers - 1   ahead.expand_async_copies
    MMAs in flight                the wait, and the releases     -1              behind.overlap
    intra-warpgroup overlap       the last dot of a chain        -1              behind.overlap

A load by TMA gets a *role* in place of a stage. A producer warp runs it, as far ahead as there are empty buffers, so
the loop keeps its shape. `operands` chooses the copy engine of each dot's operands, `streams` gives the producer other
loads too, and `lower.warp_specialization` splits the roles afterwards. A pipeline's buffers are also called its stages,
as in CUTLASS, since there is one for each iteration under way.

Two more give the engines what they would not take as it is written: `packed` the bytes from which an operand is
unpacked, and `batches` the slices of many short iterations at once. `pages` finds the picked slices that TMA can copy.

`obstacles` has every reason why a load cannot run ahead. `waits` places the waits for MMAs, and `ping_pong` has
warpgroups alternate at the tensor cores.

The planners run at different points of the lowering, since each needs or changes other facts: loads are moved before
tiles get layouts, MMAs once their registers can be counted, and `cp.async` once the number of buffers is known.
"""
