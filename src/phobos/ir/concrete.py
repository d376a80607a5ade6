"""The metaclass of our ops and types, for which `isinstance` is several times as quick as for xDSL's."""

from abc import ABCMeta


class Concrete(ABCMeta):
    """xDSL's classes are abstract base classes, so each `isinstance` calls back into Python to look for registered
    subclasses. Ours have none, and passes ask little else."""

    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__
