"""How large a program may be. Each limit is far above real use, and turns a hang or a crash into a diagnostic.

docs/language.md lists them, and tests/test_limits.py passes each one.
"""

MAX_SOURCE_BYTES = 1 << 20
MAX_NESTING = 64  # of blocks, brackets or calls
MAX_BRANCHES = 128  # nested, and decided at run time
MAX_EXPANSION = 100_000  # nodes of the syntax tree, in all the calls of one kernel
MAX_UNROLL = 1024
MAX_COPIES = 4096  # of a statement, by all the unrolled loops around it
MAX_WRITTEN_OUT = 250_000  # nodes of the syntax tree, in all the iterations of one kernel's `for<const>` loops
MAX_UNROLLED = 200_000  # instructions that an unrolled loop gives LLVM
MAX_RUN = 1024
MAX_ASM_ARGUMENTS = 32
MAX_ASM_TEXT = 1 << 16  # characters
MAX_SORTED_TILES = 16  # that one `sort` moves
MAX_SORTED_KEYS = 512  # in a thread's part of a sorting network. LLVM takes many minutes over more.
MAX_JOINED_TILES = 64  # in one `concat`
MAX_ITEMS = 4096  # of a tuple that the source does not spell out, with those of the tuples in it
MAX_TILE_ELEMENTS = 1 << 22
MAX_THREAD_ELEMENTS = 2048  # of a tile that is held whole. Far fewer spill, and more would take minutes to compile.
MAX_FORMULA = 10_000  # operators in a size that the launcher computes, with every name written out
MAX_FORMULA_DEPTH = 500  # of those operators; a launcher and `json` follow them by recursion
MAX_SIZE_OPERATORS = 256  # in the size of a parameter's axis
MAX_RANK = 32
MAX_BATCH = 256  # matrices of a dot that are multiplied one after another
MAX_EXTENT = 2**46 - 1  # of any tensor's axis. Only a broadcast view could be longer. It keeps positions from wrapping.
MAX_PARAMETER_BYTES = 4096  # what every driver can pass to an entry
MAX_VARIANTS = 4096  # in a kernel's search space
MAX_CHAIN = 512  # operations that each need the one before, in a kernel whose gradient is derived
MAX_FACTORS = 4096  # in all terms of an integer of such a kernel, as a polynomial. Each square doubles them.
MAX_GRAPH_CALLS = 1 << 16
