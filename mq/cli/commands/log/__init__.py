"""`mq log`: `targets` finds the logs, and `report` and `dump` put them into words."""

from mq.cli.commands.log.command import app

__all__ = ["app"]
