"""`mq cluster`: `command` has status and health, and includes the other modules' commands."""

from mq.cli.commands.cluster.command import app

__all__ = ["app"]
