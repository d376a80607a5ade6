"""The model of a launch that splits an online softmax: each part has its own maximum, and is rescaled afterwards.

Its intervals are as narrow as those of the loop as written. It takes from the generators that the maximum is `top`, and
that the sums which follow it are `total` and `acc`.
"""

from collections import ChainMap

import numpy as np
from fuzz.wild import intervals
from fuzz.wild.intervals import LARGEST, exactly
from fuzz.wild.model import Model, rearranged

from phobos.intmath import cdiv
from phobos.syntax import tree


def mentioned(node):
    return {inner.name for inner in tree.walk(node) if isinstance(inner, tree.Name)}


def new_maximum(statement):
    """The `higher` of a loop that ends with `top = higher`, and stores nothing."""
    if not isinstance(statement, tree.For):
        return None
    assignments = [node for node in tree.walk(statement) if isinstance(node, tree.Assign)]
    if not all(isinstance(node.target, tree.Name) for node in assignments):
        return None
    values = [node.value for node in assignments if node.target.name == "top"]
    return values[0].name if len(values) == 1 and isinstance(values[0], tree.Name) else None


def filled(like, number):
    return rearranged(exactly(number), lambda array: np.broadcast_to(array, like.low.shape))


def finite(top):
    return intervals.maximum(top, exactly(-LARGEST))


class ModelOfParts(Model):
    def __init__(self, split, *args):
        self.split = split
        super().__init__(*args)

    def in_step(self, body, ctas):
        if not any(map(new_maximum, body)):
            super().in_step(body, ctas)
            return
        ctas = [names.new_child() for names in ctas]
        for statement in body:
            for names in ctas:
                if (higher := new_maximum(statement)) and names["block.x"] >= self.split.whole:
                    self.by_parts(statement, higher, names)
                elif isinstance(statement, tree.For):
                    self.iterate(statement, self.counters(statement, names), names)
                else:
                    self.execute(statement, names)

    def counters(self, loop, names):
        return range(*(int(self.value(bound, names)) for bound in loop.bounds))

    def iterate(self, loop, counters, names, higher=None):
        """What is subtracted is never -inf, though the maximum that is carried may be."""
        for number in counters:
            inner, carried = names.new_child({loop.name.name: self.index(number)}), None
            for statement in loop.body:
                if isinstance(statement, tree.Assign) and higher and statement.target.name == "top":
                    inner[higher] = carried
                self.execute(statement, inner)
                if isinstance(statement, tree.Declare) and statement.name.name == higher:
                    carried = inner[higher]
                    inner[higher] = carried if "safe" in mentioned(loop) else finite(carried)

    def by_parts(self, loop, higher, names):
        counters, sums = self.counters(loop, names), sorted({"total", "acc"} & mentioned(loop))
        calls = [node for node in tree.walk(loop) if isinstance(node, tree.Call) and node.callee.name == "exp"]
        shrink, share = next(call for call in calls if "top" in mentioned(call)), cdiv(len(counters), self.split.parts)
        for part in range(self.split.parts):
            own = {"top": filled(names["top"], -np.inf)} | {name: filled(names[name], 0.0) for name in sums}
            self.iterate(loop, counters[part * share : (part + 1) * share], names.new_child(own), higher)
            top = intervals.maximum(names["top"], own["top"])
            shift = dict.fromkeys((higher, "safe"), finite(top))
            factors = [self.value(shrink, ChainMap(shift, side)) for side in (names, own)]
            for name in sums:
                terms = map(intervals.multiply, (names[name], own[name]), factors)
                names[name] = self.named(intervals.add(*terms), is_shared=False)
            names["top"] = top
