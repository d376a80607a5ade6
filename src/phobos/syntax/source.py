"""Decodes a file, whichever editor saved it."""

from __future__ import annotations

import math
import os
import re

import charset_normalizer

from phobos.diagnostics import CompileError, Source
from phobos.limits import MAX_SOURCE_BYTES

# Latin-1 takes any bytes, so there is always a match, and a comment in some other code page does no harm.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff\f\v]")
_SURROGATES = re.compile("[\ud800-\udfff]")


def read_source(path: str | os.PathLike[str]) -> Source:
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            return make_source(file.read(MAX_SOURCE_BYTES + 1), name)
    except OSError as error:
        raise CompileError(None, f"cannot read {name}: {error.strerror}") from None


def make_source(text: str | bytes, name: str = "<string>") -> Source:
    if len(text) > MAX_SOURCE_BYTES:
        raise CompileError(None, f"{name} is larger than the limit of {MAX_SOURCE_BYTES:,} bytes for a source file")
    if isinstance(text, bytes):
        # Source code is full of symbols, so no reading may be dropped for looking unlike prose.
        readings = charset_normalizer.from_bytes(
            text, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        text = str(readings.best())
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, _SURROGATES.sub("\ufffd", _ODD_SPACES.sub(" ", text)))
