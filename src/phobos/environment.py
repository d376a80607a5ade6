"""Every environment variable that Phobos reads. An empty one counts as unset."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from phobos.diagnostics import Error
from phobos.target import DEFAULT_CHIP, find_target

if TYPE_CHECKING:
    import logging


class SettingError(Error):
    """An environment variable has a value that means nothing."""


def _read(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _switch(name: str, default: bool) -> bool:
    value = _read(name)
    if value is None:
        return default
    if value.lower() not in ("0", "1", "false", "true", "off", "on", "no", "yes"):
        raise SettingError(f"{name} is `{value}`, but must be 0 or 1")
    return value.lower() in ("1", "true", "on", "yes")


def _whole_number(name: str, least: int) -> int | None:
    value = _read(name)
    if value is None:
        return None
    if not (value.isascii() and value.isdigit() and len(value) < 100 and int(value) >= least):
        raise SettingError(f"{name} is `{value}`, but must be a whole number{' above 0' if least else ''}")
    return int(value)


def names_chip() -> bool:
    return bool(_read("PHOBOS_CHIP"))


def chip() -> str:
    try:
        return find_target(_read("PHOBOS_CHIP") or DEFAULT_CHIP).name
    except ValueError as error:
        raise SettingError(f"PHOBOS_CHIP: {error}") from None


def index_bits() -> int | None:
    value = _read("PHOBOS_INDEX_BITS")
    if value not in (None, "32", "64"):
        raise SettingError(f"PHOBOS_INDEX_BITS is `{value}`, but must be 32 or 64")
    return int(value) if value else None


def device() -> str | None:
    return _read("PHOBOS_DEVICE")


def print_phases() -> bool:
    return _switch("PHOBOS_PRINT_PHASES", False)


def autotune() -> bool | Literal["nearest"]:
    """With `nearest`, kept results are used and only `prepare` searches."""
    value = _read("PHOBOS_AUTOTUNE")
    if value is None:
        return True
    if value.lower() == "nearest":
        return "nearest"
    try:
        return _switch("PHOBOS_AUTOTUNE", True)
    except SettingError as error:
        raise SettingError(f"{error}, or `nearest`") from None


def color() -> bool:
    return _read("NO_COLOR") is None


def cache_dir() -> Path:
    folder = _read("PHOBOS_CACHE_DIR") or _read("PHOBOS_KERNEL_CACHE_DIR")
    folder = folder or os.path.join(_read("XDG_CACHE_HOME") or "~/.cache", "phobos")
    return Path(os.path.expanduser(folder))


def cache_limit_bytes() -> int:
    megabytes = _whole_number("PHOBOS_CACHE_MB", least=0)
    return (1024 if megabytes is None else megabytes) << 20


def sim_step_limit() -> int | None:
    return _whole_number("PHOBOS_SIM_STEPS", least=1)


def logger() -> logging.Logger:
    """The `phobos` logger, which PHOBOS_LOG sends to standard error."""
    import logging  # a launch from the cache logs nothing, and need not wait for this

    log, level = logging.getLogger("phobos"), _read("PHOBOS_LOG")
    if level and not log.handlers:
        levels = {"trace": logging.DEBUG, "debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}
        levels |= {"warn": logging.WARNING, "error": logging.ERROR, "off": logging.CRITICAL}
        if level.lower() not in levels:
            raise SettingError(f"PHOBOS_LOG is `{level}`, but must be debug, info, warning or error; or trace or off")
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("phobos: %(message)s"))
        log.addHandler(handler)
        log.setLevel(levels[level.lower()])
    return log
