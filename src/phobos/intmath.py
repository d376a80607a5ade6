"""Arithmetic on sizes and counts. The integers are Python's, so nothing wraps."""


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def truncated_div(a: int, b: int) -> int:
    """`a / b`, rounded toward zero as a kernel's division is."""
    return a // b if a * b >= 0 else cdiv(a, b)  # PyTorch cannot compare two tests of its symbolic sizes


def round_up(a: int, b: int) -> int:
    """The least multiple of `b` that is at least `a`."""
    return cdiv(a, b) * b


def divisors(n: int) -> list[int]:
    """In rising order."""
    return [d for d in range(1, n + 1) if n % d == 0]


def floor_power_of_two(n: int) -> int:
    """The largest power of two that is at most `n`, or 1 if there is none."""
    return 1 << (max(n, 1).bit_length() - 1)


def ceil_power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()
