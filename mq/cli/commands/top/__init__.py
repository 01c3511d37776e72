"""`mq top`."""

from mq.cli.commands.top.command import app

__all__ = ["app"]
