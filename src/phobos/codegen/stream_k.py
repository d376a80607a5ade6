"""Stream-K: which parts of which tiles a CTA runs, and how it hands a loop on. `lower.stream_k` has the idea.

Each warp hands its own registers to the same warp of the next CTA, so no barrier is needed:

    hand_over                        take_over, in the next CTA
    store the registers              until ld.acquire flag == the token
    st.release flag = the token      load the registers
                                     flag = 0

A workspace comes from a pool, and clearing it would cost a launch of its own. So the token is 64 bits that depend on
the flag's address, which other data does not hold by chance, and every flag that is set is cleared in the same launch.
"""

from __future__ import annotations

from collections.abc import Callable

from phobos.codegen import ptx
from phobos.codegen.assembly import At, Out, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.words import pack, type_of, unpack, word_types
from phobos.ir.gpu.stream_k import WHOLE, HandingOp, HandOverOp, PartOp, TakeOverOp
from phobos.ir.types import dtype_of, layout_of
from phobos.target import CACHE_LINE_BYTES

TOKEN = 0x7FA3_C95E_7FB1_6D47  # as two `f32`, NaNs that no instruction gives
VECTOR_WORDS = 4


def _cluster(e: Emitter) -> int:
    return 2 if e.entry.order.clustered else 1


def run_parts(e: Emitter, count: Value, run_tile: Callable[[Value, dict[str, Value]], None]) -> None:
    """Runs this CTA's share of `count` tiles, which are no fewer than the CTAs. A cluster works as one.

    Positions in the shared rounds count in `1 / workers` of a tile. So each worker's range is `shared` long.
    """
    f, size = e.f, _cluster(e)
    worker, rank, workers = f.special("ctaid.x") // size, f.special("ctaid.x") % size, f.special("nctaid.x") // size
    units = (count + (size - 1)) // size
    whole_rounds = units // workers - 1
    shared = units - whole_rounds * workers
    low, high = worker * shared, worker * shared + shared
    first, last = low // workers, (high - 1) // workers
    start, stop = (low - first * workers) * WHOLE // workers, (high - last * workers) * WHOLE // workers
    final_round, last_unit = whole_rounds + last - first, whole_rounds * workers + last

    def run_round(now: list[Value]) -> list[Value]:
        (round,) = now
        unit = f.select(round < whole_rounds, round * workers + worker, last_unit - (round - whole_rounds))
        part = {
            "part.start": f.select(round.equals(final_round), start, 0),
            "part.stop": f.select(round.equals(whole_rounds), stop, WHOLE),
        }
        with f.when(unit * size + rank < count):
            run_tile(unit * size + rank, part)
        return [round + 1]

    f.loop([f.of(0)], lambda now: (now[0] <= final_round, now), run_round)


@emits(PartOp)
def _part(e: Emitter, op: PartOp) -> tuple[Value, Value]:
    return e.context["part.start"], e.context["part.stop"]


def _row(e: Emitter, op: HandingOp, cta: Value) -> tuple[Value, Value, Value]:
    """The addresses of the warp's flag and of this lane's first vector, and the token."""
    index = type_of(e.entry.index)
    flag = e[op.operands[0]].at([cta.resized(index), e.warp.resized(index), e.f.constant(index, 0)])
    lane = (e.lane * (4 * VECTOR_WORDS)).resized("i64")
    return flag, flag + lane + CACHE_LINE_BYTES, flag ^ e.f.constant("i64", TOKEN)


@emits(HandOverOp)
def _hand_over(e: Emitter, op: HandOverOp) -> None:
    flag, address, token = _row(e, op, e.f.special("ctaid.x"))
    words = [word.cast("bitcast", "i32") for tile in op.tiles for word in pack(e[tile])]
    words += [e.f.of(0)] * (-len(words) % VECTOR_WORDS)
    for at in range(0, len(words), VECTOR_WORDS):
        ptx.store(address + at * CACHE_LINE_BYTES, words[at : at + VECTOR_WORDS])
    ptx.sync_warp(e.f)
    run(e.f, "st.release.gpu.global.b64", At(flag), token, guard=e.lane.equals(0))


@emits(TakeOverOp)
def _take_over(e: Emitter, op: TakeOverOp) -> tuple[list[Value], ...]:
    f = e.f
    flag, address, token = _row(e, op, f.special("ctaid.x") - _cluster(e))
    kinds = [(type_of(dtype_of(tile)), layout_of(tile).registers) for tile in op.tiles]
    count = sum(len(word_types(*kind)) for kind in kinds)

    def is_missing() -> Value:
        return ptx.vote(run(f, "ld.acquire.gpu.global.b64", Out("i64"), At(flag))[0].compare("ne", token), "any")

    f.loop([], lambda _: (is_missing(), []), lambda _: [])
    vectors = [ptx.load(address + at * CACHE_LINE_BYTES, "i32", VECTOR_WORDS) for at in range(0, count, VECTOR_WORDS)]
    run(f, "st.relaxed.gpu.global.b64", At(flag), f.constant("i64", 0), guard=e.lane.equals(0))
    words = (word for vector in vectors for word in vector)
    return tuple(unpack([next(words).cast("bitcast", word) for word in word_types(*kind)], *kind) for kind in kinds)
