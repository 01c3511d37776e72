"""Consumers' long polls. They see only what lies below the high watermark."""

from dataclasses import dataclass

from mq.log import Log
from mq.protocol import fetch
from mq.protocol.errors import Failure
from mq.protocol.fetch import MAX_WAIT_MS, Expired, Position, Refused
from mq.protocol.limits import MAX_FETCH_BYTES
from mq.protocol.metadata import PartitionId
from mq.replica.answer import Answer, Served
from mq.replica.context import Context
from mq.replica.effects import AnswerFetch, Caller, Reply
from mq.replica.replicas import Replicas


@dataclass(slots=True)
class _Poll:
    caller: Caller
    positions: dict[PartitionId, Position]
    max_bytes: int
    committed: bool
    deadline: float


def visible_end(log: Log, committed: bool) -> int:
    """A reader of committed records stops before the first transaction that may yet abort."""
    return log.stable_offset if committed else log.high_watermark


class Fetches:
    def __init__(self, context: Context, replicas: Replicas) -> None:
        self._context = context
        self._replicas = replicas
        self._parked: dict[bytes, _Poll] = {}
        self._watchers: dict[PartitionId, dict[bytes, _Poll]] = {}

    def receive(self, caller: Caller, body: memoryview) -> None:
        wait_ms, max_bytes, positions, committed = fetch.decode_request(body)
        if earlier := self._parked.get(caller.client):
            self._end_empty(earlier)
        poll = _Poll(
            caller,
            {position.partition: position for position in positions},
            min(max_bytes, MAX_FETCH_BYTES),
            committed,
            self._context.clock.monotonic() + min(wait_ms, MAX_WAIT_MS) / 1000,
        )
        answer = self._plan(poll)
        if answer.empty and wait_ms:
            self._park(poll)
        else:
            self._context.effects.append(AnswerFetch(caller, answer))

    def wake(self, partition: PartitionId) -> None:
        """Answer the polls for which a change to the partition is news."""
        if not (watchers := self._watchers.get(partition)):
            return
        leader = self._replicas.leader(partition)
        for poll in list(watchers.values()):
            position = poll.positions[partition]
            if (
                leader is None
                or position.leader_epoch != leader.state.leader_epoch
                or position.offset < visible_end(leader.log, poll.committed)
            ):
                self._unpark(poll)
                self._context.effects.append(AnswerFetch(poll.caller, self._plan(poll)))

    def expire(self, now: float) -> None:
        for poll in [poll for poll in self._parked.values() if poll.deadline <= now]:
            self._end_empty(poll)

    def _plan(self, poll: _Poll) -> Answer:
        def count(served: list[Served]) -> None:
            if served:
                meters.fetched(served, clock.monotonic() - planned_at)

        meters, clock = self._context.meters, self._context.clock
        answer, planned_at = Answer(poll.max_bytes, on_finish=count), clock.monotonic()
        for position in poll.positions.values():
            leader = self._replicas.leader(position.partition)
            if leader is None or position.leader_epoch != leader.state.leader_epoch:
                refusal = self._replicas.refusal(position.partition)
                meters.refused(refusal)
                answer.add_notice(position, Refused(Failure.of(refusal)))
            elif position.offset < leader.log.start_offset:
                answer.add_notice(position, Expired(leader.log.start_offset))
            elif diverged := leader.divergence(position):
                answer.add_notice(position, diverged)
            else:
                below = visible_end(leader.log, poll.committed)
                if not answer.add_records(leader, position, below, committed=poll.committed):
                    break
            if answer.size > MAX_FETCH_BYTES:
                break
        return answer

    def _park(self, poll: _Poll) -> None:
        self._parked[poll.caller.client] = poll
        for partition in poll.positions:
            self._watchers.setdefault(partition, {})[poll.caller.client] = poll

    def _unpark(self, poll: _Poll) -> None:
        del self._parked[poll.caller.client]
        for partition in poll.positions:
            watchers = self._watchers[partition]
            del watchers[poll.caller.client]
            if not watchers:
                del self._watchers[partition]

    def _end_empty(self, poll: _Poll) -> None:
        self._unpark(poll)
        client, header = poll.caller
        self._context.effects.append(Reply(client, header.reply(0), b""))
