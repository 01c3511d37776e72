"""`mq log`."""

from mq.cli.commands.log.command import app

__all__ = ["app"]
