"""The quantized built-ins: for each, the format that it multiplies by and how its operands are stored."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from phobos.frozen import frozen
from phobos.quant.decoder import Decoder, Format, decoder_of
from phobos.quant.formats import FORMATS
from phobos.quant.grids import grid

GROUP = 8  # rows that grouped storage interleaves

# The prefix of each family of built-ins, and its format.
FAMILIES = {
    "iq1s": "IQ1_S",
    "iq1m": "IQ1_M",
    "iq2xxs": "IQ2_XXS",
    "iq2xs": "IQ2_XS",
    "iq2s": "IQ2_S",
    "iq3xxs": "IQ3_XXS",
    "iq3s": "IQ3_S",
    "q4k": "Q4_K",
    "q5k": "Q5_K",
    "q6k": "Q6_K",
    "q80": "Q8_0x8",
    "ptq1": "PTQ1_0x2",
}


@frozen
class Product:
    name: str
    format: Format
    kind: str  # the name without its format's prefix
    grouped: bool

    @property
    def decoder(self) -> Decoder:
        return decoder_of(self.format, scale_apart=self.format.scale_at is not None)

    @property
    def on_tensor_cores(self) -> bool:
        return not self.kind.startswith("qdot")

    @property
    def scales_transposed(self) -> bool:
        return not self.grouped and self.on_tensor_cores

    @property
    def table_names(self) -> tuple[str, ...]:
        """Of the tables that follow the scales. Compiled code reads its own copy of the grid instead."""
        name = self.format.name
        return ("grid",) if name.startswith("IQ1") else ("grid", "signs") if name.startswith("IQ") else ()

    def table(self, role: str) -> np.ndarray:
        name = self.format.name
        if role == "signs":
            table = _signs(all_eight=name.endswith("_S"), as_factors=self.kind.startswith("qmma"))
        else:
            table = _ternary_table(self.kind) if name.startswith("IQ1") else grid(name)
        return table.view(np.int8).reshape(1, -1).copy()


def _ternary_table(kind: str) -> np.ndarray:
    values, places = grid("IQ1_S"), np.arange(8)
    if kind == "qgemm_t":
        return ((values & 3).astype(int) << (2 * places)).sum(1).astype("<u2")
    if kind == "qdot_i8_t":
        return ((values + 1).astype(int) << (4 * places)).sum(1).astype("<u4")
    return np.concatenate([8 * values + 1, 8 * values - 1], 1)


def _signs(all_eight: bool, as_factors: bool) -> np.ndarray:
    """-1 for each set bit of a code, and else 1 or 0. A code of seven bits gets its parity as the eighth."""
    codes = np.arange(256 if all_eight else 128)
    if not all_eight:
        codes |= (np.bitwise_count(codes) & 1) << 7
    return np.where((codes[:, None] >> np.arange(8)) & 1, -1, int(as_factors)).astype(np.int8)


def _products() -> Iterator[Product]:
    for prefix, format in (("", "Q8_0"), ("q50_", "Q5_0")):
        yield from (Product(prefix + kind, FORMATS[format], kind, grouped=False) for kind in ("qdot_t", "qmma_t"))
    for family, format in FAMILIES.items():
        kinds = {
            "qgemm_t": True,
            "qmma_staged_t": family.startswith("iq") and family != "iq1m",
            "qmma_t": family == "iq1s",
            "qdot_i8_t": family != "q80",
        }
        yield from (Product(f"{family}_{kind}", FORMATS[format], kind, grouped=True) for kind in kinds if kinds[kind])


PRODUCTS = {product.name: product for product in _products()}


def group(rows: np.ndarray, block: int) -> np.ndarray:
    """Interleaves each eight rows, `block` elements at a time. The shape stays."""
    count, width = rows.shape
    return rows.reshape(count // GROUP, GROUP, width // block, block).swapaxes(1, 2).reshape(count, width)


def ungroup(rows: np.ndarray, block: int) -> np.ndarray:
    count, width = rows.shape
    return rows.reshape(count // GROUP, width // block, GROUP, block).swapaxes(1, 2).reshape(count, width)
