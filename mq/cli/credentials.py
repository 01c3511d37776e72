"""`--credentials`, which every command that takes `--servers` has too."""

import os
from functools import partial
from typing import Any

from typer.core import TyperOption

VARIABLE = "MQ_CREDENTIALS"


def offer_credentials(command: Any) -> None:
    """Add the option to a built command and to those below it."""
    for below in getattr(command, "commands", {}).values():
        offer_credentials(below)
    names = [parameter.name for parameter in command.params]
    if "servers" in names:
        option = TyperOption(
            param_decls=["--credentials"],
            metavar="FILE",
            help=f"Your key file, for a secured cluster. Default: ${VARIABLE}.",
            expose_value=False,
            callback=_export,
        )
        command.params.insert(names.index("servers") + 1, option)


def _export(context: Any, _: object, path: str | None) -> None:
    """Through the variable it reaches each client of the command, in whatever process."""
    if path is not None:
        context.call_on_close(partial(_set, os.environ.get(VARIABLE)))
        _set(path)


def _set(path: str | None) -> None:
    if path is None:
        del os.environ[VARIABLE]
    else:
        os.environ[VARIABLE] = path
