"""Gets memory back from other libraries' caching allocators, which keep what their arrays no longer use."""

from __future__ import annotations

import sys


def empty_caches() -> None:
    """CuPy frees the memory of the GPU whose context is current."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def borrow(size_bytes: int, ordinal: int, stream: int) -> int | None:
    """An address from PyTorch's allocator, for use on this stream, or None.

    PyTorch cannot free a cached block while a tensor uses any part of it, but it can lend the rest.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        return int(torch.cuda.caching_allocator_alloc(size_bytes, ordinal, stream))
    except torch.cuda.OutOfMemoryError:
        return None


def give_back(address: int) -> None:
    """PyTorch may use the memory again at once, on the stream for which it was borrowed."""
    sys.modules["torch"].cuda.caching_allocator_delete(address)
