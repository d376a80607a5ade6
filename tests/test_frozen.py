"""`@frozen` gives what `@dataclass(frozen=True)` gives."""

import itertools
import math
import pickle
from dataclasses import dataclass, field, replace

import pytest

from phobos.frozen import frozen
from phobos.layout.registers import Mode


def instances(decorate):
    @decorate
    class Empty:
        pass

    @decorate
    class One(Empty):
        size: float

    @decorate
    class Alike(One):
        pass

    @decorate
    class Three(One):
        axis: int = -1
        note: list = field(default_factory=list, compare=False, repr=False)

    ones = [One(1), One(1.0), One(2), One(math.nan), Alike(1)]
    return [Empty(), Empty(), *ones, Three(1), Three(1, note=["a"]), replace(Three(1), axis=-2), (1,), 1]


@pytest.mark.parametrize("observe", [repr, hash])
def test_it_prints_and_hashes_as_a_frozen_dataclass(observe):
    assert [*map(observe, instances(frozen))] == [*map(observe, instances(dataclass(frozen=True)))]


def test_it_compares_as_a_frozen_dataclass():
    def table(decorate):
        return [a == b for a, b in itertools.combinations(instances(decorate), 2)]

    assert table(frozen) == table(dataclass(frozen=True))


def test_without_eq_an_instance_equals_only_itself_and_own_methods_stay():
    @frozen(eq=False)
    class Thing:
        size: int

        def __repr__(self):
            return "a thing"

    thing = Thing(1)
    assert len({thing, thing, Thing(1)}) == 2
    assert repr(thing) == "a thing"


def test_it_pickles():
    assert pickle.loads(pickle.dumps(Mode(2, -1, 8))) == Mode(2, -1, 8)
