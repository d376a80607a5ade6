"""Which kind of program each seed gives."""

import random

from fuzz import generator
from fuzz.wild import arithmetic, chains, integers, passes, persistent, reductions, softmax
from fuzz.wild.draft import Draft

# The writer of each family of wild programs, and its share of the seeds in percent. The other seeds are tame.
WILD = {
    "attention": (softmax.online_softmax, 14),
    "two-pass": (softmax.two_pass_softmax, 5),
    "softmax": (softmax.tile_softmax, 8),
    "factors": (arithmetic.scaled_sums, 8),
    "operands": (arithmetic.computed_operands, 5),
    "quotients": (arithmetic.quotients, 5),
    "names": (arithmetic.shared_names, 9),
    "hashes": (integers.hashes, 12),
    "counters": (integers.counters, 7),
    "widths": (integers.widths, 7),
    "persistent": (persistent.phases, 4),
    "passes": (passes.passes, 3),
    "reductions": (reductions.reductions, 4),
    "chains": (chains.chains, 3),
}
SHARES = {"tame": 100 - sum(share for _, share in WILD.values())} | {name: share for name, (_, share) in WILD.items()}


def generate(seed, families=tuple(SHARES)):
    (family,) = random.Random(f"family {seed}").choices(families, [SHARES[name] for name in families])
    if family == "tame":
        return generator.generate(seed)
    draft = Draft(seed)
    return draft.program(family, WILD[family][0](draft))
