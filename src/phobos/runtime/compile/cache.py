"""The disk cache: one JSON file for each entry, named by the hash of all that affects it.

An entry appears whole or not at all, and carries a checksum, so a damaged one is a miss. Failing to
write is never an error. When the folder outgrows its limit, the entries used longest ago go first.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from phobos import environment
from phobos.diagnostics import PerformanceWarning
from phobos.frozen import frozen

FORMAT = 1
KINDS = ("checked", "compiled", "tuned")
KEY = re.compile(r"[0-9a-f]{40}")

_unwritable: set[Path] = set()


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


@functools.cache
def compiler_digest() -> str:
    """Covers Phobos's own source, its library, and the versions of the packages that it compiles with."""
    root = Path(__file__).parents[2]
    total = hashlib.sha256()
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "examples", "sim", "tools"})
        for name in sorted(names):
            if name.endswith((".py", ".ph", ".json")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    total.update(name.encode() + b"\0" + file.read() + b"\0")
    return digest(total.hexdigest(), *map(_installed, ("xdsl", "llvmlite")))


def _installed(package: str) -> list[str]:
    """The package's versions, by the names of its metadata folders: `importlib.metadata` takes far longer."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return []
    return sorted(name for name in os.listdir(Path(spec.origin).parent.parent) if name.startswith(f"{package}-"))


def _path(kind: str, key: str) -> Path:
    return environment.cache_dir() / f"v{FORMAT}" / kind / f"{key}.json"


def read(kind: str, key: str, touch: bool = True) -> dict[str, Any] | None:
    path = _path(kind, key)
    try:
        entry = json.loads(path.read_bytes())
        if entry["format"] != FORMAT or entry["checksum"] != digest(key, entry["value"]):
            return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if touch:
        with suppress(OSError):
            os.utime(path)
    return dict(entry["value"])


def write(kind: str, key: str, value: dict[str, Any], replace: bool = True) -> bool:
    """Without `replace`, a sound entry that is already there stays, so that racing writers agree on the first."""
    path = _path(kind, key)
    draft = path.with_name(f"{key}.{os.getpid()}-{threading.get_ident()}-{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"format": FORMAT, "checksum": digest(key, value), "value": value}), "utf-8")
        if not replace:
            with suppress(OSError):
                os.link(draft, path)  # fails if the entry exists, and on file systems without links
        if replace or read(kind, key) is None:
            os.replace(draft, path)
    except OSError as error:
        if (root := environment.cache_dir()) not in _unwritable:
            _unwritable.add(root)
            message = f"cannot write to the cache at {root} ({error.strerror}); set PHOBOS_CACHE_DIR to another folder"
            warnings.warn(message, PerformanceWarning, stacklevel=2)
        return False
    finally:
        with suppress(OSError):
            draft.unlink()
    if kind == "compiled":
        _trim()
    return True


@frozen
class File:
    kind: str
    path: Path
    size_bytes: int
    used: float

    @property
    def key(self) -> str:
        return self.path.name[:40]


def files(*kinds: str) -> Iterator[File]:
    """Entries and abandoned drafts. Nothing else in the folder is ever touched."""
    for kind in kinds or KINDS:
        try:
            found = list(os.scandir(_path(kind, "").parent))
        except OSError:
            continue
        for item in found:
            if KEY.match(item.name) and item.name.endswith((".json", ".tmp")):
                with suppress(OSError):
                    status = item.stat()
                    yield File(kind, Path(item.path), status.st_size, status.st_mtime)


def entries(kind: str) -> Iterator[tuple[File, dict[str, Any]]]:
    for file in files(kind):
        if file.path.suffix == ".json" and (value := read(kind, file.key, touch=False)) is not None:
            yield file, value


_writes = 0


def _trim() -> None:
    """Listing a large cache is slow, so only one write in several does it."""
    global _writes
    is_due = _writes % 16 == 0
    _writes += 1
    if is_due:
        trim(environment.cache_limit_bytes())


def trim(limit_bytes: int) -> None:
    found = sorted(files(), key=lambda file: (file.kind == "tuned", file.used))  # tuning is the slowest to redo
    excess = sum(file.size_bytes for file in found) - limit_bytes
    for file in found:
        if excess <= 0:
            break
        excess -= file.size_bytes
        with suppress(OSError):
            file.path.unlink()
