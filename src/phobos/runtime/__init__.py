"""Takes a call of a kernel to a device.

    out = scale(x, 2.0)
      |
    kernel.py, plan.py   Is this the layout of a call that the launch cache has seen? ------- yes ---+
      | no                                                                                           |
    launch/              takes the general path                                                      |
      |   matching.py      matches the arguments to the parameters, and allocates `out`              |
      |   gradients/       records a backward pass, if PyTorch wants one                             |
      |   arguments/       reads each array as an address, a shape and strides: a `Call`             |
      |   compile/         finds the call's specialization, and its PTX in memory, on disk or anew   |
      |   tune/            chooses the tuned constants: a kept result, or a search with timer.py     |
      |                  makes a bound launch, and puts it in the cache behind a guard               |
      |                                                                                              |
    devices/             packs the addresses and scalars, and launches  <----------------------------+
      |
    driver/              or the simulator, or NumPy

Say that `x` is 1000 `f32` on a GPU. It is contiguous and 16-byte aligned, its length is a multiple of 4, and it
overlaps nothing. Those facts are its *specialization*. With a value for each constant, they select a *variant*, which
is compiled once. The tuner chooses those values once for each power of two, here for all lengths from 513 to 1024.

The variant's contract has formulas for the grid and for each `.param`. The *bound launch* holds their values for this
*layout*, which is the exact shapes and strides. Only the addresses and the scalars are left open.

So later calls cost as little as they differ:

    another x of 1000      a guard recognizes the layout, and its bound launch runs      microseconds
    an x of 996            the same variant in a new bound launch, by that precedent     a tenth of a millisecond
    an x of 997, or 2000   another variant, or another search                            up to seconds, once

Inside `with phobos.Graph()`, a call takes the general path as far as its bound launch. `graphs/` replays those.

`import phobos` imports none of this, and a launch from the disk cache imports none of the compiler.
"""
