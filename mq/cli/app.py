"""Finds the command, and turns whatever goes wrong into one line and an exit code."""

import io
import logging
import os
import sys
from functools import partial
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperOption

from mq import __version__
from mq.cli.output import respelled, say
from mq.protocol.errors import Error, InvalidConfig, Unavailable

FAILED = 1
WRONG_USAGE = 2
UNREACHABLE = 3

_CREDENTIALS = "MQ_CREDENTIALS"
_COMMANDS = (
    "serve",
    "dev",
    "topic",
    "produce",
    "consume",
    "group",
    "dlq",
    "txn",
    "cluster",
    "log",
    "store",
    "key",
    "acl",
    "top",
    "bench",
    "tune",
    "plan",
)
"""Each is a module in `commands`, with a Typer called `app`. A command imports only its own."""


def run(arguments: list[str]) -> int:
    arguments = arguments or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = typer.main.get_command(_build(_needed(arguments[0])))
        _add_credentials_option(command)
        code = command(arguments, prog_name="mq", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        return _report_usage(error)
    except typer.Abort:
        return _report("Nothing was changed.", FAILED)
    except Error as error:
        return _report(str(error), _exit_code_of(error))
    except OSError as error:
        # Whatever is still buffered for stdout would fail again, noisily, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return FAILED
        where = f"{error.filename}: " if error.filename else ""
        return _report(f"{where}{error.strerror or error}.", FAILED)
    return code or 0


def _exit_code_of(error: Error) -> int:
    if isinstance(error, Unavailable):
        return UNREACHABLE
    return WRONG_USAGE if isinstance(error, InvalidConfig) else FAILED


def _needed(first_word: str) -> tuple[str, ...]:
    """Help, and the suggestions for a misspelt command, need them all."""
    if first_word in _COMMANDS:
        return (first_word,)
    return () if first_word == "--version" else _COMMANDS


def _build(commands: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in commands:
        app.add_typer(import_module(f"mq.cli.commands.{name}").app)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mq {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A durable, replicated message queue. Begin with `mq serve`."""
    logging.lastResort = _Warnings(logging.WARNING)  # A node sets up a log of its own.


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {respelled(record.getMessage())}")


def _report_usage(error: typer.TyperException) -> int:
    message = error.format_message()
    if context := getattr(error, "ctx", None):
        stop = "" if message.endswith((".", "?", "?)")) else "."
        message += f"{stop} See `{context.command_path} --help`."
    return _report(message, error.exit_code)


def _report(message: str, code: int) -> int:
    say(f"Error: {respelled(message)}")
    return code


def _add_credentials_option(command: Any) -> None:
    """Add `--credentials` to each command, from this one down, that takes `--servers`."""
    for below in getattr(command, "commands", {}).values():
        _add_credentials_option(below)
    names = [parameter.name for parameter in command.params]
    if "servers" in names:
        option = TyperOption(
            param_decls=["--credentials"],
            metavar="FILE",
            help=f"Your key file, for a secured cluster. Default: ${_CREDENTIALS}.",
            expose_value=False,
            callback=_export_credentials,
        )
        command.params.insert(names.index("servers") + 1, option)


def _export_credentials(context: Any, _: object, path: str | None) -> None:
    """Through the variable it reaches each client of the command, in whatever process."""
    if path is not None:
        context.call_on_close(partial(_set_credentials, os.environ.get(_CREDENTIALS)))
        _set_credentials(path)


def _set_credentials(path: str | None) -> None:
    if path is None:
        del os.environ[_CREDENTIALS]
    else:
        os.environ[_CREDENTIALS] = path
