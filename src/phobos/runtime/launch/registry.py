"""Gives each kernel and plan a token, by which a graph of `torch.compile` can refer to it."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

_numbers = itertools.count()
_by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(launchable: Any) -> str:
    token = f"kernel#{next(_numbers)}"
    _by_token[token] = launchable
    return token


def find(token: str) -> Any:
    return _by_token[token]
