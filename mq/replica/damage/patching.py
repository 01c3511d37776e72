"""A replica heals its own damage: it finds the bad bytes, and asks its peers for them in turn.

The replica keeps its role meanwhile. If it stepped down and started over, three replicas with one
bad batch each could only ever copy each other up to the first.

One `_Attempt` runs at a time, for one damaged place, and goes through these steps:

    step                  result                                           next
    FINDING               an I/O thread finds the extent of the damage     REQUESTING
    REQUESTING            a peer refuses, is silent or sends only a part   REQUESTING
    REQUESTING            all the batches have come                        WRITING
    WRITING               they fit the damaged bytes                       FINDING, for any more
    WRITING               they do not, as the peer has compacted otherwise STOPPING_COMPACTION
    STOPPING_COMPACTION   the segment can be rewritten                     REQUESTING, `settled`

An attempt ends in one of three ways. `_forget`: no damage is left. `_postpone`: no peer could help
this time, so it tries again. `_abandon`: patching cannot work, so the replica has a fault.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mq.log import MAX_PATCH_BYTES, SHORTAGES, LogDamaged, Patcher, ReadStale, SegmentDamage
from mq.log.leader_epochs import epoch_at
from mq.protocol.errors import CorruptRecord, Error, OffsetOutOfRange
from mq.protocol.fetch import Notice, Position, Records, Refused
from mq.protocol.replication import PatchRequest, ShardId, encode_patch_request
from mq.records import headers, scan
from mq.replica.context import ShardContext
from mq.replica.effects import SendPeerRequest

if TYPE_CHECKING:
    from mq.replica.partition import Replica

logger = logging.getLogger(__name__)

_RESPONSE_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_MAX_PLACES = 64
_MAX_RECURRENCES = 8
"""A place that is reported this often, though it was patched or found sound, cannot be patched."""

_Place = tuple[Path | None, int | None]


class _Step(Enum):
    FINDING = auto()
    REQUESTING = auto()
    WRITING = auto()
    STOPPING_COMPACTION = auto()


@dataclass(eq=False)
class _Attempt:
    """One round of the peers for one damaged place."""

    damage: LogDamaged
    patcher: Patcher
    step: _Step = _Step.FINDING
    extent: SegmentDamage | None = None
    settled: bool = False
    """Whether the batches of a peer that has compacted otherwise will do."""

    peers: list[int] = field(default_factory=list)
    """Those still to be tried. The first is being asked."""

    refusals: dict[int, Error] = field(default_factory=dict)
    batches: list[bytes] = field(default_factory=list)
    offset: int = 0
    """The next that is wanted."""

    deadline: float = 0.0
    """When to stop waiting for the peer, or to look at compaction again."""

    @property
    def below(self) -> int:
        assert self.extent is not None
        return (self.extent.span if self.settled else self.extent.corrupt).offsets.stop


class Patching:
    def __init__(self, context: ShardContext, replica: "Replica") -> None:
        self._context = context
        self._replica = replica
        self.damage: dict[_Place, LogDamaged] = {}
        """The damaged places, in the order in which they will be tried."""

        self._tried: set[_Place] = set()
        self._lost: set[_Place] = set()
        """The places that no replica which may lead can serve. They are still tried again."""

        self._recurrences: Counter[object] = Counter()
        self._attempt: _Attempt | None = None
        self._retry_at = 0.0

    @property
    def has_untried_damage(self) -> bool:
        """Whether some damage has yet to have its first round of the peers."""
        return any(place not in self._tried for place in self.damage)

    @property
    def lasting_damage(self) -> LogDamaged | None:
        return next((each for at, each in self.damage.items() if at in self._tried), None)

    def is_lost(self, damage: LogDamaged) -> bool:
        """Safe on any thread."""
        return _place_of(damage) in self._lost

    def report_damage(self, damage: LogDamaged) -> None:
        place = _place_of(damage)
        if place not in self.damage and len(self.damage) < _MAX_PLACES:
            self.damage = {place: damage} | self.damage
            self._context.changed[self._replica.state.id] = None
            self._retry_at = 0.0
            self.tick(self._context.clock.monotonic())

    def give_up(self) -> None:
        self._attempt = None
        self.damage, self._tried, self._lost = {}, set(), set()

    def tick(self, now: float) -> None:
        if attempt := self._attempt:
            if attempt.step is _Step.REQUESTING and attempt.deadline <= now:
                self._try_next_peer(attempt)
            elif attempt.step is _Step.STOPPING_COMPACTION and attempt.deadline <= now:
                self._request_settled(attempt)
        elif self.damage and self._retry_at <= now:
            log, id = self._replica.log, self._replica.state.id
            patcher = log.patcher if log else self._context.storage.patcher(id)
            attempt = self._attempt = _Attempt(next(iter(self.damage.values())), patcher)
            patcher.find(attempt.damage, self._then(attempt, self._found))

    def receive(
        self, peer: int, settled: bool, position: Position, section: Records | Notice
    ) -> None:
        """Batches from a peer that was slow are as good as from the one that is being asked."""
        attempt = self._attempt
        if attempt is None or attempt.step is not _Step.REQUESTING:
            return
        if (settled, position) != (attempt.settled, self._position(attempt)):
            return
        if isinstance(section, Records) and self._take(attempt, section):
            self._request_or_write(attempt)
        elif peer == attempt.peers[0]:
            unfit = OffsetOutOfRange("Its batches do not fit.")
            refusal = section.failure.error() if isinstance(section, Refused) else unfit
            attempt.refusals[peer] = refusal
            self._try_next_peer(attempt)

    def _then(
        self, attempt: _Attempt, step: Callable[[_Attempt, Any], None]
    ) -> Callable[[object], None]:
        def done(result: object) -> None:
            if self._attempt is not attempt:
                return
            if isinstance(result, ReadStale):
                self._attempt = None
            elif isinstance(result, SHORTAGES):
                self._postpone(attempt)
            elif isinstance(result, Error):
                self._abandon(attempt)
            else:
                step(attempt, result)

        return done

    def _found(self, attempt: _Attempt, extent: SegmentDamage | None) -> None:
        log = self._replica.log
        if extent is None:
            if log is None or self._recurs_too_often(_place_of(attempt.damage)):
                self._abandon(attempt)
            else:
                self._forget(attempt)
        elif log and (offset := extent.gaps.before(extent.corrupt.offsets.start)) > (
            attempt.damage.offset or 0
        ):
            self._forget(attempt, resumes_compaction=False)  # This is another, further on.
            self.report_damage(extent.segment.damaged(offset, extent.corrupt.position))
        elif not extent.corrupt.offsets or extent.span.size_bytes > MAX_PATCH_BYTES:
            self._abandon(attempt)
        else:
            attempt.extent, attempt.offset = extent, extent.corrupt.offsets.start
            attempt.peers = self._peers()
            if _place_of(attempt.damage) not in self._tried:
                for node_id in attempt.peers[1:]:  # So that each looks for damage of its own.
                    self._send_request(attempt, node_id)
            self._request_or_write(attempt)

    def _peers(self) -> list[int]:
        state, me = self._replica.state, self._context.me.node
        others = [node_id for node_id in state.replicas if node_id != me]
        nodes = self._context.view.nodes
        return sorted(others, key=lambda each: (not nodes[each].alive, not state.may_lead(each)))

    def _position(self, attempt: _Attempt) -> Position:
        """Two logs that agree on the epoch of a range's last batch agree on all of it."""
        assert attempt.extent is not None
        last_epoch = epoch_at(attempt.extent.epochs, attempt.below - 1, attempt.below).epoch
        return Position(self._replica.state.id, 0, attempt.offset, last_epoch)

    def _request_or_write(self, attempt: _Attempt) -> None:
        context, state, log = self._context, self._replica.state, self._replica.log
        assert attempt.extent is not None
        if attempt.offset >= attempt.below:
            attempt.step = _Step.WRITING
            done = self._then(attempt, self._written)
            if not attempt.settled:
                attempt.patcher.overwrite(attempt.extent, attempt.batches, done)
            elif log and log.patcher is attempt.patcher:
                log.patcher.rewrite(attempt.extent, attempt.batches, done)
            else:
                self._attempt = None
        elif not attempt.peers:
            self._end_round(attempt)
        elif (node_id := attempt.peers[0]) not in state.replicas:
            self._try_next_peer(attempt)
        else:
            attempt.step = _Step.REQUESTING
            attempt.deadline = context.clock.monotonic() + _RESPONSE_SECONDS
            self._send_request(attempt, node_id)

    def _send_request(self, attempt: _Attempt, node_id: int) -> None:
        context = self._context
        peer = ShardId(node_id, context.view.shard_of(self._replica.state, node_id))
        addresses = context.view.nodes[node_id].shard_addresses
        if peer.number < len(addresses):
            request = PatchRequest(self._position(attempt), attempt.below, attempt.settled)
            message = encode_patch_request(context.me, request)
            context.patch_peers.setdefault(peer, context.clock.monotonic())
            context.effects.append(SendPeerRequest(peer, addresses[peer.number], message))

    def _try_next_peer(self, attempt: _Attempt) -> None:
        del attempt.peers[0]
        self._request_or_write(attempt)

    def _take(self, attempt: _Attempt, records: Records) -> bool:
        """Keep the batches that this log had too. False if they are no step forward."""
        extent, data = attempt.extent, records.batches
        assert extent is not None
        if records.next_offset <= attempt.offset or scan(data).length < len(data):
            return False
        taken = []
        for header in headers(data):
            batch, data = data[: header.size], data[header.size :]
            if attempt.offset <= header.base_offset and header.base_offset not in extent.gaps:
                epoch = epoch_at(extent.epochs, header.base_offset, attempt.below).epoch
                if header.leader_epoch != epoch or header.next_offset > attempt.below:
                    return False
                taken.append(bytes(batch))
        if sum(map(len, attempt.batches + taken)) > MAX_PATCH_BYTES:
            return False
        attempt.batches += taken
        attempt.offset = extent.gaps.after(records.next_offset)
        attempt.peers += [each for each in attempt.refusals if each not in attempt.peers]
        attempt.refusals.clear()  # What a peer could not serve is behind us.
        return True

    def _written(self, attempt: _Attempt, fitted: bool) -> None:
        extent, log = attempt.extent, self._replica.log
        assert extent is not None
        if not fitted:
            if log and extent.may_be_compacted:
                self._request_settled(attempt)
            else:
                self._abandon(attempt)
        elif self._recurs_too_often((extent.segment.path, extent.corrupt.offsets)):
            self._abandon(attempt)
        else:
            first, last = extent.corrupt.offsets.start, attempt.below - 1
            path = extent.segment.path
            logger.warning("%s: patched offsets %d to %d from a peer", path, first, last)
            self._attempt, self._retry_at = None, 0.0
            if log:
                self.tick(self._context.clock.monotonic())
            else:
                self.give_up()
                self._replica.reopen_after_patch()

    def _request_settled(self, attempt: _Attempt) -> None:
        """Stop compaction, then ask for the whole span. A follower asks only its leader, which
        hears first that the follower's cleaned offset has fallen."""
        context, state, log = self._context, self._replica.state, self._replica.log
        assert attempt.extent is not None
        attempt.step, attempt.deadline = _Step.STOPPING_COMPACTION, context.clock.monotonic()
        if not log or log.patcher is not attempt.patcher:
            self._attempt = None
        elif log.cleaned_offset > attempt.extent.span.offsets.start or not attempt.settled:
            attempt.settled = log.patcher.prepare_rewrite(attempt.extent)
            self._replica.checkpointed()
        else:
            leads = state.leader == context.me.node
            attempt.peers = [each for each in self._peers() if leads or each == state.leader]
            attempt.batches, attempt.refusals = [], {}
            attempt.offset = attempt.extent.span.offsets.start
            self._request_or_write(attempt)

    def _end_round(self, attempt: _Attempt) -> None:
        state, log = self._replica.state, self._replica.log
        refusals = [attempt.refusals.get(each) for each in self._peers() if state.may_lead(each)]
        all_lack_it = all(isinstance(each, OffsetOutOfRange) for each in refusals)
        if log and refusals and (all_lack_it or attempt.offset >= log.high_watermark):
            self._abandon(attempt)  # A successor loses nothing that is committed and still kept.
            return
        # In the first round a peer may refuse only because of damage that it is patching itself.
        is_final = all(isinstance(each, CorruptRecord | OffsetOutOfRange) for each in refusals)
        if is_final and _place_of(attempt.damage) in self._tried:
            self._lost.add(_place_of(attempt.damage))
        else:
            self._lost.discard(_place_of(attempt.damage))
        self._postpone(attempt)

    def _postpone(self, attempt: _Attempt) -> None:
        place = _place_of(attempt.damage)
        if place not in self._tried and self._replica.log:
            logger.error("No peer has patched this yet. %s", attempt.damage)
        self._tried.add(place)
        self.damage[place] = self.damage.pop(place)
        self._attempt = None
        if not self.has_untried_damage:
            self._retry_at = self._context.clock.monotonic() + _RETRY_SECONDS

    def _abandon(self, attempt: _Attempt) -> None:
        self._forget(attempt, resumes_compaction=False)
        if not self._replica.state.has_successor(self._context.me.node):
            self._lost.add(_place_of(attempt.damage))
        self._replica.patching_failed(attempt.damage)

    def _forget(self, attempt: _Attempt, *, resumes_compaction: bool = True) -> None:
        place, log = _place_of(attempt.damage), self._replica.log
        self._attempt = None
        del self.damage[place]
        self._tried.discard(place)
        self._lost.discard(place)
        if log and resumes_compaction and not self.damage:
            log.patcher.release()

    def _recurs_too_often(self, what: object) -> bool:
        if len(self._recurrences) > _MAX_PLACES:
            self._recurrences.clear()
        self._recurrences[what] += 1
        return self._recurrences[what] > _MAX_RECURRENCES


def _place_of(damage: LogDamaged) -> _Place:
    return damage.path, damage.offset
