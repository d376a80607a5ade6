"""What several commands share: options, tables, diagnostics on the terminal, and writing files whole."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from phobos import environment
from phobos.diagnostics import Diagnostic, Error
from phobos.target import TARGETS, Target, find_target

_COLORS = {"error": 31, "warning": 33, "note": 36, "help": 32}


class UsageError(Error):
    """The command line is wrong."""


def is_colored(stream: TextIO, options: argparse.Namespace | None) -> bool:
    wish = getattr(options, "color", "auto")
    return wish == "always" or (wish == "auto" and stream.isatty() and environment.color())


def report(diagnostic: Diagnostic, options: argparse.Namespace | None = None) -> None:
    is_json = getattr(options, "error_format", "text") == "json"
    text = json.dumps(diagnostic.to_json()) if is_json else str(diagnostic)
    if not is_json and is_colored(sys.stderr, options):
        label = r"(?m)^(\S.*?:\d+:\d+: )?(error|warning|note|help):"
        text = re.sub(label, lambda found: f"{found[1] or ''}\033[1;{_COLORS[found[2]]}m{found[2]}:\033[0m", text)
    print(text, file=sys.stderr)


def chip_argument(text: str) -> Target:
    try:
        return find_target(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_source_options(parser: argparse.ArgumentParser) -> None:
    """Of the commands that check a whole file."""
    chips = f"one of {', '.join(TARGETS)} (default: PHOBOS_CHIP, else sm_75)"
    parser.add_argument("--chip", type=chip_argument, help=chips)
    widths = "the width of an index (default: PHOBOS_INDEX_BITS, else what the source needs)"
    parser.add_argument("--index-bits", type=int, choices=(32, 64), help=widths)
    settings = "give a value to a tuned name, a constant, an extent or a type, or None to a tensor; may be repeated"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=settings)
    library = parser.add_mutually_exclusive_group()
    library.add_argument("--no-std", action="store_true", help="leave out the standard library")
    library.add_argument("--stdlib", metavar="FILE", help="use this file as the standard library")
    formats = "json gives one object on a line for each diagnostic, and human is text"
    parser.add_argument("--error-format", choices=("text", "human", "json"), default="text", help=formats)
    colors = "whether to colour the output (default: on a terminal, unless NO_COLOR is set)"
    parser.add_argument("--color", choices=("auto", "always", "never"), default="auto", help=colors)
    parser.add_argument("-Werror", dest="werror", action="store_true", help="treat warnings as errors")


def add_decline_option(parser: argparse.ArgumentParser) -> None:
    steps = "leave out these optional steps, such as `pairs,persistent`; `phobos explain` names those that are taken"
    parser.add_argument("--decline", type=_steps, action="extend", default=[], metavar="STEP,..", help=steps)


def _steps(text: str) -> list[str]:
    from phobos.options import OPTIONAL_STEPS
    from phobos.syntax.tree import suggestion

    steps, by_field = split_settings([text]), {field: step for step, field in OPTIONAL_STEPS.items()}
    for step in steps:
        if step not in OPTIONAL_STEPS:
            cure = suggestion(by_field.get(step, step), OPTIONAL_STEPS) or f"the steps are: {', '.join(OPTIONAL_STEPS)}"
            raise argparse.ArgumentTypeError(f"`{step}` is no optional step; {cure}")
    return steps


def split_settings(texts: Iterable[str]) -> list[str]:
    """The NAME=VALUE words of options that may each hold several, parted by spaces or commas."""
    return [word for text in texts for word in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()]


def assignments(words: Iterable[str], known: Collection[str], whose: str) -> dict[str, str]:
    from phobos.syntax.tree import suggestion

    found = {}
    for word in words:
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals and value):
            raise UsageError(f"expected NAME=VALUE, but got `{word}`")
        if name not in known:
            nearest, names = suggestion(name, known), f"the names are: {', '.join(known) or 'none'}"
            raise UsageError(f"{whose} has nothing called `{name}`; {f'{nearest} ({names})' if nearest else names}")
        found[name] = value
    return found


def integer(name: str, text: str) -> int:
    try:
        return int(text, 16 if "0x" in text.lower() else 10)
    except ValueError:
        raise UsageError(f"`{name}` must be an integer, not `{text}`") from None


def table(rows: Sequence[Sequence[str]], words: int | None = None) -> list[str]:
    """Lines with their columns aligned: the first `words` to the left, by default all, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ["<" if words is None or at < words else ">" for at in range(len(widths))]
    return ["  ".join(f"{cell:{sides[at]}{widths[at]}}" for at, cell in enumerate(row)).rstrip() for row in rows]


def spare_sources(path: Path, options: argparse.Namespace) -> None:
    """Refuses an output that is the command's own file or its library."""
    for source in (options.file, options.stdlib):
        if source and path.exists() and os.path.exists(source) and path.samefile(source):
            raise UsageError(f"writing {path} would overwrite the source")


def write_whole(files: Mapping[Path, bytes]) -> None:
    """Replaces each file at a stroke, and none until all have been written."""
    drafts: dict[Path, Path] = {}
    path = None
    try:
        for path, data in files.items():
            if path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            if not is_special(path):
                final = Path(os.path.realpath(path))
                draft = drafts[final] = final.with_name(f".phobos-{os.urandom(6).hex()}.tmp")
                draft.write_bytes(data)
                with suppress(OSError):
                    shutil.copymode(final, draft)
        for path, data in files.items():
            if is_special(path):
                with path.open("ab") as file:
                    file.write(data)
        for path, draft in drafts.items():
            os.replace(draft, path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def is_special(path: Path) -> bool:
    """Such as a pipe or /dev/null, which must be written to and never replaced."""
    if re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+", os.path.abspath(path)):
        return True  # even if the shell has sent it to a file
    return path.exists() and not path.is_file() and not path.is_dir()
