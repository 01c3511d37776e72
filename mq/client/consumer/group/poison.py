"""Finding the record that kills its consumer, at no cost while none has died.

A partition whose owner vanished is read in windows, up to the end that it had then. Before each
window a note about it is committed, and the note is taken back before any other record is handled.
So a note that the next owner finds names the records among which the process died. It tries those
one by one, counting in the note, and only a record that was fatal on its own is given up.
"""

from typing import NamedTuple

from mq.client.consumer.group.commit_window import CommitWindow
from mq.client.consumer.group.member import GroupMember
from mq.client.consumer.group.owned_partition import AttemptsNote, OwnedPartition
from mq.client.consumer.partition import CompletedFetch
from mq.client.consumer.unfinished import OPEN
from mq.client.runtime.session import Session

_SINGLES = 64
"""The fatal record is often among the first, and then it is found with one death fewer."""


class AttemptPlan(NamedTuple):
    gate: int
    attempts: int = 0
    is_fatal: bool = False


class PoisonSearch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._pace = CommitWindow(_SINGLES)
        self._tried: tuple[GroupMember, OwnedPartition] | None = None
        self._is_explained = False
        """A record has been given up for the deaths so far, so no other is charged with them."""

    def plan(
        self, member: GroupMember, holding: OwnedPartition, chunk: CompletedFetch, retries: int
    ) -> AttemptPlan:
        """How far the chunk may be read once the committer is clear."""
        first, horizon = chunk.cursor.position, holding.stream.first_end
        if not holding.is_abandoned or horizon is None or first >= horizon:
            self._take_back()
            return AttemptPlan(OPEN)
        past = self._past(holding, first)
        # One death on its own could be chance, unless the user allows no second attempt.
        if past.attempts >= min(2, retries + 1) and past.attempts + past.deaths > retries:
            self._is_explained = True
            self._charge(member, holding, None)
            return AttemptPlan(first + 1, past.attempts + past.deaths, is_fatal=True)
        is_suspect = holding.suspect is not None and first < holding.suspect.end
        size = 1 if past.attempts or is_suspect else self._pace.size
        end = max(min(first + size, chunk.next_offset, horizon), first + 1)
        alone = end == first + 1
        self._charge(
            member, holding, AttemptsNote(end, past.deaths + (not alone), past.attempts + alone)
        )
        self._pace.open(self._session.now, end - first)
        return AttemptPlan(end, past.attempts)

    def failed(
        self,
        member: GroupMember,
        holding: OwnedPartition,
        offset: int,
        attempts: int,
        retrying: bool,
    ) -> None:
        """Keep the count of a record's failures, with one more if the next attempt is starting."""
        deaths = self._past(holding, offset).deaths
        holding.note = AttemptsNote(offset + 1, deaths, attempts) if attempts else None
        self._charge(
            member, holding, AttemptsNote(offset + 1, deaths, attempts + 1) if retrying else None
        )

    def conclude(self) -> None:
        """The process has survived the latest attempt."""
        self._pace.close(self._session.now)
        self._take_back()

    def _past(self, holding: OwnedPartition, offset: int) -> AttemptsNote:
        note, suspect = holding.note, holding.suspect
        if note is not None and note.attempts and note.end == offset + 1:
            return note
        deaths = suspect.deaths if suspect and offset < suspect.end else int(holding.is_abandoned)
        return AttemptsNote(offset + 1, 0 if self._is_explained else deaths, 0)

    def _charge(
        self, member: GroupMember, holding: OwnedPartition, trial: AttemptsNote | None
    ) -> None:
        """Make this the only trial in the store."""
        if self._tried != (member, holding):
            self._take_back()
        self._tried, holding.trial = (member, holding), trial
        member.commit_done(holding, barrier=True)

    def _take_back(self) -> None:
        if self._tried is not None:
            (member, holding), self._tried = self._tried, None
            holding.trial = None
            if holding.state != "released":
                member.commit_done(holding, barrier=True)
