"""Respells the instructions that ptxas gets wrong. LLVM forms some of them by itself, so this works on its PTX."""

from __future__ import annotations

import re
import struct

# Each pattern starts with plain text, which `re` finds quickly.
_UNPACKING = re.compile(r"mov\.b64\s+\{(_|%r\d+), (%r\d+)\}, (%rd\d+);")
_WIDE_ABS = re.compile(r"\n\tabs\.s(32|64) \t(%\w+), (%\w+);")  # as LLVM spaces it, and inline PTX does not
_SHORT_SIGN = re.compile(r"\n\t(abs|neg)\.s16\s+(%rs\d+), (%rs\d+);")
_OF_KNOWN_RANGE = re.compile(r"(tanh|sin|cos|ex2|abs)(?:\.approx)?(?:\.ftz)?\.f32\s+(%\w+),")
_COMPARISON = re.compile(r"\n\t(setp\.(\w+)\.f32\s+%p\d+), (%\w+), 0f([0-9A-F]{8});")


def avoid_ptxas_faults(ptx: str) -> str:
    ptx = _UNPACKING.sub(_by_shifting, ptx)
    ptx = _WIDE_ABS.sub(_by_sign_mask, ptx)
    ptx = _SHORT_SIGN.sub(_in_32_bits, ptx)
    return _keeping_nan(ptx)


def _keeping_nan(ptx: str) -> str:
    """ptxas 13 folds `tanh(x) < 2` and `abs(x) >= 0` to true, also for a NaN. Adding -0.0 first hides the range."""
    made = _OF_KNOWN_RANGE.findall(ptx)
    within_one = {register for name, register in made if name in ("tanh", "sin", "cos")}
    never_negative = {register for name, register in made if name in ("ex2", "abs")}

    def respelled(instruction: re.Match[str]) -> str:
        start, how, register, bits = instruction.groups()
        (bound,) = struct.unpack(">f", bytes.fromhex(bits))
        is_below_all = bound < 0 or (bound == 0 and how.startswith(("ge", "lt")))
        if not (register in within_one and abs(bound) > 1) and not (register in never_negative and is_below_all):
            return instruction[0]
        steps = [f"add.rn.f32 same, {register}, 0f80000000;", f"{start}, same, 0f{bits};"]
        return "\n\t".join(["", "{", ".reg .b32 same;", *steps, "}"])

    return _COMPARISON.sub(respelled, ptx)


def _by_sign_mask(instruction: re.Match[str]) -> str:
    """ptxas 13 takes the result of `abs` never to be negative, though that of the least integer is."""
    bits, result, operand = instruction.groups()
    steps = [f"shr.s{bits} sign, {operand}, {int(bits) - 1};", f"add.s{bits} {result}, {operand}, sign;"]
    return "\n\t".join(["", "{", f".reg .b{bits} sign;", *steps, f"xor.b{bits} {result}, {result}, sign;", "}"])


def _in_32_bits(instruction: re.Match[str]) -> str:
    """ptxas 13 does not wrap `abs.s16` or `neg.s16`, so what follows sees 32768. LLVM forms both by itself."""
    name, result, operand = instruction.groups()
    steps = [f"cvt.s32.s16 wide, {operand};", f"{name}.s32 wide, wide;", f"cvt.u16.u32 {result}, wide;"]
    return "\n\t".join(["", "{", ".reg .b32 wide;", *steps, "}"])


def _by_shifting(unpacking: re.Match[str]) -> str:
    """ptxas 13.0 takes the high word that a `mov` unpacks from `counter * x` to grow evenly, like the low one."""
    low, high, whole = unpacking.groups()
    steps = ["{", ".reg .b64 shifted;", f"shr.u64 shifted, {whole}, 32;", f"cvt.u32.u64 {high}, shifted;", "}"]
    return "\n\t".join(steps if low == "_" else [f"cvt.u32.u64 {low}, {whole};", *steps])
