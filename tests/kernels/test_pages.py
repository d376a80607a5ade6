"""Picked rows that come in runs, which TMA copies as boxes."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import launch

ROWS = np.arange(64)
TABLE = np.array([3, -1, 0, 6, 2**31 - 1, 5, 1, -(2**31)], np.int32)  # the cache has six pages
PAGE = "Table[pick(j * 4 + i / 16)]"


def page_of(j):
    return np.append(TABLE, [0] * 4)[j * 4 + ROWS // 16]  # past the table's end, an id is 0


def source(keys):
    return f"""@launch(128)
    kernel test(Q: tensor<f16>[M, 64], K: tensor<f16>[SLOTS, 64], Paged: tensor<f16>[PAGES, 16, 64],
                Table: tensor<i32>[P], S: tensor<f32>[M, 192]) {{
      let m = ctx.block.x * 64
      let i: tile<i32>[1, 64] = iota(1)
      for j in range(cdiv(P, 4) + 1) {{
        S[m :+ 64, j * 64 :+ 64] = dot_t(Q[m :+ 64, :], {keys})
      }}
    }}"""


@pytest.mark.parametrize(
    ("keys", "slots", "is_paged"),
    [
        (
            "reshape(Paged[pick(Table[j * 4 :+ 4]), :, :], 64, 64)",
            lambda j: page_of(j) * np.int64(16) + ROWS % 16,
            True,
        ),
        (f"K[pick({PAGE} * 16 + i % 16), :]", lambda j: page_of(j).astype(np.int32) * 16 + ROWS % 16, True),
        (f"K[pick({PAGE} + (i & 15) - 7), :]", lambda j: page_of(j) + ROWS % 16 - 7, True),
        (f"K[pick({PAGE} + (i + 1) % 16), :]", lambda j: page_of(j) + (ROWS + 1) % 16, False),
        (f"K[pick({PAGE} + i % 12), :]", lambda j: page_of(j) + ROWS % 12, False),
    ],
    ids=["whole pages", "slots", "astride the edges", "rotated", "runs of twelve"],
)
def test_pages_are_masked_as_their_rows_are(device, keys, slots, is_paged):
    if device in ("sim:sm_75", "sim:sm_80"):
        pytest.skip("it has no TMA")
    q, k = (np.random.default_rng(rows).integers(-4, 5, (rows, 64)).astype(np.float16) for rows in (128, 96))
    ids, s = np.concatenate([slots(j) for j in range(3)]), blank((128, 192), np.float32)
    picked = np.where(((ids >= 0) & (ids < 96))[:, None], k[ids.clip(0, 95)], 0)
    taken = launch(source(keys), device, q, k, k.reshape(6, 16, 64), TABLE, s, grid=(2,), declined=())
    assert_same(s + 0, q.astype(np.float32) @ picked.T.astype(np.float32) + 0)
    assert device != "sim:sm_90a" or ("paging" in taken) == is_paged
