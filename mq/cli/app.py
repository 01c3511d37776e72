"""Finds the command, and turns whatever goes wrong into one line and an exit code."""

import logging
import os
import sys
from importlib import import_module

import click

from mq import __version__
from mq.cli.output import respelled, say
from mq.protocol.errors import Error, InvalidConfig, Unavailable
from mq.protocol.settings import did_you_mean

FAILED = 1
WRONG_USAGE = 2
UNREACHABLE = 3
INTERRUPTED = 130

_COMMANDS = ("serve", "dev", "topic", "produce", "consume", "cluster", "bench")
"""Each is a module here that holds a command or a group of the same name."""


class _Commands(click.Group):
    """Imports only the command that is run: the broker and the benchmark are slow to load."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            ctx.fail(
                f"No such command {cmd_name[:80]!r}. {did_you_mean(cmd_name, _COMMANDS) or ''}"
            )
        command: click.Command = getattr(import_module(f"mq.cli.{cmd_name}"), cmd_name)
        return command


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(__version__, message="mq %(version)s")
def _mq() -> None:
    """A durable, replicated message queue. Begin with `mq serve`."""
    logging.getLogger("mq").addHandler(_Warnings(logging.WARNING))


def run(arguments: list[str]) -> int:
    try:
        code: int | None = _mq.main(arguments, prog_name="mq", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return WRONG_USAGE
    except click.UsageError as error:
        return _report_usage(error)
    except click.Abort as abort:
        if isinstance(abort.__cause__, KeyboardInterrupt):
            return INTERRUPTED
        return _report("Nothing was changed.", FAILED)
    except Error as error:
        return _report(str(error), _exit_code_of(error))
    except OSError as error:
        # Whatever is still buffered for stdout would fail again, noisily, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return FAILED
        return _report(f"{error.filename or 'mq'}: {error.strerror or error}.", FAILED)
    return code or 0


def _exit_code_of(error: Error) -> int:
    if isinstance(error, Unavailable):
        return UNREACHABLE
    return WRONG_USAGE if isinstance(error, InvalidConfig) else FAILED


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {respelled(record.getMessage())}")


def _report_usage(error: click.UsageError) -> int:
    message = " ".join(error.format_message().split())
    if error.ctx:
        stop = "" if message.endswith((".", "?", "?)")) else "."
        message += f"{stop} See `{error.ctx.command_path} --help`."
    return _report(message, WRONG_USAGE)


def _report(message: str, code: int) -> int:
    say(f"Error: {respelled(message)}")
    return code
