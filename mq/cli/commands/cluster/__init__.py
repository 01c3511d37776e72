"""`mq cluster`."""

from mq.cli.commands.cluster.command import app

__all__ = ["app"]
