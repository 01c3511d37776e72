"""Finding the record that kills its consumer, at no cost while none has died.

A partition whose owner vanished is read in windows, up to the end that it had then. Before each
window a note about it is committed, and the note is taken back before any other record is handled.
So a note that the next owner finds names the records among which the process died. It tries those
one by one, counting in the note, and only a record that was fatal on its own is given up.
"""

from collections.abc import Callable
from typing import NamedTuple

from mq.client.consumer.buffer import CompletedFetch
from mq.client.consumer.group.committer import CommitWindow
from mq.client.consumer.group.owned_partition import AttemptsNote, OwnedPartition, OwnershipState
from mq.client.consumer.unfinished import NO_LIMIT
from mq.client.runtime.session import Session

_SINGLES = 64
"""The fatal record is often among the first, and then it is found with one death fewer."""


class AttemptPlan(NamedTuple):
    limit: int
    attempts: int = 0
    is_fatal: bool = False


class PoisonSearch:
    def __init__(self, session: Session, commit_done: Callable[..., None]) -> None:
        self.has_begun = False
        """Until then there is nothing to `conclude`."""

        self._commit_done = commit_done
        self._session = session
        self._window = CommitWindow(_SINGLES)
        self._tried: OwnedPartition | None = None
        self._is_explained = False
        """A record has been given up for the deaths so far, so no other is blamed for them."""

    def plan(self, owned: OwnedPartition, fetched: CompletedFetch, retries: int) -> AttemptPlan:
        """How far the fetch may be read once the committer is clear."""
        first, horizon = fetched.cursor.position, owned.partition.first_end
        if not owned.is_abandoned or horizon is None or first >= horizon:
            self._take_back()
            return AttemptPlan(NO_LIMIT)
        past = self._past(owned, first)
        # One death on its own could be chance, unless the user allows no second attempt.
        if past.attempts >= min(2, retries + 1) and past.attempts + past.deaths > retries:
            self._is_explained = True
            self._store_attempt(owned, None)
            return AttemptPlan(first + 1, past.attempts + past.deaths, is_fatal=True)
        is_suspect = owned.suspect is not None and first < owned.suspect.end
        size = 1 if past.attempts or is_suspect else self._window.size
        end = max(min(first + size, fetched.next_offset, horizon), first + 1)
        alone = end == first + 1
        note = AttemptsNote(end, past.deaths + (not alone), past.attempts + alone)
        self._store_attempt(owned, note)
        self._window.open(self._session.now, end - first)
        return AttemptPlan(end, past.attempts)

    def failed(self, owned: OwnedPartition, offset: int, attempts: int, retrying: bool) -> None:
        """Keep the count of a record's failures, with one more if the next attempt is starting."""
        deaths = self._past(owned, offset).deaths
        owned.note = AttemptsNote(offset + 1, deaths, attempts) if attempts else None
        note = AttemptsNote(offset + 1, deaths, attempts + 1) if retrying else None
        self._store_attempt(owned, note)

    def conclude(self) -> None:
        """The process has survived the latest attempt."""
        self._window.close(self._session.now)
        self._take_back()

    def _past(self, owned: OwnedPartition, offset: int) -> AttemptsNote:
        note, suspect = owned.note, owned.suspect
        if note is not None and note.attempts and note.end == offset + 1:
            return note
        deaths = suspect.deaths if suspect and offset < suspect.end else int(owned.is_abandoned)
        return AttemptsNote(offset + 1, 0 if self._is_explained else deaths, 0)

    def _store_attempt(self, owned: OwnedPartition, note: AttemptsNote | None) -> None:
        """Make this the only note of an attempt that is committed."""
        if self._tried is not owned:
            self._take_back()
        self.has_begun, self._tried, owned.attempt_note = True, owned, note
        self._commit_done(owned, barrier=True)

    def _take_back(self) -> None:
        if self._tried is not None:
            owned, self._tried = self._tried, None
            owned.attempt_note = None
            if owned.state is not OwnershipState.RELEASED:
                self._commit_done(owned, barrier=True)
