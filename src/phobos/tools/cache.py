"""`phobos cache`: shows, clears, exports and imports what the launcher has kept."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from phobos import environment
from phobos.diagnostics import Error
from phobos.runtime.compile import cache
from phobos.tools.common import UsageError, table, write_whole


def configure(parser: argparse.ArgumentParser) -> None:
    actions = ("list", "clear", "export", "import", "dir")
    parser.add_argument("action", nargs="?", default="list", choices=actions, help="what to do (default: list)")
    parser.add_argument("file", metavar="FILE", nargs="?", type=Path, help="the JSON file to export to or import from")
    parser.add_argument("--only", choices=("compiled", "tuned"), help="just the compiled kernels or the tuning results")


def run(options: argparse.Namespace) -> int:
    kinds = {None: cache.KINDS, "compiled": ("checked", "compiled"), "tuned": ("tuned",)}[options.only]
    if (options.action in ("export", "import")) != (options.file is not None):
        raise UsageError(f"`{options.action}` {'takes no' if options.file else 'needs a'} FILE")
    if options.action == "dir":
        print(environment.cache_dir())
    elif options.action == "list":
        _list(kinds)
    elif options.action == "clear":
        found = list(cache.files(*kinds))
        for file in found:
            file.path.unlink(missing_ok=True)
        print(f"removed {len(found)} entries from {environment.cache_dir()}", file=sys.stderr)
    elif options.action == "export":
        entries = {kind: {file.key: value for file, value in cache.entries(kind)} for kind in kinds}
        origin = {"format": cache.FORMAT, "compiler": cache.compiler_digest()}
        bundle = {**origin, "checksum": cache.digest(entries), "entries": entries}
        write_whole({options.file: json.dumps(bundle).encode()})
        print(f"exported {sum(map(len, entries.values()))} entries to {options.file}", file=sys.stderr)
    else:
        print(f"imported {_import(options.file, kinds)} entries into {environment.cache_dir()}", file=sys.stderr)
    return 0


def _words(values: dict[str, Any], relation: str = "=") -> str:
    return " ".join(f"{name}{relation}{value}" for name, value in values.items())


def _list(kinds: tuple[str, ...]) -> None:
    found = list(cache.files(*kinds))
    size = sum(file.size_bytes for file in found) / 2**20
    print(f"{environment.cache_dir()}: {size:.1f} MB of at most {environment.cache_limit_bytes() >> 20}")
    if "compiled" in kinds:
        contracts = [value["contract"] for _, value in cache.entries("compiled")]
        _table(
            "compiled", [(c["entry"], c["chip"], f"{c['index_bits']}-bit", _words(c["constants"])) for c in contracts]
        )
    if "tuned" in kinds:
        rows = [
            (
                result["kernel"],
                f"{result['card']} ({result['chip']})",
                _words(result["buckets"], "<="),
                " ".join([_words(result["pins"]), *(f"without {step}" for step in result["declined"])]),
                f"{result['seconds'] * 1e6:.1f} us",
            )
            for _, result in cache.entries("tuned")
        ]
        _table("tuned", rows)


def _table(title: str, rows: list[Any]) -> None:
    print(f"{title}: {len(rows)}")
    for line in table(sorted(rows)):
        print(f"  {line}")


def _import(path: Path, kinds: tuple[str, ...]) -> int:
    """Checks the whole file before it writes anything."""
    try:
        bundle = json.loads(path.read_bytes())
        if bundle["format"] != cache.FORMAT:
            raise Error(f"{path} has format {bundle['format']}, and this version of Phobos reads {cache.FORMAT}")
        entries = [(kind, key, value) for kind in kinds for key, value in bundle["entries"].get(kind, {}).items()]
        sound = bundle["checksum"] == cache.digest(bundle["entries"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Error(f"{path} was not made by `phobos cache export`") from None
    if not sound or not all(cache.KEY.fullmatch(key) and isinstance(value, dict) for _, key, value in entries):
        raise Error(f"{path} is damaged")
    for kind, key, value in entries:
        if not cache.write(kind, key, value):
            raise Error(f"cannot import into {environment.cache_dir()}")
    if bundle.get("compiler", cache.compiler_digest()) != cache.compiler_digest():
        reason = (
            "another version of Phobos, xdsl or llvmlite, so this one uses only its tuning results, and compiles afresh"
        )
        print(f"warning: {path} comes from {reason}", file=sys.stderr)
    return len(entries)
