"""The plans of `dequant` and of a scaled dot."""

from __future__ import annotations

from typing import Any

from phobos.frozen import frozen
from phobos.intmath import cdiv, round_up
from phobos.ir.records import record_attribute
from phobos.layout.registers import COL
from phobos.layout.shared import SharedLayout
from phobos.quant.decoder import RUN, Decoder, decoder_of
from phobos.quant.formats import FORMATS

SUMMED_ROWS = 4  # of weights, that a thread of a `pgpu.decode` multiplies by the activations that it has loaded


@frozen
class Windows:
    """How the rows that a `pgpu.decode` reads are cut into shared tiles. `lower/dequant.py` has a picture."""

    blocks: int  # in each
    alignment_bytes: int = 1  # the windows start so many bytes apart in the tensor, or a multiple of that
    skew_multiple: int = 1  # the skew is a multiple of this, and less than the alignment

    def lead_bytes(self, window: Any, block_bytes: int) -> Any:
        """What a window has before its first block, besides the skew."""
        return window * (self.blocks * block_bytes) % self.alignment_bytes


@frozen
class LineAccess:
    """What has been proved about a `tile.lines`."""

    edges: tuple[tuple[int, int], ...]  # those that need a mask: an axis of the memory, and 0 or 1 for its start or end
    vector_bytes: int  # the most that one load may take
    unsigned_axes: tuple[int, ...] = ()  # on these a negative start is read as unsigned, and so as past the end


@frozen
class Streaming:
    """What a thread of a streamed dot loads at once."""

    cols: int  # rows of weights
    rows: int  # of activations. If that is not all, they are loaded again for the next weights.
    is_tight: bool = False  # registers are too few for two such batches


@frozen
class Side:
    """The weights or the activations of a staged dot. In a stage come its quants, its scales and any offsets."""

    lines: int  # with padding
    format: str
    scale_apart: bool
    copied: bool  # its quants are plain bytes, which `cp.async` brings

    @property
    def decoder(self) -> Decoder:
        return decoder_of(FORMATS[self.format], scale_apart=self.scale_apart)

    def quants(self, runs: int) -> SharedLayout:
        return SharedLayout.swizzled((self.lines, runs * RUN), 1, COL)

    @property
    def factors_pitch_bytes(self) -> int:
        """Each stretch has a line of factors, padded so that neighbouring stretches start on different banks."""
        return 4 * self.lines + 16

    def sizes_bytes(self, runs: int) -> list[int]:
        table = runs * RUN // self.decoder.stretch_weights * self.factors_pitch_bytes
        return [self.quants(runs).bytes, *[table] * (1 + self.decoder.has_offsets)]

    def bytes(self, runs: int) -> int:
        return round_up(sum(self.sizes_bytes(runs)), 128)

    def held_words(self, runs: int, threads: int) -> int:
        quants = 0 if self.copied else self.decoder.unit_words
        return cdiv(self.lines * runs * RUN // self.decoder.unit_weights, threads) * (1 + quants)


@frozen
class QuantizedStage:
    """One step of a staged dot in shared memory."""

    sides: tuple[Side, ...]  # the weights, and the activations
    runs: int
    copies: int = 1
    is_tight: bool = False  # registers are too few to hold the next step's words, or addresses, through the MMAs
    by_blocks: bool = False  # or to hold the operands of more than one block of 16x16

    def __str__(self) -> str:
        return f"{self.copies} x {self.bytes} bytes for {self.runs * RUN} of k"

    @property
    def bytes(self) -> int:
        return sum(side.bytes(self.runs) for side in self.sides)

    @property
    def uses_cp_async(self) -> bool:
        return any(side.copied for side in self.sides)


WindowsAttr = record_attribute("pgpu.windows", Windows)
StreamingAttr = record_attribute("pgpu.streaming", Streaming)
LineAccessAttr = record_attribute("pgpu.line_access", LineAccess)
QuantizedStageAttr = record_attribute("pgpu.quantized_stage", QuantizedStage)
