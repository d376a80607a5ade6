"""The ops by which the CTAs of a cluster share one of the author's, once `spread_over_cluster` has run."""

from __future__ import annotations

import numpy as np

from phobos.ir.gpu.clusters import AllGatherOp, ClusterRankOp, MailboxOp
from phobos.reference.control import Running, Wait
from phobos.reference.cta import Action, Cta, action
from phobos.reference.numbers import Array


@action(ClusterRankOp)
def _rank(op: ClusterRankOp) -> Action:
    return lambda cta: np.int32(cta.rank)


@action(MailboxOp)
def _mailbox(op: MailboxOp) -> Action:
    return lambda cta: None  # `Cta.sent` stands for it


@action(AllGatherOp)
def _all_gather(op: AllGatherOp) -> Action:
    def run(cta: Cta, *sources: Array) -> Running:
        number = len(cta.sent[cta.rank])
        cta.sent[cta.rank].append(sources)
        cta.launch.changes += 1
        while any(len(gathers) <= number for gathers in cta.sent):
            yield Wait(op, is_stuck=True)
        return [tile for gathers in cta.sent for tile in gathers[number]]

    return run
