"""How large a program may be. Each limit is far above real use, and turns a hang or a crash into a diagnostic.

docs/language.md lists them, and tests/test_limits.py passes each one.
"""

MAX_SOURCE_BYTES = 1 << 20
MAX_NESTING = 64  # of blocks, brackets or calls
MAX_BRANCHES = 128  # nested, and decided at run time
MAX_EXPANSION = 100_000  # nodes of the syntax tree, in all the calls of one kernel
MAX_UNROLL = 1024
MAX_COPIES = 4096  # of a statement, by all the unrolled loops around it
MAX_UNROLLED = 200_000  # instructions that an unrolled loop gives LLVM
MAX_RUN = 1024
MAX_ASM_ARGUMENTS = 32
MAX_TILE_ELEMENTS = 1 << 22
MAX_THREAD_ELEMENTS = 2048  # of a tile that is held whole. Far fewer spill, and more would take minutes to compile.
MAX_FORMULA = 10_000  # operators in a size that the launcher computes, with every name written out
MAX_FORMULA_DEPTH = 500  # of those operators; a launcher and `json` follow them by recursion
MAX_RANK = 32
MAX_BATCH = 256  # matrices of a dot that are multiplied one after another
MAX_EXTENT = 2**46 - 1  # of any tensor's axis. Only a broadcast view could be longer. It keeps positions from wrapping.
MAX_PARAMETER_BYTES = 4096  # what every driver can pass to an entry
MAX_VARIANTS = 4096  # in a kernel's search space
