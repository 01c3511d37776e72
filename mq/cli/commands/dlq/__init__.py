"""`mq dlq`."""

from mq.cli.commands.dlq.command import app

__all__ = ["app"]
