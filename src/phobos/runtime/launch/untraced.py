"""Keeps `torch.compile` out of the launcher. This is imported only while it traces a call of a bare kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def launch_outside_graph_or_use_phobos_torch_op(launch: Callable[..., None], /, *args: Any, **named: Any) -> None:
    """Its name is all that PyTorch's report of the graph break shows."""
    launch(*args, **named)
