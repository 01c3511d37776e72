"""`mq dlq`: `command` has the options and the listing, and `replay` sends letters back."""

from mq.cli.commands.dlq.command import app

__all__ = ["app"]
