"""The options of commands that take a node's settings: `--config`, and a flag for each setting."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mq.node.config import SETTINGS
from mq.node.config_sources import flag_of

Command = Callable[..., None]

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of node settings.")
]


def with_flags(*settings: str) -> Callable[[Command], Command]:
    """Fill a command's `**flags` from the flags of these settings. One not given is `None`."""

    def add_flags(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        signature = inspect.Signature([*own, *map(_parameter, settings)])
        command.__signature__ = signature  # type: ignore[attr-defined]
        return command

    return add_flags


def _parameter(name: str) -> inspect.Parameter:
    setting, flag = SETTINGS[name], flag_of(name)
    spelling = flag if setting.placeholder else f"{flag}/{flag_of(f'no_{name}')}"
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=typer.Option(
            None, spelling, metavar=setting.placeholder, help=f"{setting.meaning}."
        ),
        annotation=str | None if setting.placeholder else bool | None,
    )
