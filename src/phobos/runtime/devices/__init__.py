"""Where a variant runs: `cpu`, `sim` and `cuda`.

device, chips                    which device a call runs on, and which chip it is compiled for
host, cuda                       the devices
marshal, tensor_map              a call's arguments, as the contract wants them
launcher, function, streams      the launch on a GPU
staging                          copies of host tensors for it
spills                           the assembler's warnings
"""
