"""Which topics a consumer reads: those that it names, or those that its pattern matches."""

import logging
import math
import re
from collections.abc import Sequence

from mq.client.consumer.partition import Start
from mq.client.net import calls
from mq.client.net.metadata import EVERY_TOPIC
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error, UnknownTopic
from mq.protocol.metadata import is_internal

_CHECK_SECONDS = 3.0


class TopicSubscription:
    def __init__(
        self, session: Session, names: Sequence[str], pattern: re.Pattern[str] | None = None
    ) -> None:
        self.pattern = pattern
        self.names = tuple(names)
        """With a pattern, its matches. Otherwise these stay, whether or not the topics do."""

        self.topics: dict[str, TopicInfo] = {}
        """Those that exist. A change makes it another dictionary."""

        self.lacks_topics = True
        """Only then can `check` find a fault."""

        self._session = session
        self._watched = self.names if pattern is None else (EVERY_TOPIC,)
        self._first_names: frozenset[str] | None = None
        self._seen: tuple[int, tuple[str, ...]] | None = None
        self._missing: list[str] = []
        self._check_at = -math.inf
        session.metadata.watch(self._watched)

    def covers(self, name: str) -> bool:
        """Whether a topic of this name would be read."""
        if self.pattern is None:
            return name in self.names
        return not is_internal(name) and self.pattern.fullmatch(name) is not None

    def look_up(self, deadline: float) -> Operation[None]:
        """At first every topic that is named must exist, so that a misspelt one is noticed."""
        metadata = self._session.metadata
        yield from calls.look_up(self._session, self._watched, deadline)
        if self._first_names is None:
            for name in self.names:
                if name not in metadata.topics:
                    raise metadata.missing_topic_error(name)
            self._first_names = frozenset()
            self.refresh()
            self._first_names = frozenset(self.names)
            if self.pattern and not self.names:
                self._warn(
                    "No topic that this consumer may read matches %r yet. It is a regular "
                    "expression for the whole name, as in 'orders-.*'.",
                    self.pattern.pattern,
                )
        self.check()

    def refresh(self) -> None:
        """Follow the metadata cache."""
        metadata = self._session.metadata
        if self._first_names is None or metadata.latest is None:
            return
        if self._seen == (seen := (metadata.version, metadata.latest.unreadable)):
            return
        self._seen, known = seen, metadata.topics
        if self.pattern:
            matches = tuple(filter(self.covers, sorted(known.keys() - seen[1])))
            if matches != self.names:
                self.names = matches
                self._session.again()
        former, self.topics = self.topics, {n: known[n] for n in self.names if n in known}
        self._missing = [name for name in self.names if name not in known]
        self.lacks_topics = bool(self._missing) or not self.topics
        for name, topic in former.items():
            is_gone = name not in self.topics or self.topics[name].id != topic.id
            if is_gone and not self._missing_topic_error():
                self._warn(
                    "Topic %r is gone, with any records that were still unread. Reading goes on, "
                    "and takes a new topic of that name from its beginning.",
                    name,
                )

    def check(self) -> None:
        """Raise if a topic that is named is forbidden, or if none of them is left."""
        self.refresh()
        if self._missing and (error := self._missing_topic_error()):
            self._session.metadata.request_update()
            raise error
        if self.pattern and not self.topics:
            self._check_cluster()

    def beginning_of(self, name: str) -> Start:
        """Where to start a partition that came after the consumer.

        All of its records are meant for the consumer, so any that have expired are lost. But a
        pattern may also come to match an old topic, when a right is granted.
        """
        return 0 if name in (self._first_names or ()) else "earliest"

    def _check_cluster(self) -> None:
        """With nothing to fetch, only a metadata request can show an outage."""
        session = self._session
        if outage := session.metadata.lasting_outage(session.timeout):
            raise outage
        if session.now >= self._check_at:
            self._check_at = session.now + _CHECK_SECONDS
            session.metadata.refresh()

    def _missing_topic_error(self) -> Error | None:
        for error in map(self._session.metadata.missing_topic_error, self._missing):
            if not isinstance(error, UnknownTopic):
                return error
        return deleted(self._missing[0]) if self._missing and not self.topics else None

    def _warn(self, message: str, value: str) -> None:
        self._session.log(logging.WARNING, message, value)


def deleted(name: str) -> UnknownTopic:
    return UnknownTopic(f"Topic {name!r} was deleted while it was being read.")
