"""Runs a case on a device and on `cpu`, and says what is wrong with the results."""

import re
import signal
import traceback
import warnings
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fuzz.wild.intervals import Floats
from fuzz.wild.model import allowed
from fuzz.wild.parts import ModelOfParts
from support.arrays import blank, wide
from support.launching import launch
from support.ptxas import assemble
from support.splits import forced_coarsening, forced_holding, forced_split

import phobos
from phobos.diagnostics import DoesNotFit
from phobos.options import Split

# These two are no faults of the device. A program that `cpu` refuses is a fault of the generator or the front end.
TOO_BIG, INVALID = "too big for the chip", "refused by cpu"
SLOW = "compiles too slowly"
COMPILE_SECONDS = 10  # of CPU time, which is several times what the slowest program needs


class OutOfTime(BaseException):
    """Not an `Exception`, which the compiler might catch."""


class Fault(NamedTuple):
    kind: str  # what shrinking must keep
    detail: str
    declined: tuple[str, ...] = ()  # the optional steps that were left out


def place(tensor):
    if not tensor.shape:
        return blank(1, tensor.dtype).reshape(())
    *leading, last = shape = tensor.shape
    match tensor.placement:
        case "framed":
            return blank(shape, tensor.dtype, frame=True)
        case "shifted":
            return blank(shape, tensor.dtype, shift=1)
        case "odd pitch":
            return blank((*leading, last + 1 | 1), tensor.dtype)[..., :last]
        case "transposed" if leading:
            return blank((*leading[:-1], last, leading[-1]), tensor.dtype).swapaxes(-1, -2)
        case "strided":
            return blank((*leading, 2 * last), tensor.dtype)[..., ::2]
        case "reversed":
            return np.flip(blank(shape, tensor.dtype), max(0, len(shape) - 2))
    return blank(shape, tensor.dtype)


def first_contents(tensor):
    contents = tensor.contents
    rng = np.random.default_rng(zlib.crc32(tensor.name.encode()) + contents.seed)  # shrinking leaves the data alone
    numbers = rng.integers(-tensor.bound, tensor.bound + 1, tensor.shape) * contents.unit
    if not contents.specials:
        return numbers
    along = (np.arange(tensor.shape[-1]) + 0.5) / tensor.shape[-1]
    ranks = {"scattered": rng.random(tensor.shape), "leading": along, "trailing": 1 - along}[contents.pattern]
    return np.where(ranks < contents.share, rng.choice(contents.specials, tensor.shape), numbers)


def arguments(case):
    arrays = {}
    for tensor in case.tensors:
        if tensor.alias:
            arrays[tensor.name] = arrays[tensor.alias]
            continue
        array = arrays[tensor.name] = place(tensor)
        with np.errstate(over="ignore"):
            array[...] = first_contents(tensor).astype(array.dtype)
    return arrays


@contextmanager
def cpu_time_limit(seconds):
    def expire(*_):
        raise OutOfTime

    handler = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def run(kernel, case, device, declined=()):
    """The tensors after a launch, and the compiler's optional steps that were taken."""
    arrays = arguments(case)
    args, settings = (*arrays.values(), *case.scalars), {"grid": case.grid, "declined": declined}
    with warnings.catch_warnings(action="ignore"):
        with cpu_time_limit(COMPILE_SECONDS):
            kernel.prepare(*args, device=device, tune=False, **settings)
        return arrays, launch(kernel, device, *args, **settings)


def describe(error):
    if isinstance(error, phobos.Error):
        message = re.sub(r"^\S+:\d+:\d+: ", "", str(error).split("\n")[0])
        return Fault(f"{type(error).__name__}: {re.sub(r'`[^`]*`|-?[0-9]+', '_', message)[:70]}", str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
    return Fault(kind, "".join(traceback.format_exception(error, limit=-6)))


def compare(case, device, ptxas_chip=None):
    """A fault, or None if the device is right.

    It raises where the process is unfit for another program: after an error on a GPU, and after a compile that was
    stopped, whose garbage would be collected in the next one's time.
    """
    try:
        return first_fault(case, device, ptxas_chip)
    except OutOfTime as error:
        files = dict.fromkeys(Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__))
        raise phobos.Error(f"{SLOW}\nIt was stopped in {', '.join(list(files)[-6:-1])}") from None


def first_fault(case, device, ptxas_chip):
    try:
        kernel = phobos.parse(case.source).test
        want, _ = run(kernel, case, "cpu")
    except Exception as error:
        return Fault(INVALID, describe(error).detail)
    judge = Judge(case, want)
    if fault := judge.fault(want, "wrong values on cpu"):
        return fault
    try:
        got, steps = run(kernel, case, device)
        fault = judge.fault(got, "wrong values")
        # The tuner may leave out any of the steps. A wild program is compiled again only now and then, to save time.
        if steps and not fault and (case.family == "tame" or zlib.crc32(case.source.encode()) % 4 == 0):
            declined = [step for step in steps if zlib.crc32(f"{step}{case.source}".encode()) & 1] or steps
            fault = judge.fault(run(kernel, case, device, declined)[0], f"wrong without {', '.join(declined)}")
            fault = fault and fault._replace(declined=tuple(declined))
        fault = fault or split_fault(kernel, case, device, judge)
        if ptxas_chip:
            with warnings.catch_warnings(action="ignore"):
                assemble(kernel.compile(chip=ptxas_chip).ptx, ptxas_chip)
    except DoesNotFit as error:
        return Fault(TOO_BIG, str(error))
    except Exception as error:
        if device.startswith("cuda") and not isinstance(error, phobos.CompileError):
            raise
        return describe(error)
    return fault


def split_fault(kernel, case, device, judge):
    """The loops are too short, and the grids too small, for the launcher to choose these forms by itself."""
    rng = np.random.default_rng(zlib.crc32(case.source.encode()))
    split = Split(int(rng.choice([2, 3, 4, 17])), 0, int(rng.integers(case.grid[0])))
    holding = forced_holding(int(rng.choice([1, 2, 4])), int(rng.integers(2)))
    coarsening = forced_coarsening(bool(rng.integers(2)))
    for step, forced in ("splitting", forced_split(split)), ("holding", holding), ("coarsening", coarsening):
        with forced, warnings.catch_warnings(action="ignore"):
            args = *arguments(case).values(), *case.scalars
            contract = kernel.prepare(*args, device=device, tune=False, grid=case.grid).contract
            if not contract or step not in contract["optional"]:
                continue
            got = run(kernel, case, device)[0]
            fault = judge.fault(got, f"wrong with {step}")
            if fault and step == "splitting" and case.family != "tame":  # a softmax's parts may round by themselves
                fault = Judge(case, None, partial(ModelOfParts, split)).fault(got, "wrong with splitting")
            if fault:
                return fault
    return None


class Judge:
    """Holds a tame program to the results of `cpu`, and a wild one to the model."""

    def __init__(self, case, on_cpu, make_model=None):
        self.case, self.make_model = case, make_model
        self.wanted = on_cpu if case.family == "tame" else None

    def fault(self, got, kind):
        if self.wanted is None or any(name.startswith("Seen") for name in got):
            self.wanted = allowed(self.case, arguments(self.case), got, self.make_model)
        for name, want in self.wanted.items():
            if isinstance(want, Floats):
                is_wrong = ~want.allows(wide(got[name]))
            else:
                is_wrong = np.ma.filled(got[name] != want, False)
            if len(wrong := np.argwhere(is_wrong)):
                first, last = tuple(wrong[0].tolist()), tuple(wrong[-1].tolist())
                detail = f"{len(wrong)} of {is_wrong.size} elements of {name} are wrong, from {first} to {last}; "
                return Fault(kind, f"{detail}the first is {got[name][first]}, and should be {choices(want, first)}")
        return None


def choices(want, position):
    if not isinstance(want, Floats):
        return want[position]
    low, high = want.low[position], want.high[position]
    numbers = f"from {low} to {high}" if low < high else f"{low}"
    return f"{numbers} or nan" if want.can_be_nan[position] and low == low else numbers
