"""Ping-pong: warpgroups alternate at the tensor cores, so that one's arithmetic runs under another's MMAs.

Left alone, two warpgroups wait for the same stage and so move in step. They compete for the tensor cores, and then
leave them idle while both work out a softmax. Half an iteration apart, they keep both kinds of unit busy:

    in step       warpgroup 0    MMAs.......... softmax  MMAs.......... softmax
                  warpgroup 1    MMAs.......... softmax  MMAs.......... softmax

    ping-pong     warpgroup 0    MMAs... softmax MMAs... softmax MMAs... softmax
                                        \\       /       \\       /       \\              `pass`, to the other's `wait`
                  warpgroup 1            MMAs... softmax MMAs... softmax MMAs...

One token goes round the warpgroups. `ping_pong wait` takes it, by `bar.sync` on the warpgroup's own named barrier, and
`ping_pong pass` hands it on, by `bar.arrive` on the next one's. It is passed once the MMAs have been *issued*, so the
next warpgroup's queue up behind them. Warp specialization puts the token in play, and takes it out at the end.

Two things would deadlock. No barrier of the whole CTA may stand between a `wait` and its `pass`, since the others could
not reach it. And the holder may wait for a pipeline's next stage while the others have not released the last, so each
pipeline needs two.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from phobos.ir.builder import Builder
from phobos.ir.gpu.ops import PingPongOp
from phobos.ir.tile import ops
from phobos.ir.types import is_shared


def hold_token(first: Operation, last: Operation) -> None:
    """Has each warpgroup take the token before `first`, and pass it on after `last`."""
    Builder.before(first).make(PingPongOp, action=StringAttr("wait"))
    Builder.after(last).make(PingPongOp, action=StringAttr("pass"))


def hold_token_across_iterations(loop: scf.ForOp, dots: Sequence[ops.DotOp]) -> None:
    """For a loop with arithmetic between its dots. A warpgroup holds the token at all times but during that arithmetic.

    So it takes the token at the first dot after the arithmetic, and passes it on in the next iteration, after the last
    dot before it.
    """
    chained = next(index for index, dot in enumerate(dots) if index and not is_shared(dot.a))
    hold_token(loop, loop)
    hold_token(dots[chained], dots[chained - 1])
