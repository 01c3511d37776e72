"""`mq top`: `command` has the options, `frame` draws an overview, and `live` runs the terminal."""

from mq.cli.commands.top.command import app

__all__ = ["app"]
