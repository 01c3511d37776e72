"""How a consumer takes part in its group."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from mq.client.consumer.partition import Start

CommitMode = Literal["after", "before", "manual"]


class Processes(Protocol):
    """How a static member learns that it need not wait for its predecessor."""

    def own_mark(self) -> str:
        """Up to 39 letters and digits that stand for this process."""

    def has_ended(self, mark: str) -> bool:
        """True only if that is certain."""


@dataclass(frozen=True)
class GroupSettings:
    group: str
    topics: tuple[str, ...]
    name: Callable[[], str]
    """How operators see the member. It is asked for late, since a fork changes it."""

    start: Start = "earliest"
    commit: CommitMode = "after"
    commit_interval: float = 1.0
    instance_id: str | None = None
    session_timeout: float = 10.0
    max_poll_interval: float = 300.0
    processes: Processes | None = None
    pattern: re.Pattern[str] | None = None
    """Chooses the topics, in place of `topics`."""
