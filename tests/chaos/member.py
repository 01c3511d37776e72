"""A group member, as a `Child`. It tells what it is assigned and handed."""

import signal
import time
from functools import partial

import msgspec

import mq
from tests.chaos.telling import run, tell
from tests.history.history import TAG_BYTES

SESSION_SECONDS = 2.0
_PATIENCE_SECONDS = 90
_HANDLING_SECONDS = 0.004  # so that a kill often finds a record handed out but not yet handled


class Event(msgspec.Struct, array_like=True, tag=True):
    partition: int
    asked_at: float
    got_at: float


class Assigned(Event):
    pass


class Released(Event):
    pass


class Handled(Event):
    offset: int
    tag: bytes


def consume(servers, topic, commit):
    def tell_each(kind, pairs):
        for _, partition in pairs:
            tell(kind(partition, asked_at, time.monotonic()))

    asked_at = time.monotonic()
    with mq.Consumer(
        servers,
        topic,
        group=f"commit-{commit}",
        commit=commit,
        commit_interval=0.2,
        session_timeout=SESSION_SECONDS,
        timeout=_PATIENCE_SECONDS,
        on_data_loss="raise",
        on_assign=partial(tell_each, Assigned),
        on_revoke=partial(tell_each, Released),
        on_lost=partial(tell_each, Released),
    ) as consumer:
        signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
        for record in consumer:
            got_at = time.monotonic()
            time.sleep(_HANDLING_SECONDS)
            tag = record.value[:TAG_BYTES]
            tell(Handled(record.partition, asked_at, got_at, record.offset, tag))
            asked_at = time.monotonic()


if __name__ == "__main__":
    run(consume)
