"""What people write from habit in Python, Triton or CUDA, and the help that each gets in a `.ph` file."""

CONTINUED_LINE = "to continue a line, end it with the operator"
DECLARATION = "declare a name with `let x = ..`, or with `var x = ..` if it changes"
DEFINITION = "a kernel is `kernel name(X: tensor<f32>[N]) { .. }`; for one spelled in Python, import `phobos.lang`"
FUNCTION_VALUE = "a function that gives a value is one expression: `fn f(x) = x * x`"

# Characters and pairs of them that are no token.
SYMBOLS = {
    "#": "a comment starts with `//`",
    "/*": "a comment starts with `//` and ends with its line",
    "**": "write `a * a`, or `pow(a, b)` for a positive `a`",
    "++": "write `x += 1`",
    "?": "write `where(condition, a, b)`",
    "\\": "a line continues by itself inside `()` or `[]`, or after an operator",
    "\u00d7": "write `*`",
    "\u2264": "write `<=`",
    "\u2265": "write `>=`",
    "\u2260": "write `!=`",
    **dict.fromkeys("'\u2018\u2019\u201c\u201d\u201e", 'write plain double quotes, `"`'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "write a plain minus sign, `-`"),
}

# Element types, by their other names.
TYPES = {
    **{"float": "f32", "float32": "f32", "fp32": "f32", "double": "f64", "float64": "f64"},
    **{"half": "f16", "float16": "f16", "fp16": "f16", "bfloat16": "bf16"},
    **{"fp8": "f8e4m3", "e4m3": "f8e4m3", "float8_e4m3fn": "f8e4m3", "e5m2": "f8e5m2", "float8_e5m2": "f8e5m2"},
    **{"int": "i32", "int32": "i32", "int64": "i64", "int8": "i8", "uint8": "u8", "index": "i32"},
    **{"short": "i16", "int16": "i16", "e8m0": "f8e8m0", "float8_e8m0fnu": "f8e8m0"},
}

# The first word of a statement that does not parse.
STATEMENTS = {
    **dict.fromkeys(("int", "float", "double", "auto", "const", "f32", "i32"), DECLARATION),
    "__shared__": "declare a tile, as in `var s: tile<f32>[32, 32]`; the compiler puts it in shared memory",
    "elif": "write `else if`",
    "assert": "write `assert(condition)`",
}

PACKED_TYPES = dict.fromkeys(
    ("u1", "u2", "u4", "i2", "i4", "f4e2m1", "int4", "uint4", "fp4", "e2m1"),
    "fewer than 8 bits are stored in integers: read them as in `unpack(t, u4)`, and write them by `pack(t, u4, u8)`",
)

# Names and functions that nothing defines, with or without a module in front.
NAMES = {
    **{theirs: f"write `{ours}(x)`" for theirs, ours in TYPES.items()},
    **PACKED_TYPES,
    **{"True": "write `true`", "False": "write `false`", "INFINITY": "write `inf`", "warpSize": "write `ctx.lanes`"},
    **{"fmaxf": "write `max(a, b)`", "fminf": "write `min(a, b)`"},
    **dict.fromkeys(("cat", "concatenate"), "write `concat<axis 0>(x, y)`"),
    **dict.fromkeys(("atomicMax", "atomic_max"), "write `fetch_max(t, i, v)`"),
    **{f"__shfl_{mode}_sync": f"write `shfl<{mode} n>(v)`" for mode in ("xor", "up", "down")},
    "__shfl_sync": "write `shfl<from lane>(v)`",
    "None": "`reshape` adds an axis",
    "pass": "a block may be empty",
    "outer": "multiply a column by a row, as in `transpose(a) * b`",
    "len": "write `extent(x, 0)`",
    "associative_scan": "write `scan<axis 0>(t, .., f)`",
    "program_id": "this CTA's position is `ctx.block.x`, `.y` or `.z`",
    "num_programs": "the grid's size is `ctx.blocks.x`, `.y` or `.z`",
    "load": "read a slice, as in `X[at :+ TILE]`; it is masked for you",
    "__syncthreads": "write `barrier()`, which only per-thread code needs",
    "atomicAdd": "write `fetch_add(t, i, v)` for each thread, or `atomic_add(T[slice], e)` for a tile",
    "printf": 'write `print("label", x)`',
}

# In Python: what follows `x.` without brackets, and the built-ins that are also methods when they are given an axis.
ATTRIBUTES = ("T", "mT", "shape", "dtype", "ndim")
ALONG_AXIS = ("sum", "max", "min", "argmax", "any", "all", "cumsum", "softmax", "log_softmax")

# PyTorch's methods and attributes that tiles lack. Most are also its functions.
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "mm": "@", "bmm": "@"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"logical_and": "&", "logical_or": "|", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
METHODS = {
    **{name: f"write `a {sign} b`" for name, sign in _OPERATORS.items()},
    **dict.fromkeys(("values", "indices"), "`max` gives the values themselves, and `argmax` their positions"),
    **dict.fromkeys(("expand", "expand_as"), "an axis of size 1 broadcasts by itself, and `None` adds one"),
    **dict.fromkeys(("copy_", "fill_", "zero_"), "assign a slice, as in `Y[at : at + TILE] = y`"),
    **dict.fromkeys(("scatter_add_", "index_add_"), "write `ph.atomic_add(Y[ph.pick(ids), :], x)`"),
    **dict.fromkeys(("device", "cuda", "cpu", "stride", "data_ptr"), "the launcher deals with devices and strides"),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full"), "write `ph.full(shape, value, x.dtype)`"),
    "topk": "`ph.topk(values, indices, t)` writes each row's largest in order",
    "index_select": "select positions with `X[ph.pick(ids), :]` or `ph.take(x, ids, axis=1)`",
    "repeat": "write `ph.cat([x, x], dim=..)`; an axis of size 1 broadcasts by itself",
    "repeat_interleave": "for `n` of each column, write `ph.take(x, ph.arange(x.shape[-1] * n) // n, axis=-1)`",
    "roll": "for the columns, write `ph.cat([x[:, size - shift :], x[:, : size - shift]], dim=1)`",
    "dot": "write `(a * b).sum(axis=-1)` for vectors, and `a @ b` for matrices",
    "outer": "write `a[:, None] * b[None, :]`",
    "astype": "write `x.to(y.dtype)`",
    "neg": "write `-x`",
    "logical_not": "write `~x`",
    "dim": "write `x.ndim`",
    "detach": "write `ph.stop_gradient(x)`",
    "nan_to_num": "write `ph.where(x.isnan(), 0, x).clamp(lowest, highest)`",
    "item": "one element, such as `x[0, 0]` or `x.sum()`, is already a scalar",
}
# Functions of Python and of PyTorch that a kernel cannot run.
FUNCTIONS = {
    **dict.fromkeys(("finfo", "iinfo"), "read the limit outside the kernel, as in `LOWEST = torch.finfo(dtype).min`"),
    "slice": "write the bounds in each subscript, as in `X[at : at + TILE]`",
    "normalize": "write `x / x.norm(dim=-1, keepdim=True).clamp(min=1e-12)`",
    "linear": "write `x @ w.T + bias`",
    "one_hot": "write `(ids[:, None] == ph.arange(classes)).float()`",
    "tensor": "write the number itself, or `ph.full(shape, value, dtype)`",
}
# For PyTorch's options of a function that has none here.
WITHOUT_OPTIONS = {"gelu": "`approximate='tanh'` is `ph.gelu_tanh(x)`"}
# For the library's functions that are not PyTorch's of the same name.
NAMESAKES = {"matmul": "the product of two tiles is `dot(a, b)`, or in Python `a @ b`"}

_CUDA = {"blockIdx": "ctx.block.x", "gridDim": "ctx.blocks.x", "threadIdx": "ctx.thread", "blockDim": "ctx.threads"}
_MODULES = ("tl", "triton", "torch", "np", "math", "ph")


def field_help(owner: str, field: str) -> str | None:
    """For `owner.field`, where only `ctx` has fields."""
    if owner in _CUDA:
        return f"write `{_CUDA[owner].replace('.x', '.' + field) if field in ('y', 'z') else _CUDA[owner]}`"
    if owner in _MODULES:
        is_store = field == "store"  # ours is for one thread
        return "assign a slice, as in `Y[at :+ TILE] = y`" if is_store else NAMES.get(field, f"leave out `{owner}.`")
    return {
        "shape": f"write `extent({owner}, axis)`",
        "T": f"write `transpose({owner})`, or use `dot_t`",
        **dict.fromkeys(("to", "astype"), f"call the type, as in `f16({owner})`"),
    }.get(field, f"a built-in is a function, as in `exp({owner})`")


def fold_help(name: str) -> str | None:
    """The folds over threads have the names that other languages give to the reductions of a tile."""
    if name in ("any", "all", "reduce"):
        return f"write `{name}<over ctx.lane>(..)` across lanes, or `{name}<axis 0>(..)` on tiles; in Python, `axis=0`"
    if name not in ("sum", "max", "min", "argmax"):
        return None
    on_tiles = f"`row{name}(t)` reduces each row of a tile, `{name}<axis 0>(t)` any axis"
    in_python = f"in Python, `t.{name}()` reduces a whole tile"
    return f"{on_tiles}, and `{name}<over ctx.lane>(x)` folds across lanes; {in_python}"
