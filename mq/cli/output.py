"""What commands print: data on stdout, remarks on stderr, and nothing a terminal would obey."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

import msgspec
import typer

from mq.protocol.errors import InvalidConfig

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes but tab, what breaks or reverses a line, and what UTF-8 cannot encode."""

_SUGGESTION = re.compile(r"`mq ([^`]+)`")


def visible(text: str) -> str:
    """The text on one line, with its control characters spelled as in Python."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def visible_json(text: str) -> str:
    """The same JSON, with the control characters that JSON allows in strings escaped too."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def json_line(value: object) -> str:
    """Compact JSON, on one line."""
    return visible_json(msgspec.json.encode(value).decode())


def show(line: str = "") -> None:
    print(visible(line))


def say(remark: str = "") -> None:
    print(visible(remark), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def show_table(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that `grep` and `awk` can read: never wrapped or cut, `-` for `None`."""
    cells = [["-" if cell is None else visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees, now or by `--yes`."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise InvalidConfig(f"{question} There is no terminal to ask on: add --yes to agree.")
    typer.confirm(visible(question), abort=True, err=True)


def command(words: str, servers: str | None = None) -> str:
    """A command to suggest, spelled as this user starts mq: a wrapper sets `MQ_COMMAND`."""
    target = f" -s {shlex.quote(servers)}" if servers else ""
    return f"{shlex.quote(os.environ.get('MQ_COMMAND', 'mq'))} {words}{target}"


def respelled(text: str, servers: str | None = None) -> str:
    """The text with each `mq ...` in it spelled by `command`."""
    return _SUGGESTION.sub(lambda found: f"`{command(found[1], servers)}`", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(ids: Iterable[int]) -> str:
    return ",".join(map(str, ids)) or "-"


def approximate_bytes(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f}{unit}"
    return f"{size}B"


def approximate_seconds(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f}{unit}"
    return f"{seconds:.1f}s" if seconds else "0s"
