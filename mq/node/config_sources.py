"""Reads a node's settings from its file, the environment and flags, and names their mistakes."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mq.coordinator.store.location import SqliteLocation
from mq.node.config import SETTINGS, NodeConfig, Setting, parse_path
from mq.protocol import units
from mq.protocol.errors import InvalidConfig
from mq.protocol.settings import did_you_mean

_MAX_FILE_BYTES = 64 << 10


class Loaded(NamedTuple):
    config: NodeConfig
    sources: dict[str, str]
    """The file, variable or flag that decided each setting that is not left to its default."""


def load_config(file: Path | None, flags: Mapping[str, object]) -> NodeConfig:
    return load_with_sources(file, flags).config


def load_with_sources(file: Path | None, flags: Mapping[str, object]) -> Loaded:
    """The file, then `MQ_*` variables, then flags, of which those that are `None` do not count."""
    in_file = _read(_load_toml(file), f"{file}: ", file.absolute().parent) if file else {}
    in_variables: dict[str, Any] = {}
    for name, text in _variables().items():
        in_variables |= _read({name: text}, f"{variable_of(name)}: ", Path())
    in_flags = read_flags(flags)
    sources = (
        dict.fromkeys(in_file, str(file))
        | {name: variable_of(name) for name in in_variables}
        | {name: flag_of(name) for name in in_flags}
    )
    return Loaded(NodeConfig(**in_file | in_variables | in_flags), sources)


def read_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    return _read({key: flag for key, flag in flags.items() if flag is not None}, "", Path())


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def variable_of(setting: str) -> str:
    return f"MQ_{setting.upper()}"


def _load_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidConfig(f"Cannot read {file}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise InvalidConfig(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MAX_FILE_BYTES:
        raise InvalidConfig(
            f"{file} is over {units.format_bytes(_MAX_FILE_BYTES)}. Check --config."
        )
    if not text.strip():
        # A failed copy would otherwise start a new cluster of one, on the defaults.
        raise InvalidConfig(f"{file} is empty. Put settings in it, or leave out --config.")
    try:
        return tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InvalidConfig(f"{file} is not TOML: {error}. {_advice(text, error)}") from None


def _advice(text: str, error: Exception) -> str:
    """It never quotes a value: the file may be a key, given by mistake."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rpartition("\n")[2]
    culprit = line[int(place[2]) - 1 :][:1] if place else ""
    name, equals, value = map(str.strip, line.partition("="))
    if not culprit.isascii():
        return f"Retype the {unicodedata.name(culprit, 'character')} there as plain ASCII."
    if line.startswith("```"):
        return "Remove the ``` lines, which are Markdown's."
    if equals and (setting := SETTINGS.get(name)) and "overwrite" not in str(error):
        if setting.placeholder is None:
            return f"Write {name} = true or {name} = false."
        if '"' not in value:
            return f'Put the value in quotes, as in {name} = "{setting.placeholder}".'
    return 'Write each setting once, on a line of its own, as in listen = "host:7650".'


def _variables() -> dict[str, str]:
    """Clients and other programs have `MQ_*` variables too, so only a near miss is refused."""
    settings = {variable_of(setting): setting for setting in SETTINGS}
    values = {}
    for variable, text in os.environ.items():
        if not (variable.startswith("MQ_") and text):
            continue
        if variable in settings:
            values[settings[variable]] = text
        elif nearest := difflib.get_close_matches(variable.upper(), settings, n=1, cutoff=0.85):
            raise InvalidConfig(f"There is no setting {variable!r}. Did you mean {nearest[0]!r}?")
    return values


def _read(given: Mapping[str, object], source: str, base: Path) -> dict[str, Any]:
    """Parse the settings of one source, whose relative paths begin at `base`."""
    values = {}
    for key, value in given.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise InvalidConfig(f"{source}Settings have no sections, but {key[:80]!r} is one.")
        if name not in SETTINGS:
            hint = did_you_mean(name, SETTINGS) or f"The settings are {', '.join(SETTINGS)}."
            raise InvalidConfig(f"{source}There is no setting {key[:80]!r}. {hint}")
        if name in values:
            raise InvalidConfig(f"{source}{name} is set twice. Remove one.")
        try:
            values[name] = _anchored(_parse(SETTINGS[name], value), base)
        except ValueError as error:
            raise InvalidConfig(f"{source}{name}: {error}") from None
    return values


def _parse(setting: Setting, value: object) -> object:
    if isinstance(value, list) and setting.placeholder == "LIST":
        value = ",".join(map(str, value))
    if not (text := str(value).strip()):
        raise ValueError("it is empty. Give a value, or leave the setting out")
    if setting.placeholder == "FILE" and not text.isprintable():
        raise ValueError("give the path of a file, not what it holds")  # which may be a secret
    misplaced_switch = isinstance(value, bool) and setting.placeholder is not None
    if misplaced_switch or isinstance(value, list) or not text.isprintable():
        raise ValueError(f"{text[:80]!r} is not a number or one line of text")
    return setting.parse(text)


def _anchored(value: object, base: Path) -> object:
    if isinstance(value, SqliteLocation):
        return SqliteLocation(base / parse_path(str(value.path)))
    return base / value if isinstance(value, Path) else value
